package model

import (
	"fmt"
	"net/netip"
	"strings"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/portset"
)

// End is one end of a connection.
type End struct {
	// Pod is nil for an address that is no pod's, and for the host's network.
	Pod  *Pod
	Addr netip.Addr
	// Node is set if the end is that node's own network stack.
	Node string
}

// End returns a pod as the end of a connection. It reports false if the pod
// has addresses, but none of the family.
func (m *Model) End(pod *Pod, family Family) (End, bool) {
	end := End{Pod: pod, Addr: pod.Addr(family)}
	if len(pod.Addrs) == 0 {
		end.Addr = m.standIns[family]
	}
	if pod.HostNetwork() {
		end.Pod, end.Node = nil, pod.Object.Spec.NodeName
	}
	return end, end.Addr.IsValid()
}

// Peer returns what rules can ask of an end. Its sets are those of the policies
// whose Rules have been asked for, or after HoldAll of all.
func (m *Model) Peer(end End) compiler.Peer {
	if end.Pod == nil {
		return compiler.Peer{Addr: end.Addr}
	}
	return compiler.Peer{Namespace: end.Pod.Workload.Namespace, Sets: m.resolver.Sets(end.Pod.twin.resolved), Ports: end.Pod.Ports, Addr: end.Addr}
}

// subject is shared by the pods that have the same policies and named ports.
type subject struct {
	*compiler.Subject
	policies []*v1alpha1.Policy
	// profiles are by direction, and by whether audit policies count.
	profiles map[profileKind]compiler.Profile
}

type profileKind struct {
	direction table.Direction
	audit     bool
}

func (m *Model) subjectOf(pod *Pod) *subject {
	if pod = pod.twin; pod.subject == nil {
		found := m.preview.Subject(pod.Workload.Namespace, pod.Labels, pod.Ports)
		key := found.Key()
		if m.subjects[key] == nil {
			m.subjects[key] = &subject{found, found.Policies(), map[profileKind]compiler.Profile{}}
		}
		pod.subject = m.subjects[key]
	}
	return pod.subject
}

// PoliciesOf returns the policies that select a pod, in the order of evaluation.
func (m *Model) PoliciesOf(pod *Pod) []*v1alpha1.Policy { return m.subjectOf(pod).policies }

// Profile returns a pod's rules in one direction. With audit, policies in audit
// mode count as enforced.
func (m *Model) Profile(pod *Pod, direction table.Direction, audit bool) compiler.Profile {
	s, kind := m.subjectOf(pod), profileKind{direction, audit}
	profile, ok := s.profiles[kind]
	if !ok {
		profile = s.Profile(direction, audit)
		s.profiles[kind] = profile
	}
	return profile
}

// Rules is a pod's rules in one direction, compiled. Pods whose Profiles have
// the same key can share it.
type Rules struct {
	*compiler.Rules
	Direction table.Direction
	// Isolators are the policies that make the pod deny what no rule allows.
	Isolators []*v1alpha1.Policy

	model    *Model
	pod      *Pod
	outcomes map[table.PortTables]*Outcome
}

// Rules compiles a pod's Profile.
func (m *Model) Rules(pod *Pod, direction table.Direction, audit bool) *Rules {
	m.hold(m.PoliciesOf(pod))
	return m.compile(pod, direction, m.Profile(pod, direction, audit))
}

// Suppose compiles the rules that a pod would have under one NetworkPolicy alone.
func (m *Model) Suppose(pod *Pod, direction table.Direction, policy *v1alpha1.Policy) *Rules {
	m.hold([]*v1alpha1.Policy{policy})
	return m.compile(pod, direction, m.preview.Suppose(policy, pod.Ports, direction))
}

func (m *Model) compile(pod *Pod, direction table.Direction, profile compiler.Profile) *Rules {
	return &Rules{m.preview.Compile(profile), direction, profile.Isolators(), m, pod, map[table.PortTables]*Outcome{}}
}

// Spec returns the resolved form of the rule with an ID, or nil for a built-in one.
func (r *Rules) Spec(id int) *v1alpha1.Rule {
	decider := r.Decider(id)
	if decider.Policy == nil {
		return nil
	}
	return &RulesOf(decider.Policy, r.Direction)[decider.Index]
}

