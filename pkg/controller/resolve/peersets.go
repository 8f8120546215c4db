package resolve

import (
	"iter"
	"maps"
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/selectorindex"
	"picket.dev/picket/pkg/translate"
)

// group is the pods of a namespace that have the same labels. Selectors are
// matched against groups, never against pods.
type group struct {
	namespace *namespace
	key       string
	labels    labels.Set
	pods      sets.Set[*Pod]
	sets      []v1alpha1.SetID
	// tagged says that the group is in its namespace's index, and current that
	// sets is up to date.
	tagged, current bool
}

// peerSet is a selection whose pods are being tagged.
type peerSet struct {
	holds int
	// sponsor is the namespace of the policy that first held it.
	sponsor string
	pods    labels.Selector
	// It looks either in one namespace or in a scope.
	namespace *namespace
	scope     *scope
}

// scope is a namespace selector, with the peer sets that share it.
type scope struct {
	key      string
	selector labels.Selector
	sets     selectorindex.Selectors[v1alpha1.SetID]
}

// view is one version of a namespace's labels.
type view struct {
	namespace *namespace
	labels    labels.Set
}

func (ns *namespace) joinGroup(pod *Pod, set labels.Set) {
	// Lengths keep the key unambiguous for labels that no API server has checked.
	key := make([]byte, 0, 128)
	for _, name := range slices.Sorted(maps.Keys(set)) {
		for _, text := range [...]string{name, set[name]} {
			key = append(append(strconv.AppendInt(key, int64(len(text)), 10), ':'), text...)
		}
	}
	g := ns.groups[string(key)]
	if g == nil {
		g = &group{namespace: ns, key: string(key), labels: set, pods: sets.New[*Pod]()}
		ns.groups[g.key] = g
	}
	g.pods.Insert(pod)
	pod.group = g
}

func (r *Resolver) leaveGroup(pod *Pod) {
	g := pod.group
	if g == nil {
		return
	}
	pod.group = nil
	if g.pods.Delete(pod); len(g.pods) == 0 {
		delete(g.namespace.groups, g.key)
		g.namespace.tagged.Remove(g)
		r.retagged.Delete(g)
	}
}

// Sets returns the held peer sets that a live pod is in, sorted. The slice is
// shared and never changes.
func (r *Resolver) Sets(pod *Pod) []v1alpha1.SetID {
	g := pod.group
	if g.current {
		return g.sets
	}
	ns := g.namespace
	ids := slices.Collect(ns.sets.Matching(g.labels))
	for scope := range r.scopesOf(ns) {
		ids = slices.AppendSeq(ids, scope.sets.Matching(g.labels))
	}
	slices.Sort(ids)
	g.sets, g.current = slices.Compact(ids), true
	if !g.tagged {
		g.tagged = true
		ns.tagged.Add(g, g.labels)
	}
	return g.sets
}

func (r *Resolver) scopesOf(ns *namespace) iter.Seq[*scope] {
	return func(yield func(*scope) bool) {
		for _, view := range ns.views {
			for scope := range r.scopeIndex.Matching(view.labels) {
				if !yield(scope) {
					return
				}
			}
		}
	}
}

// TakeRetagged returns the pods whose Sets may have been changed by Hold,
// Release or SetViews since the last call.
func (r *Resolver) TakeRetagged() []*Pod {
	var pods []*Pod
	for _, g := range take(&r.retagged) {
		pods = slices.AppendSeq(pods, maps.Keys(g.pods))
	}
	return pods
}

// Sound reports whether the sets of a policy that was read back from a record
// are those that its selectors define, so that it can be held.
func Sound(policy *v1alpha1.Policy) bool {
	for peer := range taggedPeers(policy) {
		_, podErr := metav1.LabelSelectorAsSelector(peer.PodSelector)
		_, namespaceErr := metav1.LabelSelectorAsSelector(peer.NamespaceSelector)
		if podErr != nil || namespaceErr != nil || translate.SetOf(peer.PodSelection) != peer.Set {
			return false
		}
	}
	return true
}

func taggedPeers(policy *v1alpha1.Policy) iter.Seq[*v1alpha1.PodPeer] {
	return func(yield func(*v1alpha1.PodPeer) bool) {
		if policy == nil {
			return
		}
		for _, list := range [...]*v1alpha1.RuleList{policy.Ingress, policy.Egress} {
			if list == nil {
				continue
			}
			for _, rule := range list.Rules {
				for i := range rule.Pods {
					if rule.Pods[i].Set != "" && !yield(&rule.Pods[i]) {
						return
					}
				}
			}
		}
	}
}

