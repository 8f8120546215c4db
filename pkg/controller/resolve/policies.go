package resolve

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/pkg/translate"
)

// PolicyKey names the object that a policy comes from.
type PolicyKey struct{ Kind, Namespace, Name string }

// Compare orders keys by namespace, name and kind. Unlike cmp.Or it stops at the
// first difference, which counts when a round sorts every policy.
func (k PolicyKey) Compare(other PolicyKey) int {
	switch {
	case k.Namespace != other.Namespace:
		return strings.Compare(k.Namespace, other.Namespace)
	case k.Name != other.Name:
		return strings.Compare(k.Name, other.Name)
	}
	return strings.Compare(k.Kind, other.Kind)
}

// KeyOf returns the key of a policy's source.
func KeyOf(source v1alpha1.Source) PolicyKey {
	return PolicyKey{source.Kind, source.Namespace, source.Name}
}

// Policy returns a policy, or nil.
func (r *Resolver) Policy(key PolicyKey) *v1alpha1.Policy {
	r.followNodes()
	return r.policies[key]
}

// Policies is the number of policies.
func (r *Resolver) Policies() int { return len(r.policies) }

// PolicyKeys lists the policies, in no order.
func (r *Resolver) PolicyKeys() []PolicyKey { return slices.Collect(maps.Keys(r.policies)) }

// SetPolicy adds or replaces a translated policy, or with nil removes it.
func (r *Resolver) SetPolicy(key PolicyKey, policy *v1alpha1.Policy) {
	if reflect.DeepEqual(r.policies[key], policy) {
		return
	}
	if policy == nil {
		delete(r.policies, key)
	} else {
		r.policies[key] = policy
	}
	note(r.changedPolicies, key)
}

// SetClusterPolicy adds or replaces a ClusterNetworkPolicy, or with nil removes it.
func (r *Resolver) SetClusterPolicy(name string, source *policyv1beta1.ClusterNetworkPolicy) {
	var policy *v1alpha1.Policy
	if source != nil {
		policy = translate.ClusterNetworkPolicy(source, r.nodeAddresses)
	}
	if source != nil && translate.NeedsNodes(source) {
		r.nodePolicies[name] = source
	} else {
		delete(r.nodePolicies, name)
	}
	r.SetPolicy(PolicyKey{Kind: translate.KindClusterNetworkPolicy, Name: name}, policy)
}

// NeedsNodes reports whether some policy selects nodes.
func (r *Resolver) NeedsNodes() bool { return len(r.nodePolicies) > 0 }

// Node is what policy needs of a node.
type Node struct {
	Labels labels.Set
	Addrs  []netip.Addr
}

// TrimNode reduces a node.
func TrimNode(object *corev1.Node) *Node {
	node := &Node{Labels: object.Labels}
	for _, address := range object.Status.Addresses {
		if addr, ok := podinfo.ParseAddr(address.Address); ok {
			node.Addrs = append(node.Addrs, addr)
		}
	}
	return node
}

// SetNode adds or replaces a node, or with nil removes it.
func (r *Resolver) SetNode(name string, node *Node) {
	old, known := r.nodes[name]
	switch {
	case node == nil && known:
		delete(r.nodes, name)
	case node != nil && (!known || !maps.Equal(old.Labels, node.Labels) || !slices.Equal(old.Addrs, node.Addrs)):
		r.nodes[name] = *node
	default:
		return
	}
	r.nodesChanged = true
}

// followNodes translates the policies with nodes peers again, once for however
// many nodes have changed.
func (r *Resolver) followNodes() {
	if r.nodesChanged {
		r.nodesChanged = false
		for name, source := range r.nodePolicies {
			r.SetClusterPolicy(name, source)
		}
	}
}

func (r *Resolver) nodeAddresses(selector labels.Selector) []netip.Addr {
	var addrs []netip.Addr
	for _, node := range r.nodes {
		if selector.Matches(node.Labels) {
			addrs = append(addrs, node.Addrs...)
		}
	}
	return addrs
}
