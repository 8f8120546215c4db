package compiler

import (
	"cmp"
	"errors"
	"maps"
	"math"
	"slices"

	"picket.dev/picket/pkg/agent/table"
)

// ErrTooLarge is the fault of a policy that was cut to keep within the budget.
var ErrTooLarge = errors.New("its rules are too large for this node's tables")

// administrators is the author of every policy that is not a namespace's own.
const administrators = ""

// author returns who answers for a policy's cost.
func (p *policy) author() string {
	if p.stage == stageNamespace {
		return p.spec.Subject.Namespace
	}
	return administrators
}

// fit starts a new image with a generation that is within the budget, and cuts
// policies if it has to. Enforced ones are fitted first and alone, since a trial
// must not close anything.
func (c *Compiler) fit(imageWords int) error {
	fits := func(audit bool) bool {
		c.image = table.NewImage(c.image, imageWords)
		return c.addGeneration(audit, everyPolicy)
	}
	cutToFit := func(audit bool) bool {
		for loads := map[string]*load{}; !fits(audit); {
			if !c.cutHeaviest(audit, loads) {
				return false
			}
		}
		return true
	}
	switch {
	case fits(withAudit):
	case !cutToFit(withoutAudit):
		return errors.New("the node's pods do not fit the tables even with no rules")
	case !cutToFit(withAudit):
		// Even with no rules of its own, an audit takes a copy of the enforced ones.
		for _, l := range c.locals {
			for _, p := range l.subjectOf {
				if c.audits(p) {
					p.heavy = true
					p.fail(ErrTooLarge)
				}
			}
		}
		fits(withoutAudit)
	}
	return nil
}

// audits reports whether a policy is on trial with its own rules.
func (c *Compiler) audits(p *policy) bool { return !c.enforces(p) && p.fault == nil }

// load is what one author's policies cost with no others present. Their share
// of the whole would not show who is at fault, since one author's many blocks
// make many rows for everyone's rules.
type load struct {
	work int
	// cuttable are those being fitted that cost anything, costliest first.
	cuttable []*policy
	// cut counts those that have been.
	cut int
}

// weigh compiles an author's policies alone, in place of the image being built.
func (c *Compiler) weigh(audit bool, author string) *load {
	c.image = table.NewImage(c.image, 0)
	c.addGeneration(audit, func(p *policy) bool { return p.author() == author })
	costs := map[*policy]int{}
	for _, r := range c.generation.rules[1:] {
		if p := r.policy; r.cost > 0 && p.fault == nil && p.stage != stageHold && p.stage != stageIsolation {
			costs[p] += r.cost
		}
	}
	maps.DeleteFunc(costs, func(p *policy, _ int) bool { return audit && c.enforces(p) })
	cuttable := slices.SortedFunc(maps.Keys(costs), func(a, b *policy) int {
		return cmp.Or(cmp.Compare(costs[b], costs[a]), comparePolicies(b, a))
	})
	return &load{work: c.generation.work, cuttable: cuttable}
}

// cutHeaviest makes the costliest policies of the costliest author allow
// nothing, after a generation went over budget. With audit it cuts only audited
// ones. It reports false if there are none left to cut.
func (c *Compiler) cutHeaviest(audit bool, loads map[string]*load) bool {
	whole := c.generation
	for _, r := range whole.rules[1:] {
		if author := r.policy.author(); loads[author] == nil {
			loads[author] = c.weigh(audit, author)
		}
	}
	weight := func(author string) int {
		switch {
		// Audits weigh alike, unless they stand for all that would be enforced.
		case author != administrators || audit && !c.options.Audit:
			return max(loads[author].work, whole.tenantTables[author])
		case loads[author].work > c.options.Budget:
			return math.MaxInt // No cut of a tenant's would help.
		default:
			return 0 // Cutting a cluster-wide policy can close every pod.
		}
	}
	authors := slices.DeleteFunc(slices.Sorted(maps.Keys(loads)), func(author string) bool { return len(loads[author].cuttable) == 0 })
	if len(authors) == 0 {
		whole.markHeavy(everyPolicy)
		return false
	}
	author := slices.MaxFunc(authors, func(a, b string) int { return cmp.Compare(weight(a), weight(b)) })
	heaviest := loads[author]
	// Any policy may have helped, if only by isolating, unless a tenant's are too large alone.
	alone := author != administrators && heaviest.work > c.options.Budget
	whole.markHeavy(func(p *policy) bool { return !alone || p.author() == author })

	// Each try cuts as many as all before it, so that there are few tries.
	count := min(max(heaviest.cut, 1), len(heaviest.cuttable))
	for _, p := range heaviest.cuttable[:count] {
		p.fail(ErrTooLarge)
	}
	loads[author] = c.weigh(audit, author)
	loads[author].cut = heaviest.cut + count
	return true
}

func (g *generation) markHeavy(chosen func(*policy) bool) {
	for _, profile := range g.profiles[1:] {
		for _, p := range profile.policies {
			p.heavy = p.heavy || chosen(p)
		}
	}
}

// Pardon gives the policies that were cut another try at the next Commit, since
// what crowded them out may be gone. It reports whether there are any.
func (c *Compiler) Pardon() (pardoned bool) {
	for _, p := range c.policies {
		if errors.Is(p.fault, ErrTooLarge) {
			p.id, p.rules, p.fault = c.nextPolicyID(), nil, nil
			c.rematch[p.spec.Subject.Namespace], pardoned = true, true
		}
	}
	return pardoned
}
