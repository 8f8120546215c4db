package compiler

import (
	"cmp"
	"net/netip"
	"slices"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Published reports whether other nodes know a local pod's addresses as its
// own, and as no other pod's.
func (c *Compiler) Published(key string) bool {
	l := c.locals[key]
	return l != nil && l.published
}

// Claimed reports whether any pod is published with an address.
func (c *Compiler) Claimed(addr netip.Addr) bool { return c.claims[table.AddressKey(addr)] != nil }

// Held reports whether a local pod is cut off from other pods until it is
// published.
func (c *Compiler) Held(key string) bool {
	l := c.locals[key]
	return l != nil && l.hold != nil
}

// Fault is a policy of a local pod that this node could not load. It isolates
// its pods and allows nothing.
type Fault struct {
	Source v1alpha1.Source
	Err    error
}

// Faults returns the faults of the policies that local pods are under.
func (c *Compiler) Faults() []Fault {
	seen := map[*policy]bool{}
	var faults []Fault
	for _, l := range c.locals {
		for _, p := range l.subjectOf {
			if p.fault != nil && !seen[p] {
				seen[p], faults = true, append(faults, Fault{p.spec.Source, p.fault})
			}
		}
	}
	slices.SortFunc(faults, func(a, b Fault) int { return cmp.Compare(a.Source.String(), b.Source.String()) })
	return faults
}

// Cause is the kind of thing that decided a verdict.
type Cause string

// The causes.
const (
	// CauseOpen: no rule matched, and no policy isolates the pod.
	CauseOpen Cause = "open"
	// CauseRule: a policy's rule matched.
	CauseRule Cause = "rule"
	// CauseIsolation: the pod is isolated, and no rule allows the connection.
	CauseIsolation Cause = "isolation"
	// CauseHold: the pod is not published yet.
	CauseHold Cause = "hold"
	// CauseUnreadable: the packet's transport header could not be found.
	CauseUnreadable Cause = "unreadable"
)

// Decider is what a Match stands for.
type Decider struct {
	Cause Cause
	// Policy, and the rule's Index and Name in it, are set for CauseRule.
	Policy *v1alpha1.Policy
	Index  int
	Name   string
}

// Decider looks up a match. It fails for a generation that is long gone.
func (c *Compiler) Decider(generation uint32, match table.Match) (Decider, bool) {
	rules := c.recent[generation%recentGenerations]
	switch {
	case match == 0:
		return Decider{Cause: CauseOpen}, true
	case match.Rule() == 0:
		return Decider{Cause: CauseUnreadable}, true
	case c.root.Generation-generation >= recentGenerations || match.Rule() >= len(rules):
		return Decider{}, false
	}
	return rules[match.Rule()].decider(), true
}

func (r *rule) decider() Decider {
	switch r.policy.stage {
	case stageHold:
		return Decider{Cause: CauseHold}
	case stageIsolation:
		return Decider{Cause: CauseIsolation}
	default:
		return Decider{CauseRule, r.policy.spec, r.index, r.name}
	}
}

// Stats sizes a node's tables.
type Stats struct {
	// Generation numbers the rules in force.
	Generation       uint32
	Addresses, Rules int
	// UsedBytes and Bytes are the image's. A full one is replaced.
	UsedBytes, Bytes int
	// Pressure is the share of the budget that the rules take.
	Pressure float64
}

// Stats returns the tables' sizes as of the last commit.
func (c *Compiler) Stats() Stats {
	if c.generation == nil {
		return Stats{}
	}
	return Stats{
		Generation: c.root.Generation, Addresses: len(c.claims), Rules: len(c.generation.rules) - 1,
		UsedBytes: 8 * c.image.Len(), Bytes: 8 * c.image.Cap(),
		Pressure: float64(c.generation.work) / float64(c.options.Budget),
	}
}
