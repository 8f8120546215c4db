// Package explain gives the verdict on one connection, with its grounds.
package explain

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/insight/suggest"
	"picket.dev/picket/pkg/printable"
)

// ICMP stands for every protocol that has no ports.
const ICMP corev1.Protocol = "ICMP"

// Partly is the verdict when some pods, or one IP family, are denied.
const Partly flowlog.Verdict = "partly-denied"

// Question is a connection to ask about.
type Question struct {
	// From and To are each an address, or [NAMESPACE/][KIND/]NAME.
	From, To string
	// Namespace is for a name that has none.
	Namespace string
	Protocol  corev1.Protocol
	Port      uint16
	// Audit makes the policies in audit mode count as enforced.
	Audit bool
}

// Answer is the verdict on a Question.
type Answer struct {
	Verdict     flowlog.Verdict `json:"verdict"`
	Source      string          `json:"source"`
	Destination string          `json:"destination"`
	Protocol    corev1.Protocol `json:"protocol"`
	Port        uint16          `json:"port,omitempty"`
	// Cases has an entry for each way in which pairs of pods fare, denied ones first.
	Cases []*Case  `json:"cases"`
	Notes []string `json:"notes,omitempty"`
	// Fix holds the least that would allow the denied cases.
	Fix []*suggest.Manifest `json:"fix,omitempty"`
}

// Case is the connections from some pods or addresses to others that fare alike.
type Case struct {
	Verdict      flowlog.Verdict `json:"verdict"`
	Sources      []string        `json:"sources"`
	Destinations []string        `json:"destinations"`
	Families     []string        `json:"families"`
	// Port is the destination's own, after a Service has translated it.
	Port    uint16 `json:"port,omitempty"`
	Egress  Side   `json:"egress"`
	Ingress Side   `json:"ingress"`
}

// Side is the reasoning at one end.
type Side struct {
	flowlog.Decision
	// Audit is what audit policies would make of it, if that is another verdict.
	Audit       *flowlog.Decision `json:"audit,omitempty"`
	Tiers       []Tier            `json:"tiers,omitempty"`
	NearestMiss *Miss             `json:"nearestMiss,omitempty"`
}

type explainer struct {
	*model.Model
	Question
	answer *Answer
	rules  map[string]*model.Rules
	cases  map[string]*Case
	// fixes holds the fixes so far, less their names.
	fixes map[string]bool
}

// Explain answers a question.
func Explain(m *model.Model, q Question) (*Answer, error) {
	e := &explainer{m, q, &Answer{Protocol: q.Protocol, Port: q.Port}, map[string]*model.Rules{}, map[string]*Case{}, map[string]bool{}}
	from, err := e.find(q.From)
	if err != nil {
		return nil, err
	}
	if len(from.backends) == 0 {
		return nil, fmt.Errorf("%s selects no pod", from.name)
	}
	if from.service != nil {
		from.only = nil
	}
	to, err := e.find(q.To)
	if err == nil {
		to, err = e.route(to)
	}
	if err != nil {
		return nil, err
	}

	for _, family := range []model.Family{model.IPv4, model.IPv6} {
		clients, servers := e.ends(from, family), e.ends(to, family)
		real := func(end end) bool { return !end.assumed }
		// Nothing shows that pods without addresses have IPv6.
		if family == model.IPv4 || slices.ContainsFunc(clients, real) || slices.ContainsFunc(servers, real) {
			e.judgeAll(clients, servers)
		}
	}
	answer := e.answer
	if len(answer.Cases) == 0 {
		return nil, fmt.Errorf("%s and %s have no IP family in common", from.name, to.name)
	}
	answer.Source, answer.Destination = from.name, to.name
	slices.SortStableFunc(answer.Cases, func(a, b *Case) int { return strings.Compare(string(b.Verdict), string(a.Verdict)) })
	if answer.Verdict = answer.Cases[0].Verdict; answer.Cases[len(answer.Cases)-1].Verdict != answer.Verdict {
		answer.Verdict = Partly
	}
	return answer, m.Err()
}

func (e *explainer) note(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(e.answer.Notes, note) {
		e.answer.Notes = append(e.answer.Notes, note)
	}
}

func (e *explainer) rulesOf(pod *model.Pod, direction table.Direction, audit bool) *model.Rules {
	key := direction.String() + e.Profile(pod, direction, audit).Key()
	if e.rules[key] == nil {
		e.rules[key] = e.Rules(pod, direction, audit)
	}
	return e.rules[key]
}

// distinctRules returns the rules that some ends are under, or would be.
func (e *explainer) distinctRules(ends []end, direction table.Direction) (all []*model.Rules) {
	for _, end := range ends {
		for _, audit := range []bool{e.Audit, true} {
			if end.Pod != nil {
				if rules := e.rulesOf(end.Pod, direction, audit); !slices.Contains(all, rules) {
					all = append(all, rules)
				}
			}
		}
	}
	return all
}