// ListOf returns a policy's rules in one direction, or nil if it does not govern that.
func ListOf(policy *v1alpha1.Policy, direction table.Direction) *v1alpha1.RuleList {
	return [...]*v1alpha1.RuleList{table.Ingress: policy.Ingress, table.Egress: policy.Egress}[direction]
}

// RulesOf is the content of ListOf.
func RulesOf(policy *v1alpha1.Policy, direction table.Direction) []v1alpha1.Rule {
	if list := ListOf(policy, direction); list != nil {
		return list.Rules
	}
	return nil
}

// PortsOf returns the ports of the rule with an ID, for a connection with a peer.
func (r *Rules) PortsOf(id int, peer compiler.Peer) portset.Set {
	named := peer.Ports
	if r.Direction == table.Ingress {
		named = r.pod.Ports
	}
	var intervals [][2]table.Service
	r.EachInterval(id, named, func(start, end table.Service) { intervals = append(intervals, [2]table.Service{start, end}) })
	return portset.Union(intervals)
}

// Outcome is what a pod's rules make of one peer, on every port.
type Outcome struct {
	Allowed portset.Set
	// Rulings divide the ports among them.
	Rulings []Ruling

	isolators []*v1alpha1.Policy
}

// Ruling is the ports that one rule, or the lack of any, decides.
type Ruling struct {
	portset.Share
	Decider compiler.Decider
}

// Open is the Outcome of an end that is under no rules.
var Open = &Outcome{Allowed: portset.All, Rulings: []Ruling{{portset.Share{Ports: portset.All}, compiler.Decider{Cause: flowlog.ReasonNoPod}}}}

// Against returns the Outcome for a peer. Peers that fare alike mostly share one.
func (r *Rules) Against(peer compiler.Peer) *Outcome {
	tables := r.Lookup(peer)
	if outcome := r.outcomes[tables]; outcome != nil {
		return outcome
	}
	outcome := &Outcome{isolators: r.Isolators}
	var allowed portset.Builder
	spans := r.SpansOf(tables)
	for _, span := range spans {
		if !span.Match().Denies() {
			allowed.Add(span.Start, span.End)
		}
	}
	for _, share := range portset.ByMatch(spans) {
		outcome.Rulings = append(outcome.Rulings, Ruling{share, r.Decider(share.Match.Rule())})
	}
	outcome.Allowed, r.outcomes[tables] = allowed.Set(), outcome
	return outcome
}

// SpansOf is Spans, with a failure left for the model's Err.
func (r *Rules) SpansOf(tables table.PortTables) []table.Span {
	spans, err := r.Spans(tables)
	if err != nil && r.model.err == nil {
		r.model.err = fmt.Errorf("a node would cut one of the %s policies of %s: %w", r.Direction, r.pod, err)
	}
	return spans
}

// Decision describes one of the outcome's rulings.
func (o *Outcome) Decision(ruling Ruling) flowlog.Decision {
	return flowlog.Decide(ruling.Decider, ruling.Match.Denies(), o.isolators)
}

// At returns the ruling on one port.
func (o *Outcome) At(service table.Service) Ruling {
	for _, ruling := range o.Rulings {
		if ruling.Ports.Has(service) {
			return ruling
		}
	}
	return Ruling{}
}

// Role stands for the pods that no rule can tell apart, except by address.
type Role struct {
	namespace, sets string
	subject         *subject
}

// RoleOf returns a pod's role, as far as the sets of Peer go. Equal roles are
// the same pointer.
func (m *Model) RoleOf(pod *Pod) *Role {
	if pod = pod.twin; pod.role == nil || pod.roleHolds != len(m.held) {
		var sets strings.Builder
		for _, set := range m.resolver.Sets(pod.resolved) {
			sets.WriteString(string(set))
		}
		role := Role{pod.Workload.Namespace, sets.String(), m.subjectOf(pod)}
		if m.roles[role] == nil {
			m.roles[role] = &role
		}
		pod.role, pod.roleHolds = m.roles[role], len(m.held)
	}
	return pod.role
}
