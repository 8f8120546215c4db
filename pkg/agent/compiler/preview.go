package compiler

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"go4.org/netipx"
	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/selectorindex"
)

// Preview says what any node would make of a pod. It compiles one profile at a
// time, and only for the peers that it is asked about, so that the pods of a
// whole cluster cost no more than their sum.
type Preview struct {
	compiler *Compiler
	// subjects indexes the policies of each entry of policiesIn.
	subjects map[string]*selectorindex.Selectors[*policy]
}

// NewPreview takes policy and namespace records.
func NewPreview(records stream.Change) (*Preview, error) {
	c := New(nil, Options{})
	return &Preview{c, map[string]*selectorindex.Selectors[*policy]{}}, c.Apply(records)
}

// Subject is a pod under its policies.
type Subject struct {
	compiler *Compiler
	local    local
}

// Subject finds the policies of a pod.
func (p *Preview) Subject(namespace string, podLabels labels.Set, ports []v1alpha1.NamedPort) *Subject {
	s := &Subject{p.compiler, local{Local: Local{Namespace: namespace, ID: "known", Ports: ports}}}
	n := p.compiler.view(namespace)
	for _, name := range []string{"", namespace} {
		for candidate := range p.index(name, n).Matching(podLabels) {
			if candidate.selects(n, podLabels) {
				s.local.subjectOf = append(s.local.subjectOf, candidate)
			}
		}
	}
	slices.SortFunc(s.local.subjectOf, comparePolicies)
	return s
}

func (p *Preview) index(name string, n *namespace) *selectorindex.Selectors[*policy] {
	index := p.subjects[name]
	if index == nil {
		index = &selectorindex.Selectors[*policy]{}
		p.subjects[name] = index
		for policy := range p.compiler.policiesIn[name] {
			// Asking once has the subject parsed.
			if policy.selects(n, nil); policy.subject.pods == nil {
				index.Add(policy, labels.Everything())
			} else {
				index.Add(policy, policy.subject.pods)
			}
		}
	}
	return index
}

// Policies returns the policies that select the pod, in the order of evaluation.
func (s *Subject) Policies() []*v1alpha1.Policy { return specsOf(s.local.subjectOf) }

func specsOf(policies []*policy) []*v1alpha1.Policy {
	specs := make([]*v1alpha1.Policy, len(policies))
	for i, p := range policies {
		specs[i] = p.spec
	}
	return specs
}

// Key is the same for two pods if their policies and named ports are.
func (s *Subject) Key() string {
	key := binary.AppendUvarint(nil, uint64(len(s.local.subjectOf)))
	for _, p := range s.local.subjectOf {
		key = binary.AppendUvarint(key, p.id)
	}
	return string(appendPorts(key, s.local.Ports))
}

// Profile is a pod's rules in one direction, before they are compiled.
type Profile struct{ profile *profile }

// Profile returns the rules that are enforced, or with audit those that would be.
func (s *Subject) Profile(direction table.Direction, audit bool) Profile {
	return Profile{s.compiler.profileOf(&s.local, direction, func(p *policy) bool { return audit || s.compiler.enforces(p) })}
}

// Key is the same for profiles that compile to the same. It is empty for one
// with no policies.
func (p Profile) Key() string {
	if p.profile == nil {
		return ""
	}
	return p.profile.key
}

// Isolators returns the policies that make the pod deny what no rule allows.
func (p Profile) Isolators() []*v1alpha1.Policy {
	var specs []*v1alpha1.Policy
	if p.profile != nil {
		for _, policy := range p.profile.policies {
			if policy.stage == stageNamespace {
				specs = append(specs, policy.spec)
			}
		}
	}
	return specs
}

// Peer is the other end of a connection. With no Namespace it is not a pod.
type Peer struct {
	Namespace string
	Sets      []v1alpha1.SetID
	Ports     []v1alpha1.NamedPort
	Addr      netip.Addr
}

// Rules is a compiled Profile.
type Rules struct {
	compiler       *Compiler
	generation     *generation
	anyRow, blocks table.Offset
}

// Compile compiles a profile as the only one of a node.
func (p *Preview) Compile(of Profile) *Rules {
	var profiles []*profile
	if of.profile != nil {
		profiles = append(profiles, of.profile)
	}
	g := newGeneration(table.NewImage(nil, 64), profiles, everyPolicy, p.compiler.options.Budget)
	return &Rules{p.compiler, g, g.row(g.anyPeer, nil), g.blocks(g.byBlock, nil)}
}

// Len bounds the rules' IDs, which count from 1 in the order of evaluation.
func (r *Rules) Len() int { return len(r.generation.rules) }

// Decider returns the rule with an ID. For 0, no rule matched.
func (r *Rules) Decider(id int) Decider {
	if id == 0 {
		return Decider{Cause: CauseOpen}
	}
	return r.generation.rules[id].decider()
}

// Lookup compiles what the rules have to say of a peer. Peers with equal
// results have equal Spans.
func (r *Rules) Lookup(peer Peer) table.PortTables {
	g := r.generation
	var pod table.Pod
	if peer.Namespace != "" {
		n := r.compiler.view(peer.Namespace)
		pod = g.asPeer(traits{n, peer.Sets, peer.Ports}, g.wholeNamespacePeers(n))
	}
	return g.image.PortTables(r.anyRow, r.blocks, 1, pod, peer.Addr)
}

// Spans returns the matches on every port. It fails once the rules have taken
// more than a node's whole budget.
func (r *Rules) Spans(tables table.PortTables) ([]table.Span, error) {
	if r.generation.overBudget() {
		return nil, ErrTooLarge
	}
	return r.generation.image.Spans(tables), nil
}

// MatchesPeer reports whether a peer is among those of the rule with an ID.
func (r *Rules) MatchesPeer(id int, peer Peer) bool {
	rule := r.generation.rules[id]
	return rule.allPeers ||
		slices.ContainsFunc(rule.ranges, func(span netipx.IPRange) bool { return span.Contains(peer.Addr) }) ||
		peer.Namespace != "" && slices.ContainsFunc(rule.pods, func(pods podPeer) bool {
			return (pods.key.set == "" || slices.Contains(peer.Sets, pods.key.set)) && pods.scope.covers(r.compiler.view(peer.Namespace))
		})
}

// EachInterval visits the half-open intervals of the rule with an ID, on a
// destination with the given named ports.
func (r *Rules) EachInterval(id int, ports []v1alpha1.NamedPort, visit func(start, end table.Service)) {
	for _, in := range r.generation.rules[id].resolve(ports) {
		visit(in.start, in.end)
	}
}

// Suppose returns the profile that a pod would have under one policy alone,
// whether or not that selects it.
func (p *Preview) Suppose(spec *v1alpha1.Policy, ports []v1alpha1.NamedPort, direction table.Direction) Profile {
	c := p.compiler
	l := &local{Local: Local{ID: "known", Ports: ports}, subjectOf: []*policy{{spec: spec, id: c.nextPolicyID(), stage: stages[spec.Tier]}}}
	return Profile{c.profileOf(l, direction, everyPolicy)}
}
