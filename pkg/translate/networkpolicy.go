package translate

import (
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// NetworkPolicy translates a policy, with or without the API server's defaults.
// Its namespace must be set.
func NetworkPolicy(source *networkingv1.NetworkPolicy) *v1alpha1.Policy {
	policy := newPolicy(KindNetworkPolicy, &source.ObjectMeta, v1alpha1.TierNamespace)
	spec := &source.Spec
	defaulted := len(spec.PolicyTypes) == 0
	if defaulted || slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeIngress) {
		policy.Ingress = &v1alpha1.RuleList{}
		for i, rule := range spec.Ingress {
			policy.Ingress.Rules = append(policy.Ingress.Rules, allowRule(policy, "ingress", i, rule.From, rule.Ports))
		}
	}
	if defaulted && len(spec.Egress) > 0 || slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeEgress) {
		policy.Egress = &v1alpha1.RuleList{}
		for i, rule := range spec.Egress {
			policy.Egress.Rules = append(policy.Egress.Rules, allowRule(policy, "egress", i, rule.To, rule.Ports))
		}
	}

	var err error
	if policy.Subject, err = selectPods(source.Namespace, nil, &spec.PodSelector); err != nil {
		policy = policy.Stub("")
		policy.Subject = v1alpha1.PodSelection{Namespace: source.Namespace}
		noteFault(policy, "spec.podSelector is invalid, so the policy isolates its whole namespace: %v", err)
	}
	return policy
}

func allowRule(policy *v1alpha1.Policy, direction string, index int, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) v1alpha1.Rule {
	rule := v1alpha1.Rule{Action: v1alpha1.ActionAccept, AllPeers: len(peers) == 0, AllPorts: len(ports) == 0}
	for _, peer := range peers {
		var err error
		switch selects := peer.PodSelector != nil || peer.NamespaceSelector != nil; {
		case selects == (peer.IPBlock != nil):
			err = errors.New("it needs either selectors or an ipBlock")
		case selects:
			err = addPods(&rule, policy.Source.Namespace, peer.NamespaceSelector, peer.PodSelector)
		default:
			err = addBlock(&rule, peer.IPBlock.CIDR, peer.IPBlock.Except)
		}
		if err != nil {
			noteFault(policy, "a peer of spec.%s[%d] matches nothing: %v", direction, index, err)
		}
	}
	for _, source := range ports {
		if port, err := allowedPort(source); err != nil {
			noteFault(policy, "a port of spec.%s[%d] matches nothing: %v", direction, index, err)
		} else {
			rule.Ports = append(rule.Ports, port)
		}
	}
	return rule
}

func allowedPort(source networkingv1.NetworkPolicyPort) (v1alpha1.Port, error) {
	protocol := ptr.Deref(source.Protocol, corev1.ProtocolTCP)
	switch {
	case protocol != corev1.ProtocolTCP && protocol != corev1.ProtocolUDP && protocol != corev1.ProtocolSCTP:
		return v1alpha1.Port{}, fmt.Errorf("%q is not TCP, UDP or SCTP", protocol)
	case source.Port == nil && source.EndPort != nil:
		return v1alpha1.Port{}, errors.New("endPort needs a port")
	case source.Port == nil:
		return v1alpha1.Port{Protocol: protocol, Last: maxPort}, nil
	case source.Port.Type == intstr.String && source.Port.StrVal != "":
		return v1alpha1.Port{Protocol: protocol, Name: source.Port.StrVal}, nil
	}
	return portRange(protocol, source.Port.IntVal, ptr.Deref(source.EndPort, source.Port.IntVal))
}
