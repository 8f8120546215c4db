// Package flowlog defines the flow records that agents write and the plugin
// reads, and the words for a decision.
package flowlog

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"time"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/printable"
)

// LeaseName names a Lease in Picket's namespace. While it is current, agents
// also report allowed connections.
const LeaseName = "picket-allowed-flows"

// Record is one line of an agent's standard output: a Flow, or a count of those
// that were left out.
type Record struct {
	// Time comes first, which is how Parse tells a record from a log line.
	Time time.Time `json:"time"`
	Node string    `json:"node"`
	*Flow
	// LeftOut counts the records that rate limits dropped since the last count.
	LeftOut uint64 `json:"leftOut,omitempty"`
}

// Flow is what became of a connection at one of its ends.
type Flow struct {
	// Direction is "egress" for the source's rules, "ingress" for the destination's.
	Direction   string `json:"direction"`
	Source      End    `json:"source"`
	Destination End    `json:"destination"`
	// Protocol is TCP, UDP, SCTP, ICMP, ICMPv6 or a number.
	Protocol string `json:"protocol"`
	Decision
	// Audit is what audit policies would make of it, if that is another verdict.
	Audit *Decision `json:"audit,omitempty"`
}

// End is an end of a connection, after Service translation.
type End struct {
	Namespace string     `json:"namespace,omitempty"`
	Pod       string     `json:"pod,omitempty"`
	IP        netip.Addr `json:"ip"`
	Port      uint16     `json:"port,omitempty"`
}

// String names the pod, or else the address.
func (e End) String() string {
	if e.Pod == "" {
		return printable.Text(e.IP.String())
	}
	return printable.Name(e.Namespace, e.Pod)
}

// Verdict is what happens to a connection.
type Verdict string

// The verdicts. The last two are a Flow's Outcome only.
const (
	Allowed    Verdict = "allowed"
	Denied     Verdict = "denied"
	WouldDeny  Verdict = "would-deny"
	WouldAllow Verdict = "would-allow"
)

// VerdictOf returns Allowed or Denied.
func VerdictOf(allowed bool) Verdict {
	if allowed {
		return Allowed
	}
	return Denied
}

// Outcome returns an audit finding, or else the verdict.
func (f *Flow) Outcome() Verdict {
	switch {
	case f.Audit == nil:
		return f.Verdict
	case f.Audit.Verdict == Denied:
		return WouldDeny
	}
	return WouldAllow
}

// Port returns the protocol and the destination's port, as in "TCP/80".
func (f *Flow) Port() string {
	if f.Destination.Port == 0 {
		return printable.Text(f.Protocol)
	}
	return fmt.Sprintf("%s/%d", printable.Text(f.Protocol), f.Destination.Port)
}

// Decision is a verdict in one direction, and its ground.
type Decision struct {
	Verdict Verdict        `json:"verdict"`
	Reason  compiler.Cause `json:"reason"`
	// Policies holds the policy whose rule decided, or those that isolate the pod.
	Policies []Policy `json:"policies,omitempty"`
	// Rule counts from 0 in the policy's ingress or egress list.
	Rule     *int   `json:"rule,omitempty"`
	RuleName string `json:"ruleName,omitempty"`
}

// The reasons that lie outside the rules.
const (
	// ReasonSuperseded: the rules changed several times before the record was written.
	ReasonSuperseded compiler.Cause = "superseded"
	// ReasonNoPod: this end is not a pod.
	ReasonNoPod compiler.Cause = "no-pod"
	// ReasonItself: the pod connects to itself.
	ReasonItself compiler.Cause = "itself"
	// ReasonOwnNode: the pod's node opens the connection.
	ReasonOwnNode compiler.Cause = "own-node"
)

// Policy names a source policy.
type Policy struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
}

// PolicyOf names the source of a policy.
func PolicyOf(policy *v1alpha1.Policy) Policy {
	return Policy{policy.Source.Kind, policy.Source.Namespace, policy.Source.Name}
}

func (p Policy) String() string {
	return printable.Text(p.Kind) + " " + printable.Name(p.Namespace, p.Name)
}

// Decide describes a match. Isolators are those of the pod that it is about.
func Decide(decider compiler.Decider, denies bool, isolators []*v1alpha1.Policy) Decision {
	decision := Decision{Verdict: VerdictOf(!denies), Reason: decider.Cause}
	switch decider.Cause {
	case compiler.CauseRule:
		decision.Policies, decision.Rule, decision.RuleName = []Policy{PolicyOf(decider.Policy)}, &decider.Index, decider.Name
	case compiler.CauseIsolation:
		for _, policy := range isolators {
			decision.Policies = append(decision.Policies, PolicyOf(policy))
		}
	}
	return decision
}

var grounds = map[compiler.Cause]string{
	compiler.CauseOpen:       "no policy restricts it",
	compiler.CauseIsolation:  "the pod is isolated, and no rule allows it",
	compiler.CauseHold:       "the pod is held until other nodes know its address",
	compiler.CauseUnreadable: "the packet's ports could not be read",
	ReasonSuperseded:         "by rules that have since been replaced",
	ReasonNoPod:              "not a pod, so no policy applies",
	ReasonItself:             "a pod can always reach itself",
	ReasonOwnNode:            "a node can always reach its own pods",
}

// Why gives the ground in words.
func (d Decision) Why(direction string) string {
	switch {
	case len(d.Policies) == 0:
		return cmp.Or(grounds[d.Reason], printable.Text(string(d.Reason)))
	case d.Rule != nil:
		return d.Policies[0].String() + " " + RuleName(direction, *d.Rule, d.RuleName)
	}
	names := make([]string, len(d.Policies))
	for i, policy := range d.Policies {
		if names[i] = policy.String(); i > 0 && policy.Kind == d.Policies[i-1].Kind {
			names[i] = printable.Text(policy.Name)
		}
	}
	return "no rule allows it; isolated by " + printable.Some(names, 3)
}

// RuleName points at a rule, as in `ingress[0] "allow-dns"`.
func RuleName(direction string, index int, name string) string {
	text := fmt.Sprintf("%s[%d]", printable.Text(direction), index)
	if name != "" {
		text += fmt.Sprintf(" %q", name)
	}
	return text
}

// Parse reads a line of an agent's output. It returns false for the debug log's.
func Parse(line []byte) (record Record, ok bool) {
	ok = bytes.HasPrefix(line, []byte(`{"time":`)) && json.Unmarshal(line, &record) == nil
	return record, ok && (record.LeftOut > 0 || record.Flow != nil && record.Verdict != "")
}
