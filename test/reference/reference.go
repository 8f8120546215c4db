// Package reference says what the verdict on a connection must be, straight
// from the API objects. It is the oracle that Picket is tested against, so it
// shares no code with the product, and prefers being plain to being fast.
package reference

import (
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// The annotations that take part in a verdict.
const (
	// ModeAnnotation, set to AuditMode on a policy, takes it out of enforcement.
	ModeAnnotation = "picket.dev/mode"
	AuditMode      = "audit"
	// IsolationAnnotation, set to "yes" on a namespace, isolates its pods for ingress.
	IsolationAnnotation = "net.alpha.kubernetes.io/network-isolation"
)

// ICMP stands for every protocol that has no ports.
const ICMP corev1.Protocol = "ICMP"

// Cluster is the objects that verdicts depend on. They need not be defaulted.
type Cluster struct {
	Nodes      []*corev1.Node
	Namespaces []*corev1.Namespace
	// Pods are oldest first: of two live pods that show one address, the later owns it.
	Pods            []*corev1.Pod
	Policies        []*networkingv1.NetworkPolicy
	ClusterPolicies []*v1beta1.ClusterNetworkPolicy
}

// Flow is a connection as its opener sees it, after Service translation.
type Flow struct {
	From, To netip.Addr
	Protocol corev1.Protocol
	Port     int32
	// OpenedByNode names the node whose own network stack opened the
	// connection, if one did. A node's address in From does not imply it.
	OpenedByNode string
}

func (f Flow) String() string {
	return fmt.Sprintf("%s -> %s %s/%d", f.From, f.To, f.Protocol, f.Port)
}

// Reason is the kind of ground that a decision rests on.
type Reason string

// The reasons, in the order in which they are tried.
const (
	NoPod         Reason = "this end is not a pod"
	Itself        Reason = "a pod may reach itself"
	OwnNode       Reason = "the pod's own node opened it"
	AdminRule     Reason = "Admin rule"
	NamespaceRule Reason = "NetworkPolicy rule"
	Isolated      Reason = "isolated, and no rule allows it"
	BaselineRule  Reason = "Baseline rule"
	Unrestricted  Reason = "no policy decides"
)

// Decision is the outcome at one end of a connection.
type Decision struct {
	Allowed bool
	Reason  Reason
	// Policy ("name" or "namespace/name") and Rule (from 0) identify the rule
	// that decided, if one did. Of several NetworkPolicy rules it is the first.
	Policy string
	Rule   int
}

func (d Decision) String() string {
	outcome := "denied"
	if d.Allowed {
		outcome = "allowed"
	}
	if d.Policy == "" {
		return fmt.Sprintf("%s (%s)", outcome, d.Reason)
	}
	return fmt.Sprintf("%s (%s %d of %s)", outcome, d.Reason, d.Rule, d.Policy)
}

// Verdict is the outcome at both ends of a connection.
type Verdict struct {
	Egress, Ingress Decision
}

// Allowed reports whether the connection gets through.
func (v Verdict) Allowed() bool { return v.Egress.Allowed && v.Ingress.Allowed }

func (v Verdict) String() string {
	return fmt.Sprintf("egress %s, ingress %s", v.Egress, v.Ingress)
}

// Judge returns the verdict that is enforced, which audit policies have no part in.
func (c *Cluster) Judge(flow Flow) Verdict { return c.judge(flow, false) }

// JudgeWithAudit returns the verdict that would hold if audit policies were enforced.
func (c *Cluster) JudgeWithAudit(flow Flow) Verdict { return c.judge(flow, true) }

func (c *Cluster) judge(flow Flow, withAudit bool) Verdict {
	from, to := c.PodAt(flow.From), c.PodAt(flow.To)
	egress := question{cluster: c, flow: flow, withAudit: withAudit, destination: to}
	ingress := egress
	egress.direction, egress.subject, egress.peer, egress.peerAddress = networkingv1.PolicyTypeEgress, from, to, flow.To
	ingress.direction, ingress.subject, ingress.peer, ingress.peerAddress = networkingv1.PolicyTypeIngress, to, from, flow.From
	return Verdict{Egress: egress.decide(), Ingress: ingress.decide()}
}

// PodAt returns the pod that owns an address, or nil.
func (c *Cluster) PodAt(address netip.Addr) *corev1.Pod {
	var owner *corev1.Pod
	text := address.String()
	for _, pod := range c.Pods {
		for _, ip := range pod.Status.PodIPs {
			if ip.IP == text && Live(pod) {
				owner = pod
			}
		}
	}
	return owner
}

// Live reports whether a pod can be a subject and a selected peer. One that is
// terminating still can.
func Live(pod *corev1.Pod) bool {
	return !pod.Spec.HostNetwork && pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed
}

// question asks about one end of a flow, the subject. Any of its pods is nil
// where that end is not a pod.
type question struct {
	cluster                    *Cluster
	flow                       Flow
	withAudit                  bool
	direction                  networkingv1.PolicyType
	subject, peer, destination *corev1.Pod
	peerAddress                netip.Addr
}

func (q question) decide() Decision {
	switch {
	case q.subject == nil:
		return Decision{Allowed: true, Reason: NoPod}
	case q.subject == q.peer:
		return Decision{Allowed: true, Reason: Itself}
	case q.ingress() && q.flow.OpenedByNode != "" && q.flow.OpenedByNode == q.subject.Spec.NodeName:
		return Decision{Allowed: true, Reason: OwnNode}
	}
	if decision, final := q.clusterTier(v1beta1.AdminTier, AdminRule); final {
		return decision
	}
	if decision, final := q.namespaceTier(); final {
		return decision
	}
	if decision, final := q.clusterTier(v1beta1.BaselineTier, BaselineRule); final {
		return decision
	}
	return Decision{Allowed: true, Reason: Unrestricted}
}

func (q question) ingress() bool { return q.direction == networkingv1.PolicyTypeIngress }

// counts reports whether a policy with these annotations takes part.
func (q question) counts(annotations map[string]string) bool {
	return q.withAudit || annotations[ModeAnnotation] != AuditMode
}
