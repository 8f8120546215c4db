// Package resolve is the controller's picture of the cluster: which policies
// there are, which pod owns each address, and which peer sets each pod is in.
// It has no client, clock or lock, and its answers depend only on the current
// objects, never on the order in which they came.
package resolve

import (
	"maps"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/lru"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/selectorindex"
	"picket.dev/picket/pkg/translate"
)

// Resolver holds the objects that it was given. It keeps parts of them, so
// they must not change afterwards.
type Resolver struct {
	namespaces map[string]*namespace
	podsByUID  map[types.UID]*Pod
	contenders map[netip.Addr][]*Pod
	claims     map[string]map[types.UID][]netip.Addr // by node

	policies     map[PolicyKey]*v1alpha1.Policy
	nodePolicies map[string]*policyv1beta1.ClusterNetworkPolicy // those with nodes peers
	nodes        map[string]Node
	nodesChanged bool

	sets       map[v1alpha1.SetID]*peerSet
	sponsored  map[string]int
	scopes     map[string]*scope
	scopeIndex selectorindex.Selectors[*scope]
	views      selectorindex.Labelled[*view]
	retagged   sets.Set[*group]
	// compiled holds recent selectors by address, since translation interns them.
	compiled *lru.Cache

	// The changes since they were last taken. They are nil until Track, since
	// nobody takes a standby's.
	changedPods       sets.Set[*Pod]
	changedPolicies   sets.Set[PolicyKey]
	changedNamespaces sets.Set[string]
}

type namespace struct {
	name   string
	exists bool
	labels labels.Set
	pods   map[string]*Pod
	groups map[string]*group
	// tagged are the groups whose sets somebody has asked for.
	tagged selectorindex.Labelled[*group]
	// sets are the peer sets that name this namespace.
	sets  selectorindex.Selectors[v1alpha1.SetID]
	views []*view
}

// New returns a resolver that knows of nothing.
func New() *Resolver {
	return &Resolver{
		namespaces:   map[string]*namespace{},
		podsByUID:    map[types.UID]*Pod{},
		contenders:   map[netip.Addr][]*Pod{},
		claims:       map[string]map[types.UID][]netip.Addr{},
		policies:     map[PolicyKey]*v1alpha1.Policy{},
		nodePolicies: map[string]*policyv1beta1.ClusterNetworkPolicy{},
		nodes:        map[string]Node{},
		sets:         map[v1alpha1.SetID]*peerSet{},
		sponsored:    map[string]int{},
		scopes:       map[string]*scope{},
		compiled:     lru.New(1024),
		retagged:     sets.New[*group](),
	}
}

// Apply adds or replaces a Pod, Namespace, Node, PolicyNode, NetworkPolicy or
// ClusterNetworkPolicy. It ignores other kinds.
func (r *Resolver) Apply(object runtime.Object) {
	switch object := object.(type) {
	case *corev1.Pod:
		r.SetPod(object.Namespace, object.Name, TrimPod(object))
	case *corev1.Namespace:
		r.SetNamespace(object.Name, TrimNamespace(object))
	case *corev1.Node:
		r.SetNode(object.Name, TrimNode(object))
	case *v1alpha1.PolicyNode:
		r.SetClaims(object.Name, object.Status.Claims)
	case *networkingv1.NetworkPolicy:
		r.SetPolicy(PolicyKey{translate.KindNetworkPolicy, object.Namespace, object.Name}, translate.NetworkPolicy(object))
	case *policyv1beta1.ClusterNetworkPolicy:
		r.SetClusterPolicy(object.Name, object)
	}
}

// Remove undoes Apply for the object of that kind and name.
func (r *Resolver) Remove(object runtime.Object) {
	switch object := object.(type) {
	case *corev1.Pod:
		r.SetPod(object.Namespace, object.Name, nil)
	case *corev1.Namespace:
		r.SetNamespace(object.Name, nil)
	case *corev1.Node:
		r.SetNode(object.Name, nil)
	case *v1alpha1.PolicyNode:
		r.SetClaims(object.Name, nil)
	case *networkingv1.NetworkPolicy:
		r.SetPolicy(PolicyKey{translate.KindNetworkPolicy, object.Namespace, object.Name}, nil)
	case *policyv1beta1.ClusterNetworkPolicy:
		r.SetClusterPolicy(object.Name, nil)
	}
}

// Track starts collecting changes for the one writer that a resolver serves.
// Everything that it already holds counts as changed.
func (r *Resolver) Track() {
	r.changedPods, r.changedPolicies, r.changedNamespaces = sets.New[*Pod](), sets.KeySet(r.policies), sets.New[string]()
	for name, ns := range r.namespaces {
		if ns.exists {
			r.changedNamespaces.Insert(name)
		}
		for _, pod := range ns.pods {
			r.changedPods.Insert(pod)
		}
	}
}

// TakePods returns the pods whose addresses, labels or ports have changed, or
// that have gone, since the last call.
func (r *Resolver) TakePods() []*Pod { return take(&r.changedPods) }

// TakeNamespaces returns the namespaces that have come, gone or been relabelled
// since the last call.
func (r *Resolver) TakeNamespaces() []string { return take(&r.changedNamespaces) }

// TakePolicies returns the policies that have changed since the last call.
func (r *Resolver) TakePolicies() []PolicyKey {
	r.followNodes()
	return take(&r.changedPolicies)
}

// take leaves a new set behind, since a cleared one would keep the cost of its
// largest size.
func take[T comparable](changed *sets.Set[T]) []T {
	if len(*changed) == 0 {
		return nil
	}
	items := changed.UnsortedList()
	*changed = sets.New[T]()
	return items
}

func note[T comparable](changed sets.Set[T], item T) {
	if changed != nil {
		changed.Insert(item)
	}
}

// Namespace is what policy needs of a namespace.
type Namespace struct {
	Labels    labels.Set
	Isolation *v1alpha1.Policy
}

// TrimNamespace reduces a namespace.
func TrimNamespace(object *corev1.Namespace) *Namespace {
	// The API server adds this label, but a manifest lacks it.
	named := labels.Merge(object.Labels, labels.Set{corev1.LabelMetadataName: object.Name})
	return &Namespace{Labels: named, Isolation: translate.Isolation(object)}
}

// SetNamespace adds or replaces a namespace, or with nil removes it.
func (r *Resolver) SetNamespace(name string, facts *Namespace) {
	exists := facts != nil
	if !exists {
		facts = &Namespace{}
	}
	ns := r.namespace(name)
	if ns.exists != exists || !maps.Equal(ns.labels, facts.Labels) {
		ns.exists, ns.labels = exists, facts.Labels
		note(r.changedNamespaces, name)
	}
	r.SetPolicy(PolicyKey{Kind: translate.KindNamespace, Name: name}, facts.Isolation)
	r.tidy(ns)
}

// NamespaceLabels returns a namespace's labels, and whether it exists.
func (r *Resolver) NamespaceLabels(name string) (labels.Set, bool) {
	if ns := r.namespaces[name]; ns != nil {
		return ns.labels, ns.exists
	}
	return nil, false
}

func (r *Resolver) namespace(name string) *namespace {
	ns := r.namespaces[name]
	if ns == nil {
		ns = &namespace{name: name, pods: map[string]*Pod{}, groups: map[string]*group{}}
		r.namespaces[name] = ns
	}
	return ns
}

func (r *Resolver) tidy(ns *namespace) {
	if !ns.exists && len(ns.pods)+len(ns.views)+ns.sets.Len() == 0 {
		delete(r.namespaces, ns.name)
	}
}
