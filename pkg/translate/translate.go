// Package translate turns each kind of source policy into the one form that
// agents compile. It needs no client and never fails: a part that cannot be
// understood is closed, and named in the policy's Fault.
package translate

import (
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	netutils "k8s.io/utils/net"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// The kinds of object that a policy can come from.
const (
	KindNetworkPolicy        = "NetworkPolicy"
	KindClusterNetworkPolicy = "ClusterNetworkPolicy"
	KindNamespace            = "Namespace"
)

const (
	// ModeAnnotation, set to ModeAudit on a policy, takes it out of enforcement.
	ModeAnnotation = "picket.dev/mode"
	// ModeAudit is the only value of ModeAnnotation that has an effect.
	ModeAudit = "audit"
	// IsolationAnnotation, set to "yes" on a namespace, makes its pods deny the
	// ingress that no policy allows.
	IsolationAnnotation = "net.alpha.kubernetes.io/network-isolation"
)

const (
	maxPort = 65535
	// maxFault keeps a fault, which quotes the user's text, fit for an Event.
	maxFault = 400
)

// Isolation returns the policy that a namespace's annotation asks for, or nil.
func Isolation(namespace *corev1.Namespace) *v1alpha1.Policy {
	if namespace.Annotations[IsolationAnnotation] != "yes" {
		return nil
	}
	return &v1alpha1.Policy{
		Source:  v1alpha1.Source{Kind: KindNamespace, Name: namespace.Name, UID: namespace.UID},
		Tier:    v1alpha1.TierNamespace,
		Subject: v1alpha1.PodSelection{Namespace: namespace.Name},
		Ingress: &v1alpha1.RuleList{},
	}
}

func newPolicy(kind string, object *metav1.ObjectMeta, tier v1alpha1.Tier) *v1alpha1.Policy {
	return &v1alpha1.Policy{
		Source: v1alpha1.Source{Kind: kind, Namespace: object.Namespace, Name: object.Name, UID: object.UID, Generation: object.Generation},
		Tier:   tier,
		Audit:  object.Annotations[ModeAnnotation] == ModeAudit,
	}
}

// noteFault keeps a policy's first fault.
func noteFault(policy *v1alpha1.Policy, format string, args ...any) {
	if policy.Fault == "" {
		policy.Fault = fmt.Sprintf("%.*s", maxFault, fmt.Sprintf(format, args...))
	}
}

// ParsePrefix reads a CIDR as leniently as the API server once did: stored
// objects keep host bits, leading zeros and IPv4-mapped forms.
func ParsePrefix(text string) (netip.Prefix, error) {
	_, network, err := netutils.ParseCIDRSloppy(text)
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("%q is not a CIDR", text)
	}
	addr, _ := netip.AddrFromSlice(network.IP)
	ones, bits := network.Mask.Size()
	addr = addr.Unmap()
	return netip.PrefixFrom(addr, ones-(bits-addr.BitLen())), nil
}

func addBlock(rule *v1alpha1.Rule, cidr string, except []string) error {
	prefix, err := ParsePrefix(cidr)
	if err != nil {
		return err
	}
	block := v1alpha1.Block{CIDR: prefix.String()}
	for _, text := range except {
		hole, err := ParsePrefix(text)
		switch {
		case err != nil:
			return err
		case !hole.Overlaps(prefix):
		case hole.Bits() <= prefix.Bits():
			return nil
		default:
			block.Except = append(block.Except, hole.String())
		}
	}
	rule.Blocks = append(rule.Blocks, block)
	return nil
}

func portRange(protocol corev1.Protocol, first, last int32) (v1alpha1.Port, error) {
	if first < 1 || last < first || last > maxPort {
		return v1alpha1.Port{}, fmt.Errorf("%d-%d is not a range of ports", first, last)
	}
	return v1alpha1.Port{Protocol: protocol, First: first, Last: last}, nil
}
