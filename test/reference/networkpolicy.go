package reference

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"
)

// namespaceTier applies NetworkPolicies. It is final for an isolated pod.
func (q question) namespaceTier() (decision Decision, final bool) {
	isolated := q.ingress() && q.cluster.namespaceOf(q.subject).Annotations[IsolationAnnotation] == "yes"
	for _, policy := range q.cluster.Policies {
		if policy.Namespace != q.subject.Namespace || !q.counts(policy.Annotations) ||
			!selects(&policy.Spec.PodSelector, q.subject.Labels) || !slices.Contains(policyTypes(policy), q.direction) {
			continue
		}
		isolated = true
		if rule := q.allowingRule(policy); rule >= 0 {
			return Decision{Allowed: true, Reason: NamespaceRule, Policy: policy.Namespace + "/" + policy.Name, Rule: rule}, true
		}
	}
	return Decision{Reason: Isolated}, isolated
}

// policyTypes returns the directions that a policy isolates, defaulted as the API server does.
func policyTypes(policy *networkingv1.NetworkPolicy) []networkingv1.PolicyType {
	switch {
	case len(policy.Spec.PolicyTypes) > 0:
		return policy.Spec.PolicyTypes
	case len(policy.Spec.Egress) > 0:
		return []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress}
	default:
		return []networkingv1.PolicyType{networkingv1.PolicyTypeIngress}
	}
}

// allowingRule returns the index of the first rule that allows the flow, or -1.
func (q question) allowingRule(policy *networkingv1.NetworkPolicy) int {
	allows := func(peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) bool {
		isPeer := func(peer networkingv1.NetworkPolicyPeer) bool { return q.isPeer(peer, policy.Namespace) }
		return (len(ports) == 0 || slices.ContainsFunc(ports, q.toPort)) && (len(peers) == 0 || slices.ContainsFunc(peers, isPeer))
	}
	if q.ingress() {
		return slices.IndexFunc(policy.Spec.Ingress, func(rule networkingv1.NetworkPolicyIngressRule) bool { return allows(rule.From, rule.Ports) })
	}
	return slices.IndexFunc(policy.Spec.Egress, func(rule networkingv1.NetworkPolicyEgressRule) bool { return allows(rule.To, rule.Ports) })
}

func (q question) isPeer(peer networkingv1.NetworkPolicyPeer, policyNamespace string) bool {
	switch {
	case peer.IPBlock != nil:
		holds := func(cidr string) bool { return inCIDR(cidr, q.peerAddress) }
		return holds(peer.IPBlock.CIDR) && !slices.ContainsFunc(peer.IPBlock.Except, holds)
	case q.peer == nil:
		return false
	case peer.PodSelector != nil && !selects(peer.PodSelector, q.peer.Labels):
		return false
	case peer.NamespaceSelector != nil:
		return selects(peer.NamespaceSelector, q.cluster.namespaceOf(q.peer).Labels)
	default:
		// With no field set the peer is of a kind that this API version does not know.
		return peer.PodSelector != nil && q.peer.Namespace == policyNamespace
	}
}

func (q question) toPort(port networkingv1.NetworkPolicyPort) bool {
	switch {
	case ptr.Deref(port.Protocol, corev1.ProtocolTCP) != q.flow.Protocol:
		return false
	case port.Port == nil:
		return true
	case port.Port.Type == intstr.String:
		return q.toNamedPort(port.Port.StrVal)
	default:
		return port.Port.IntVal <= q.flow.Port && q.flow.Port <= ptr.Deref(port.EndPort, port.Port.IntVal)
	}
}
