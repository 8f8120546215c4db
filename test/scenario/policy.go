package scenario

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/test/reference"
)

func (g *Generator) selector(from []label) *metav1.LabelSelector {
	selector := &metav1.LabelSelector{}
	for range pick(g, []int{0, 0, 1, 1, 1, 1, 2, 2}) {
		label := pick(g, from)
		if g.chance(0.3) {
			if selector.MatchLabels == nil {
				selector.MatchLabels = map[string]string{}
			}
			selector.MatchLabels[label.key] = pick(g, label.values)
			continue
		}
		term := metav1.LabelSelectorRequirement{Key: label.key, Operator: pick(g, []metav1.LabelSelectorOperator{
			metav1.LabelSelectorOpIn, metav1.LabelSelectorOpNotIn, metav1.LabelSelectorOpExists, metav1.LabelSelectorOpDoesNotExist,
		})}
		if term.Operator == metav1.LabelSelectorOpIn || term.Operator == metav1.LabelSelectorOpNotIn {
			term.Values = several(g, 1, 2, func() string { return pick(g, label.values) })
		}
		selector.MatchExpressions = append(selector.MatchExpressions, term)
	}
	return selector
}

func (g *Generator) namespaceSelector() *metav1.LabelSelector {
	return g.selector(append(slices.Clip(namespaceLabels), label{corev1.LabelMetadataName, namespaceNames}))
}

// prefix returns a range around an address that matters, with its host bits still set.
func (g *Generator) prefix() netip.Prefix {
	address := pick(g, g.Addresses())
	lengths := []int{0, 0, 1, 8, 16, 23, 24, 28, 31, 32}
	if address.Is6() {
		lengths = []int{0, 0, 1, 8, 32, 47, 64, 124, 127, 128}
	}
	return netip.PrefixFrom(address, pick(g, lengths))
}

func (g *Generator) block() *networkingv1.IPBlock {
	spell := func(prefix netip.Prefix) string {
		if g.options.Skew && g.chance(0.3) {
			return prefix.String()
		}
		return prefix.Masked().String()
	}
	whole := g.prefix()
	block := &networkingv1.IPBlock{CIDR: spell(whole)}
	for range pick(g, []int{0, 4, 10}) {
		if hole := g.prefix(); hole.Bits() > whole.Bits() && whole.Contains(hole.Addr()) {
			block.Except = append(block.Except, spell(hole))
		}
	}
	return block
}

// portRange may be a single port.
func (g *Generator) portRange() (first, last int32) {
	first, last = pick(g, append([]int32{1}, Ports...)), pick(g, append([]int32{65535}, Ports...))
	return min(first, last), max(first, last)
}

func (g *Generator) mode() map[string]string {
	if g.options.Audit && g.chance(0.3) {
		return map[string]string{reference.ModeAnnotation: reference.AuditMode}
	}
	return nil
}

func (g *Generator) policy(meta metav1.ObjectMeta) *networkingv1.NetworkPolicy {
	const in, out = networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress
	meta.Annotations = g.mode()
	return &networkingv1.NetworkPolicy{ObjectMeta: meta, Spec: networkingv1.NetworkPolicySpec{
		PodSelector: *g.selector(podLabels),
		PolicyTypes: pick(g, [][]networkingv1.PolicyType{nil, {in}, {out}, {in, out}, {out, in}}),
		Ingress: several(g, 0, 3, func() networkingv1.NetworkPolicyIngressRule {
			return networkingv1.NetworkPolicyIngressRule{From: several(g, 0, 3, g.peer), Ports: several(g, 0, 3, g.port)}
		}),
		Egress: several(g, 0, 3, func() networkingv1.NetworkPolicyEgressRule {
			return networkingv1.NetworkPolicyEgressRule{To: several(g, 0, 3, g.peer), Ports: several(g, 0, 3, g.port)}
		}),
	}}
}

func (g *Generator) peer() networkingv1.NetworkPolicyPeer {
	switch g.random.IntN(5) {
	case 0:
		return networkingv1.NetworkPolicyPeer{PodSelector: g.selector(podLabels)}
	case 1:
		return networkingv1.NetworkPolicyPeer{NamespaceSelector: g.namespaceSelector()}
	case 2:
		return networkingv1.NetworkPolicyPeer{NamespaceSelector: g.namespaceSelector(), PodSelector: g.selector(podLabels)}
	default:
		return networkingv1.NetworkPolicyPeer{IPBlock: g.block()}
	}
}

