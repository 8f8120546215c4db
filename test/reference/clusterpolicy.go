package reference

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// clusterTier applies one tier of ClusterNetworkPolicies. The first matching
// rule ends the tier, and is final unless it passes.
func (q question) clusterTier(tier v1beta1.Tier, reason Reason) (decision Decision, final bool) {
	var policies []*v1beta1.ClusterNetworkPolicy
	for _, policy := range q.cluster.ClusterPolicies {
		subject := policy.Spec.Subject
		if policy.Spec.Tier == tier && q.counts(policy.Annotations) && q.isSelected(q.subject, subject.Namespaces, subject.Pods) {
			policies = append(policies, policy)
		}
	}
	slices.SortFunc(policies, func(a, b *v1beta1.ClusterNetworkPolicy) int {
		return cmp.Or(cmp.Compare(a.Spec.Priority, b.Spec.Priority), cmp.Compare(a.Name, b.Name))
	})
	for _, policy := range policies {
		for i, rule := range q.clusterRules(policy) {
			action, matched := q.apply(rule)
			if matched {
				allowed := action == v1beta1.ClusterNetworkPolicyRuleActionAccept
				return Decision{Allowed: allowed, Reason: reason, Policy: policy.Name, Rule: i}, action != v1beta1.ClusterNetworkPolicyRuleActionPass
			}
		}
	}
	return Decision{}, false
}

// clusterRules returns the rules for the question's direction in the egress
// form, which can express all that the ingress form can.
func (q question) clusterRules(policy *v1beta1.ClusterNetworkPolicy) []v1beta1.ClusterNetworkPolicyEgressRule {
	if !q.ingress() {
		return policy.Spec.Egress
	}
	var rules []v1beta1.ClusterNetworkPolicyEgressRule
	for _, ingress := range policy.Spec.Ingress {
		rule := v1beta1.ClusterNetworkPolicyEgressRule{Action: ingress.Action, Protocols: ingress.Protocols}
		for _, peer := range ingress.From {
			rule.To = append(rule.To, v1beta1.ClusterNetworkPolicyEgressPeer{Namespaces: peer.Namespaces, Pods: peer.Pods})
		}
		rules = append(rules, rule)
	}
	return rules
}

// apply returns what a rule does to the flow. One with an unknown peer fails
// closed: an Accept matches nothing, and any other action denies everything.
func (q question) apply(rule v1beta1.ClusterNetworkPolicyEgressRule) (action v1beta1.ClusterNetworkPolicyRuleAction, matched bool) {
	if slices.ContainsFunc(rule.To, unknownPeer) {
		return v1beta1.ClusterNetworkPolicyRuleActionDeny, rule.Action != v1beta1.ClusterNetworkPolicyRuleActionAccept
	}
	toPort := len(rule.Protocols) == 0 || slices.ContainsFunc(rule.Protocols, q.toProtocol)
	return rule.Action, toPort && slices.ContainsFunc(rule.To, q.isClusterPeer)
}

// unknownPeer is also true of domainNames, which Picket does not resolve.
func unknownPeer(peer v1beta1.ClusterNetworkPolicyEgressPeer) bool {
	return peer.Namespaces == nil && peer.Pods == nil && peer.Nodes == nil && len(peer.Networks) == 0
}

func (q question) isClusterPeer(peer v1beta1.ClusterNetworkPolicyEgressPeer) bool {
	switch {
	case peer.Nodes != nil:
		hasAddress := func(address corev1.NodeAddress) bool { return address.Address == q.peerAddress.String() }
		return slices.ContainsFunc(q.cluster.Nodes, func(node *corev1.Node) bool {
			return selects(peer.Nodes, node.Labels) && slices.ContainsFunc(node.Status.Addresses, hasAddress)
		})
	case len(peer.Networks) > 0:
		return slices.ContainsFunc(peer.Networks, func(cidr v1beta1.CIDR) bool { return inCIDR(string(cidr), q.peerAddress) })
	default:
		return q.isSelected(q.peer, peer.Namespaces, peer.Pods)
	}
}

// isSelected matches a pod against whichever of the two forms is set.
func (q question) isSelected(pod *corev1.Pod, namespaces *metav1.LabelSelector, pods *v1beta1.NamespacedPod) bool {
	switch {
	case pod == nil:
		return false
	case namespaces != nil:
		return selects(namespaces, q.cluster.namespaceOf(pod).Labels)
	default:
		return pods != nil && selects(&pods.NamespaceSelector, q.cluster.namespaceOf(pod).Labels) && selects(&pods.PodSelector, pod.Labels)
	}
}

func (q question) toProtocol(protocol v1beta1.ClusterNetworkPolicyProtocol) bool {
	switch {
	case protocol.TCP != nil:
		return q.flow.Protocol == corev1.ProtocolTCP && q.toNumber(protocol.TCP.DestinationPort)
	case protocol.UDP != nil:
		return q.flow.Protocol == corev1.ProtocolUDP && q.toNumber(protocol.UDP.DestinationPort)
	case protocol.SCTP != nil:
		return q.flow.Protocol == corev1.ProtocolSCTP && q.toNumber(protocol.SCTP.DestinationPort)
	default:
		return protocol.DestinationNamedPort != "" && q.toNamedPort(protocol.DestinationNamedPort)
	}
}

func (q question) toNumber(port *v1beta1.Port) bool {
	switch {
	case port == nil:
		return true
	case port.Range != nil:
		return port.Range.Start <= q.flow.Port && q.flow.Port <= port.Range.End
	default:
		return port.Number == q.flow.Port
	}
}
