package compiler

import (
	"maps"
	"net/netip"
	"slices"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// publication is how far other nodes have come in knowing a local pod.
type publication struct {
	// peer is the pod's published identity, or nil.
	peer *identity
	// published means that other nodes can be taken to know the pod.
	published bool
	// awaited means that the records did not show the pod at the last look, and
	// inherits that they have shown another at its address in the meantime.
	awaited, inherits bool
	// spreading is the news that other nodes may not have had yet, or nil.
	spreading *news
	hold      *policy
}

// news is the pods that one commit found published, and that a node which is a
// little behind this one would let do too much.
type news struct{ pods []*local }

// locate finds how a pod is published, and reports whether it must be held:
// other nodes would take it for another pod, or for an outside address that
// rules against pods do not stop.
func (c *Compiler) locate(l *local, fresh *news) (hold bool) {
	shown, contested := !l.Departed, false
	l.peer = nil
	for _, addr := range l.Addresses {
		key := table.AddressKey(addr)
		mine := false
		for claim := c.claims[key]; claim != nil; claim = claim.older {
			if claim.pod == l.ID && claim.identity.namespace.name == l.Namespace {
				mine, l.peer = c.owner(key) != nil, claim.identity
			} else {
				contested = true
			}
		}
		shown = shown && mine
	}
	shown = shown && !contested
	if shown && l.awaited && l.peer != nil && !c.options.Audit && (l.inherits || c.shunned(l.peer.traits)) {
		l.spreading, fresh.pods = fresh, append(fresh.pods, l)
	}
	l.awaited, l.inherits = !shown, !shown && (l.inherits || contested)
	l.published = shown && l.spreading == nil
	return l.Started && !l.published && !c.options.Audit && (l.inherits || l.spreading != nil || len(c.shunning) > 0)
}

// shunned reports whether some rule that does not accept could match a pod, and
// would miss it as an unknown address.
func (c *Compiler) shunned(pod traits) bool {
	selects := func(peer podPeer) bool {
		return peer.scope.covers(pod.namespace) && (peer.key.set == "" || slices.Contains(pod.sets, peer.key.set))
	}
	for p := range c.shunning {
		for _, r := range slices.Concat(p.parsed(table.Ingress), p.parsed(table.Egress)) {
			byName := r.direction == table.Egress && len(r.resolve(pod.ports)) > len(r.services)
			if r.action != table.Accept && (byName || slices.ContainsFunc(r.pods, selects)) {
				return true
			}
		}
	}
	return false
}

// settler returns Result.Settle.
func (c *Compiler) settler(fresh *news) func() {
	if len(fresh.pods) == 0 {
		return nil
	}
	return func() {
		for _, l := range fresh.pods {
			if l.spreading == fresh {
				l.spreading, c.settled = nil, true
			}
		}
	}
}

// holdPolicy returns the policy of a held pod. Besides the known pods it denies
// their neighbourhoods, where other nodes' unpublished pods are.
func (c *Compiler) holdPolicy() *policy {
	ranges := slices.Collect(maps.Keys(c.neighbourhoods))
	for _, l := range c.locals {
		for _, addr := range l.Addresses {
			ranges = append(ranges, neighbourhood(addr))
		}
	}
	slices.SortFunc(ranges, netip.Prefix.Compare)
	rule := v1alpha1.Rule{Action: v1alpha1.ActionDeny, Pods: []v1alpha1.PodPeer{{}}, AllPorts: true}
	ranges = slices.Compact(ranges)
	if c.hold == nil || !slices.Equal(ranges, c.holdRanges) {
		for _, prefix := range ranges {
			rule.Blocks = append(rule.Blocks, v1alpha1.Block{CIDR: prefix.String()})
		}
		c.hold, c.holdRanges = c.builtIn(stageHold, &v1alpha1.RuleList{Rules: []v1alpha1.Rule{rule}}), ranges
	}
	return c.hold
}