// classes groups the ends that have the same rules, and fare alike under the others' rules.
func (e *explainer) classes(ends []end, direction table.Direction, others []*model.Rules, byNode bool) (classes [][]end) {
	indexes := map[string]int{}
	for _, end := range ends {
		key := fmt.Sprint(end.port, end.Node)
		if pod := end.Pod; pod != nil {
			key += fmt.Sprintf("%p%p%p", pod.Workload, e.rulesOf(pod, direction, e.Audit), e.rulesOf(pod, direction, true))
			if byNode {
				key += pod.Object.Spec.NodeName
			}
		} else {
			key += end.Addr.String()
		}
		for _, rules := range others {
			key += fmt.Sprint(rules.Lookup(e.Peer(end.End)))
		}
		if _, ok := indexes[key]; !ok {
			indexes[key], classes = len(classes), append(classes, nil)
		}
		classes[indexes[key]] = append(classes[indexes[key]], end)
	}
	return classes
}

// judgeAll judges one pair for each two classes. A workload's only pod stands
// for its replicas too, unless the user named it.
func (e *explainer) judgeAll(clients, servers []end) {
	egress, ingress := e.distinctRules(clients, table.Egress), e.distinctRules(servers, table.Ingress)
	fromNode := slices.ContainsFunc(clients, func(client end) bool { return client.Node != "" })
	serverClasses := e.classes(servers, table.Ingress, egress, fromNode)
	for _, from := range e.classes(clients, table.Egress, ingress, false) {
		for _, to := range serverClasses {
			client, server := from[0], to[0]
			c := &Case{Port: server.port}
			if client.Pod != nil && client.Pod == server.Pod && len(from)+len(to) == 2 && (client.single || server.single || len(servers) > 1) {
				c.Egress.Decision = flowlog.Decision{Verdict: flowlog.Allowed, Reason: flowlog.ReasonItself}
				c.Ingress = c.Egress
			} else {
				c.Egress, c.Ingress = e.side(table.Egress, client, server, server.port), e.side(table.Ingress, server, client, server.port)
			}
			c.Verdict = flowlog.VerdictOf(c.Egress.Verdict == flowlog.Allowed && c.Ingress.Verdict == flowlog.Allowed)
			e.addCase(c, from, to)
		}
	}
}

func (e *explainer) addCase(c *Case, from, to []end) {
	key, _ := json.Marshal([]any{c.Port, c.Egress.Decision, c.Egress.Audit, c.Ingress.Decision, c.Ingress.Audit}) // plain data
	if e.cases[string(key)] == nil {
		e.cases[string(key)], e.answer.Cases = c, append(e.answer.Cases, c)
	}
	c = e.cases[string(key)]
	add := func(names []string, ends []end) []string {
		for _, end := range ends {
			names = append(names, end.name)
		}
		slices.Sort(names)
		return slices.Compact(names)
	}
	c.Sources, c.Destinations = add(c.Sources, from), add(c.Destinations, to)
	c.Families = slices.Compact(append(c.Families, model.FamilyOf(from[0].Addr).String()))
	if c.Egress.Verdict == flowlog.Denied {
		e.addFix(table.Egress, c.Egress.Decision, from[0], to[0], c.Port)
	}
	if c.Ingress.Verdict == flowlog.Denied {
		e.addFix(table.Ingress, c.Ingress.Decision, to[0], from[0], c.Port)
	}
}

func (e *explainer) side(direction table.Direction, subject, other end, port uint16) Side {
	switch {
	case subject.Pod == nil:
		if subject.Node != "" && subject.name != subject.Addr.String() {
			e.note("%s is on the host's network, so it counts as its node.", subject.name)
		}
		return Side{Decision: flowlog.Decision{Verdict: flowlog.Allowed, Reason: flowlog.ReasonNoPod}}
	case direction == table.Ingress && other.Node != "" && other.Node == subject.Pod.Object.Spec.NodeName:
		e.note("That takes the node %s to open the connection itself. What it forwards under its own address is under the rules.", printable.Text(other.Node))
		return Side{Decision: flowlog.Decision{Verdict: flowlog.Allowed, Reason: flowlog.ReasonOwnNode}}
	}
	t := &trial{explainer: e, direction: direction, subject: subject, other: other, service: table.ServiceOf(e.Protocol, port)}
	t.rules, t.peer = e.rulesOf(subject.Pod, direction, e.Audit), e.Peer(other.End)
	for _, span := range t.rules.SpansOf(t.rules.Lookup(t.peer)) {
		if span.Start <= t.service && t.service < span.End {
			t.span = span
		}
	}
	side := Side{Decision: flowlog.Decide(t.rules.Decider(t.span.Match().Rule()), t.span.Match().Denies(), t.rules.Isolators)}
	side.Tiers = t.tiers(side.Decision)
	audited := e.rulesOf(subject.Pod, direction, true).Against(t.peer)
	if audit := audited.Decision(audited.At(t.service)); audit.Verdict != side.Verdict {
		side.Audit = &audit
	}
	if side.Verdict == flowlog.Denied {
		side.NearestMiss = t.nearestMiss()
	}
	t.noteDoubts()
	return side
}
