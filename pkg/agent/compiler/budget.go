package compiler

import (
	"cmp"
	"errors"
	"maps"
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
				if !c.enforces(p) && p.fault == nil {
					p.heavy = true
					p.fail(ErrTooLarge)
				}
			}
		}
		fits(withoutAudit)
	}
	return nil
}

// load is what one author's policies cost with no others present. Their share
// of the whole would not show who is at fault, since one author's many blocks
// make many rows for everyone's rules.
type load struct {
	work int
	// policies are those that cost anything, costliest first.
	policies []*policy
	// cuttable are those among them that are being fitted.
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
	policies := slices.SortedFunc(maps.Keys(costs), func(a, b *policy) int {
		return cmp.Or(cmp.Compare(costs[b], costs[a]), comparePolicies(b, a))
	})
	cuttable := slices.DeleteFunc(slices.Clone(policies), func(p *policy) bool { return audit && c.enforces(p) })
	return &load{work: c.generation.work, policies: policies, cuttable: cuttable}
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
	work := func(author string) int { return max(loads[author].work, whole.tenantTables[author]) }
	for author, other := range loads {
		for _, p := range other.policies {
			p.heavy = p.heavy || work(author) > c.options.Budget/16
		}
	}
	// Cutting a cluster-wide policy can close every pod, so no tenant may cause it.
	weight := func(author string) int {
		if author == administrators && !audit && work(author) <= c.options.Budget {
			return 0
		}
		return work(author)
	}
	authors := slices.DeleteFunc(slices.Sorted(maps.Keys(loads)), func(author string) bool { return len(loads[author].cuttable) == 0 })
	if len(authors) == 0 {
		return false
	}
	author := slices.MaxFunc(authors, func(a, b string) int { return cmp.Compare(weight(a), weight(b)) })

	// Each try cuts as many as all before it, so that there are few tries.
	heaviest := loads[author]
	count := min(max(heaviest.cut, 1), len(heaviest.cuttable))
	for i, p := range heaviest.cuttable {
		if p.heavy = true; i < count {
			p.fail(ErrTooLarge)
		}
	}
	loads[author] = c.weigh(audit, author)
	loads[author].cut = heaviest.cut + count
	return true
}

// pardon gives the policies that were cut another try, since what crowded them
// out may be gone.
func (c *Compiler) pardon() {
	for _, p := range c.policies {
		if errors.Is(p.fault, ErrTooLarge) {
			p.id, p.rules, p.fault = c.nextPolicyID(), nil, nil
			c.rematch[p.spec.Subject.Namespace] = true
		}
	}
}
