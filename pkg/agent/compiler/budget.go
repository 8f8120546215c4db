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

// load is what one author's policies cost with no others present. Their share
// of the whole would not show who is at fault, since one author's many blocks
// make many rows for everyone's rules.
type load struct {
	work int
	// policies are those that can be cut, costliest first.
	policies []*policy
	// audited means that they are only the audited ones. Those go first, since
	// a trial must not close anything.
	audited bool
	// cut counts those that have been.
	cut int
}

// weigh compiles an author's policies alone, in place of the image being built.
func (c *Compiler) weigh(author string) *load {
	c.image = table.NewImage(c.image, 0)
	c.addGeneration(func(p *policy) bool { return p.author() == author })
	costs, audited := map[*policy]int{}, false
	for _, r := range c.generation.rules[1:] {
		if p := r.policy; r.cost > 0 && p.fault == nil && p.stage != stageHold && p.stage != stageIsolation {
			costs[p] += r.cost
			audited = audited || !c.enforces(p)
		}
	}
	maps.DeleteFunc(costs, func(p *policy, _ int) bool { return audited && c.enforces(p) })
	return &load{work: c.generation.work, audited: audited, policies: slices.SortedFunc(maps.Keys(costs), func(a, b *policy) int {
		return cmp.Or(cmp.Compare(costs[b], costs[a]), comparePolicies(b, a))
	})}
}

// cutHeaviest makes the costliest policies of the costliest author allow
// nothing, after a generation went over budget. The loads last for one rebuild.
func (c *Compiler) cutHeaviest(loads map[string]*load) error {
	for _, r := range c.generation.rules[1:] {
		if author := r.policy.author(); loads[author] == nil {
			loads[author] = c.weigh(author)
		}
	}
	// Cutting a cluster-wide policy can close every pod, so no tenant may cause it.
	weight := func(author string) int {
		if author == administrators && loads[author].work <= c.options.Budget {
			return 0
		}
		return loads[author].work
	}
	authors := slices.DeleteFunc(slices.Sorted(maps.Keys(loads)), func(author string) bool { return len(loads[author].policies) == 0 })
	if len(authors) == 0 {
		return errors.New("the node's pods do not fit the tables even with no rules")
	}
	author := slices.MaxFunc(authors, func(a, b string) int { return cmp.Compare(weight(a), weight(b)) })

	// Each try cuts as many as all before it, so that there are few tries.
	heaviest := loads[author]
	count := min(max(heaviest.cut, 1), len(heaviest.policies))
	for i, p := range heaviest.policies {
		if p.heavy = true; i < count {
			p.fail(ErrTooLarge)
		}
	}
	loads[author] = c.weigh(author)
	if loads[author].audited == heaviest.audited {
		loads[author].cut = heaviest.cut + count
	}
	for _, other := range loads {
		for _, p := range other.policies {
			p.heavy = p.heavy || other.work > c.options.Budget/16
		}
	}
	return nil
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
