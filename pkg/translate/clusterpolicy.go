package translate

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// NodeAddresses returns the addresses of the nodes that a selector matches.
type NodeAddresses func(labels.Selector) []netip.Addr

// NeedsNodes reports whether a policy has a nodes peer.
func NeedsNodes(source *policyv1beta1.ClusterNetworkPolicy) bool {
	return slices.ContainsFunc(source.Spec.Egress, func(rule policyv1beta1.ClusterNetworkPolicyEgressRule) bool {
		return slices.ContainsFunc(rule.To, func(peer policyv1beta1.ClusterNetworkPolicyEgressPeer) bool { return peer.Nodes != nil })
	})
}

// ClusterNetworkPolicy translates a policy. It calls nodes only for a policy
// that NeedsNodes.
func ClusterNetworkPolicy(source *policyv1beta1.ClusterNetworkPolicy, nodes NodeAddresses) *v1alpha1.Policy {
	spec := &source.Spec
	policy := newPolicy(KindClusterNetworkPolicy, &source.ObjectMeta, v1alpha1.TierAdmin)
	policy.Source.Namespace = ""
	policy.Priority = spec.Priority
	if spec.Tier == policyv1beta1.BaselineTier {
		policy.Tier = v1alpha1.TierBaseline
	}

	add := func(list **v1alpha1.RuleList, direction string, source policyv1beta1.ClusterNetworkPolicyEgressRule) {
		if *list == nil {
			*list = &v1alpha1.RuleList{}
		}
		rule, err := clusterRule(source, nodes)
		if err != nil {
			// This is how the API says to fail closed.
			effect := "matches nothing"
			rule = v1alpha1.Rule{Name: source.Name, Action: v1alpha1.ActionAccept}
			if source.Action != policyv1beta1.ClusterNetworkPolicyRuleActionAccept {
				effect = "denies everything"
				rule.Action, rule.AllPeers, rule.AllPorts = v1alpha1.ActionDeny, true, true
			}
			noteFault(policy, "spec.%s[%d] %s: %v", direction, len((*list).Rules), effect, err)
		}
		(*list).Rules = append((*list).Rules, rule)
	}
	for _, rule := range spec.Ingress {
		// An egress rule can say all that an ingress rule can.
		general := policyv1beta1.ClusterNetworkPolicyEgressRule{Name: rule.Name, Action: rule.Action, Protocols: rule.Protocols}
		for _, peer := range rule.From {
			general.To = append(general.To, policyv1beta1.ClusterNetworkPolicyEgressPeer{Namespaces: peer.Namespaces, Pods: peer.Pods})
		}
		add(&policy.Ingress, "ingress", general)
	}
	for _, rule := range spec.Egress {
		add(&policy.Egress, "egress", rule)
	}

	var err error
	if policy.Subject, err = clusterSubject(spec.Subject); err != nil {
		// Closing every pod of the cluster over a typo would cut off the means
		// to mend it. The controller keeps the last version instead, if it can.
		policy.Subject, policy.Ingress, policy.Egress, policy.Fault = v1alpha1.PodSelection{}, nil, nil, ""
		noteFault(policy, "spec.subject selects nothing: %v", err)
	} else if spec.Tier != policyv1beta1.AdminTier && spec.Tier != policyv1beta1.BaselineTier {
		policy = policy.Stub("")
		noteFault(policy, "spec.tier %q is unknown, so the policy allows nothing", spec.Tier)
	}
	return policy
}

func clusterSubject(subject policyv1beta1.ClusterNetworkPolicySubject) (v1alpha1.PodSelection, error) {
	switch {
	case subject.Namespaces != nil:
		return selectPods("", subject.Namespaces, nil)
	case subject.Pods != nil:
		return selectPods("", &subject.Pods.NamespaceSelector, &subject.Pods.PodSelector)
	}
	return v1alpha1.PodSelection{}, errors.New("it is of an unknown kind")
}

func clusterRule(source policyv1beta1.ClusterNetworkPolicyEgressRule, nodes NodeAddresses) (v1alpha1.Rule, error) {
	rule := v1alpha1.Rule{Name: source.Name, Action: v1alpha1.Action(source.Action), AllPorts: len(source.Protocols) == 0}
	if rule.Action != v1alpha1.ActionAccept && rule.Action != v1alpha1.ActionDeny && rule.Action != v1alpha1.ActionPass {
		return rule, fmt.Errorf("the action %q is unknown", source.Action)
	}
	for _, peer := range source.To {
		if err := addClusterPeer(&rule, peer, nodes); err != nil {
			return rule, err
		}
	}
	for _, protocol := range source.Protocols {
		port, err := clusterPort(protocol)
		if err != nil {
			return rule, err
		}
		rule.Ports = append(rule.Ports, port)
	}
	return rule, nil
}

func addClusterPeer(rule *v1alpha1.Rule, peer policyv1beta1.ClusterNetworkPolicyEgressPeer, nodes NodeAddresses) error {
	switch {
	case peer.Namespaces != nil:
		return addPods(rule, "", peer.Namespaces, nil)
	case peer.Pods != nil:
		return addPods(rule, "", &peer.Pods.NamespaceSelector, &peer.Pods.PodSelector)
	case peer.Nodes != nil:
		selector, err := metav1.LabelSelectorAsSelector(peer.Nodes)
		if err != nil {
			return err
		}
		for _, addr := range slices.Compact(slices.SortedFunc(slices.Values(nodes(selector)), netip.Addr.Compare)) {
			rule.Blocks = append(rule.Blocks, v1alpha1.Block{CIDR: netip.PrefixFrom(addr, addr.BitLen()).String()})
		}
		return nil
	case len(peer.Networks) > 0:
		for _, cidr := range peer.Networks {
			if err := addBlock(rule, string(cidr), nil); err != nil {
				return err
			}
		}
		return nil
	case len(peer.DomainNames) > 0:
		return errors.New("domainNames peers are not supported")
	}
	return errors.New("a peer is of an unknown kind")
}

func clusterPort(source policyv1beta1.ClusterNetworkPolicyProtocol) (v1alpha1.Port, error) {
	var protocol corev1.Protocol
	var port *policyv1beta1.Port
	switch {
	case source.DestinationNamedPort != "":
		return v1alpha1.Port{Name: source.DestinationNamedPort}, nil
	case source.TCP != nil:
		protocol, port = corev1.ProtocolTCP, source.TCP.DestinationPort
	case source.UDP != nil:
		protocol, port = corev1.ProtocolUDP, source.UDP.DestinationPort
	case source.SCTP != nil:
		protocol, port = corev1.ProtocolSCTP, source.SCTP.DestinationPort
	}
	switch {
	case port == nil:
		// The CRD wants one field at each level, so one that is missing here is
		// a field of a later version, not "any port".
		return v1alpha1.Port{}, errors.New("a protocol match is of an unknown kind")
	case port.Range != nil:
		return portRange(protocol, port.Range.Start, port.Range.End)
	}
	return portRange(protocol, port.Number, port.Number)
}