// MaxSets bounds the peer sets that the policies of one namespace, or the
// cluster-wide ones, may bring in. Without it one tenant could tag other
// tenants' pods until no record could hold them.
const MaxSets = 20_000

// Affords reports whether holding a policy would stay within MaxSets.
func (r *Resolver) Affords(policy *v1alpha1.Policy) bool {
	fresh := sets.New[v1alpha1.SetID]()
	for peer := range taggedPeers(policy) {
		if r.sets[peer.Set] == nil {
			fresh.Insert(peer.Set)
		}
	}
	return len(fresh) == 0 || r.sponsored[policy.Source.Namespace]+len(fresh) <= MaxSets
}

// Hold tags pods with the peer sets of a translated or Sound policy, until it is
// released. A writer holds every version that an agent may be enforcing.
func (r *Resolver) Hold(policy *v1alpha1.Policy) {
	for peer := range taggedPeers(policy) {
		if set := r.sets[peer.Set]; set != nil {
			set.holds++
			continue
		}
		set := &peerSet{holds: 1, sponsor: policy.Source.Namespace, pods: r.compile(peer.PodSelector)}
		r.sponsored[set.sponsor]++
		r.sets[peer.Set] = set
		if peer.Namespace != "" {
			set.namespace = r.namespace(peer.Namespace)
			set.namespace.sets.Add(peer.Set, set.pods)
		} else {
			set.scope = r.scope(r.compile(peer.NamespaceSelector))
			set.scope.sets.Add(peer.Set, set.pods)
		}
		r.retagMembers(set)
	}
}

// Release undoes one Hold.
func (r *Resolver) Release(policy *v1alpha1.Policy) {
	for peer := range taggedPeers(policy) {
		set := r.sets[peer.Set]
		if set.holds--; set.holds > 0 {
			continue
		}
		delete(r.sets, peer.Set)
		if r.sponsored[set.sponsor]--; r.sponsored[set.sponsor] == 0 {
			delete(r.sponsored, set.sponsor)
		}
		r.retagMembers(set)
		if set.namespace != nil {
			set.namespace.sets.Remove(peer.Set)
			r.tidy(set.namespace)
		} else if set.scope.sets.Remove(peer.Set); set.scope.sets.Len() == 0 {
			delete(r.scopes, set.scope.key)
			r.scopeIndex.Remove(set.scope)
		}
	}
}

func (r *Resolver) compile(selector *metav1.LabelSelector) labels.Selector {
	if selector == nil {
		return labels.Everything()
	}
	if compiled, known := r.compiled.Get(selector); known {
		return compiled.(labels.Selector)
	}
	compiled, _ := metav1.LabelSelectorAsSelector(selector) // held policies are valid
	r.compiled.Add(selector, compiled)
	return compiled
}

func (r *Resolver) scope(selector labels.Selector) *scope {
	key := selector.String()
	if r.scopes[key] == nil {
		r.scopes[key] = &scope{key: key, selector: selector}
		r.scopeIndex.Add(r.scopes[key], selector)
	}
	return r.scopes[key]
}

func (r *Resolver) retagMembers(set *peerSet) {
	if set.namespace != nil {
		r.retag(set.namespace, set.pods)
		return
	}
	for view := range r.views.Matching(set.scope.selector) {
		r.retag(view.namespace, set.pods)
	}
}

func (r *Resolver) retag(ns *namespace, pods labels.Selector) {
	for g := range ns.tagged.Matching(pods) {
		g.current = false
		r.retagged.Insert(g)
	}
}

// SetViews gives the versions of a namespace's labels that an agent may be
// using. Its pods are tagged for every scope that one of them matches.
func (r *Resolver) SetViews(name string, versions ...labels.Set) {
	ns := r.namespace(name)
	before := sets.New(slices.Collect(r.scopesOf(ns))...)
	for _, view := range ns.views {
		r.views.Remove(view)
	}
	ns.views = nil
	for _, set := range versions {
		view := &view{ns, set}
		ns.views = append(ns.views, view)
		r.views.Add(view, set)
	}
	if !before.Equal(sets.New(slices.Collect(r.scopesOf(ns))...)) {
		r.retag(ns, labels.Everything())
	}
	r.tidy(ns)
}