func (g *Generator) port() networkingv1.NetworkPolicyPort {
	var port networkingv1.NetworkPolicyPort
	if g.chance(0.8) {
		port.Protocol = ptr.To(g.protocol())
	}
	switch g.random.IntN(7) {
	case 0, 1:
		port.Port = ptr.To(intstr.FromInt32(pick(g, Ports)))
	case 2, 3:
		port.Port = ptr.To(intstr.FromString(pick(g, portNames)))
	case 4, 5:
		first, last := g.portRange()
		port.Port, port.EndPort = ptr.To(intstr.FromInt32(first)), &last
	}
	return port
}

func (g *Generator) clusterPolicy(meta metav1.ObjectMeta) *v1beta1.ClusterNetworkPolicy {
	meta.Annotations = g.mode()
	subject := g.podPeer()
	return &v1beta1.ClusterNetworkPolicy{ObjectMeta: meta, Spec: v1beta1.ClusterNetworkPolicySpec{
		Tier:     pick(g, []v1beta1.Tier{v1beta1.AdminTier, v1beta1.BaselineTier}),
		Priority: pick(g, []int32{0, 20, 20, 100, 1000}),
		Subject:  v1beta1.ClusterNetworkPolicySubject(subject),
		Ingress:  several(g, 0, 3, g.clusterIngressRule),
		Egress:   several(g, 0, 3, g.clusterEgressRule),
	}}
}

func (g *Generator) action() v1beta1.ClusterNetworkPolicyRuleAction {
	return pick(g, []v1beta1.ClusterNetworkPolicyRuleAction{
		v1beta1.ClusterNetworkPolicyRuleActionAccept, v1beta1.ClusterNetworkPolicyRuleActionDeny, v1beta1.ClusterNetworkPolicyRuleActionPass,
	})
}

func (g *Generator) podPeer() v1beta1.ClusterNetworkPolicyIngressPeer {
	if g.chance(0.4) {
		return v1beta1.ClusterNetworkPolicyIngressPeer{Namespaces: g.namespaceSelector()}
	}
	return v1beta1.ClusterNetworkPolicyIngressPeer{Pods: &v1beta1.NamespacedPod{NamespaceSelector: *g.namespaceSelector(), PodSelector: *g.selector(podLabels)}}
}

func (g *Generator) clusterIngressRule() v1beta1.ClusterNetworkPolicyIngressRule {
	rule := v1beta1.ClusterNetworkPolicyIngressRule{Action: g.action(), From: several(g, 1, 2, g.podPeer), Protocols: g.clusterProtocols(true)}
	if g.options.Skew && g.chance(0.03) {
		rule.From = append(rule.From, v1beta1.ClusterNetworkPolicyIngressPeer{})
	}
	return rule
}

func (g *Generator) clusterEgressRule() v1beta1.ClusterNetworkPolicyEgressRule {
	podsOnly := g.chance(0.5)
	peer := func() (peer v1beta1.ClusterNetworkPolicyEgressPeer) {
		switch kind := g.random.IntN(30); {
		case podsOnly || kind < 6:
			pods := g.podPeer()
			peer.Namespaces, peer.Pods = pods.Namespaces, pods.Pods
		case kind < 14:
			peer.Nodes = g.selector(nodeLabels)
		case kind == 14:
			peer.DomainNames = []v1beta1.DomainName{"*.example.com"}
		case kind == 15 && g.options.Skew:
		default:
			peer.Networks = slices.Compact(several(g, 1, 2, func() v1beta1.CIDR { return v1beta1.CIDR(g.prefix().Masked().String()) }))
		}
		return peer
	}
	return v1beta1.ClusterNetworkPolicyEgressRule{Action: g.action(), To: several(g, 1, 3, peer), Protocols: g.clusterProtocols(podsOnly)}
}

func (g *Generator) clusterProtocols(mayName bool) []v1beta1.ClusterNetworkPolicyProtocol {
	if g.chance(0.3) {
		return nil
	}
	return several(g, 1, 3, func() (protocol v1beta1.ClusterNetworkPolicyProtocol) {
		if mayName && g.chance(0.3) {
			protocol.DestinationNamedPort = pick(g, portNames)
			return protocol
		}
		port := &v1beta1.Port{Number: pick(g, Ports)}
		if first, last := g.portRange(); first < last && g.chance(0.6) {
			port = &v1beta1.Port{Range: &v1beta1.PortRange{Start: first, End: last}}
		}
		switch g.protocol() {
		case corev1.ProtocolTCP:
			protocol.TCP = &v1beta1.ClusterNetworkPolicyProtocolTCP{DestinationPort: port}
		case corev1.ProtocolUDP:
			protocol.UDP = &v1beta1.ClusterNetworkPolicyProtocolUDP{DestinationPort: port}
		default:
			protocol.SCTP = &v1beta1.ClusterNetworkPolicyProtocolSCTP{DestinationPort: port}
		}
		return protocol
	})
}
