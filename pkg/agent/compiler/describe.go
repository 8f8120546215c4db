package compiler

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"go4.org/netipx"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Party is who is behind an end of a connection. Its name is empty for no pod.
type Party struct {
	types.NamespacedName
	local *local
}

// Party finds an end as the programs do: by the interface that a packet showed
// it to be behind, if any, and otherwise by its address.
func (c *Compiler) Party(addr netip.Addr, device int) Party {
	key := table.AddressKey(addr)
	var found *local
	owner := c.owner(key)
	for _, l := range c.localsAt[key] {
		if l.Device == device && device != 0 || slices.Contains(l.Addresses, addr) || found == nil && owner == nil {
			found = l
		}
	}
	if device != 0 && (found == nil || found.Device != device) {
		for _, l := range c.locals {
			if l.Device == device && (!l.Forwards || addr.IsMulticast()) {
				found = l
			}
		}
	}
	switch {
	case found != nil:
		return Party{types.NamespacedName{Namespace: found.Namespace, Name: found.Name}, found}
	case owner != nil:
		return Party{NamespacedName: types.NamespacedName{Namespace: owner.identity.namespace.name, Name: owner.name}}
	}
	return Party{}
}

// Local reports whether the party is a pod of this node, whose rules the node applies.
func (p Party) Local() bool { return p.local != nil }

// Profile returns a local pod's rules that are enforced, or with audit those that would be.
func (p Party) Profile(direction table.Direction, audit bool) Profile {
	switch {
	case p.local == nil:
		return Profile{}
	case audit:
		return Profile{cmp.Or(p.local.audited[direction], p.local.enforced[direction])}
	}
	return Profile{p.local.enforced[direction]}
}

// Holding is what the image in force holds for one interface of a local pod.
type Holding struct {
	Local
	Published, Held bool
	Generation      uint32
	// Policies are those that select the pod.
	Policies []*v1alpha1.Policy
	// Sections are by direction. One with Audit follows where audit policies apply.
	Sections []Section
}

// Section is one profile, read back from the image.
type Section struct {
	Direction table.Direction
	Audit     bool
	Isolators []*v1alpha1.Policy
	// Classes lists the peers that fare otherwise than the Rest.
	Classes []Class
	Rest    []table.Span
	// Deciders has the matches of the spans.
	Deciders map[table.Match]Decider
}

// Class is some pods, or some addresses, that have the same port tables.
type Class struct {
	// Pods lists the addresses of each pod.
	Pods   map[types.NamespacedName][]netip.Addr
	Ranges []netipx.IPRange
	Spans  []table.Span
}

// LocalPods names the node's pods, in no order.
func (c *Compiler) LocalPods() []types.NamespacedName {
	names := map[types.NamespacedName]bool{}
	for _, l := range c.locals {
		names[types.NamespacedName{Namespace: l.Namespace, Name: l.Name}] = true
	}
	return slices.Collect(maps.Keys(names))
}

// Holdings reads a pod's entries back from the memory that the programs read.
// It reports false if that is not up to date, because the last commit failed.
func (c *Compiler) Holdings(pod types.NamespacedName) ([]Holding, bool) {
	if c.image == nil || !c.image.Live() {
		return nil, false
	}
	var holdings []Holding
	for _, key := range slices.Sorted(maps.Keys(c.locals)) {
		l := c.locals[key]
		if l.Namespace != pod.Namespace || l.Name != pod.Name || len(l.Addresses) == 0 {
			continue
		}
		holding := Holding{Local: l.Local, Published: l.published, Held: l.hold != nil, Generation: c.root.Generation, Policies: specsOf(l.subjectOf)}
		entry := c.image.View().Pod(l.Addresses[0])
		for _, direction := range directions {
			holding.Sections = append(holding.Sections, c.section(l, direction, false, entry.Enforced[direction]))
			if profile := entry.Audited[direction]; profile != 0 {
				holding.Sections = append(holding.Sections, c.section(l, direction, true, profile))
			}
		}
		holdings = append(holdings, holding)
	}
	return holdings, true
}

func (c *Compiler) section(l *local, direction table.Direction, audit bool, profile table.Profile) Section {
	s := Section{Direction: direction, Audit: audit, Isolators: Party{local: l}.Profile(direction, audit).Isolators(), Deciders: map[table.Match]Decider{}}
	view := c.image.View()
	anyRow, blocks := view.Rows()
	spans := func(tables table.PortTables) []table.Span {
		spans := c.image.Spans(tables)
		for _, span := range spans {
			s.Deciders[span.Match()], _ = c.Decider(c.root.Generation, span.Match())
		}
		return spans
	}
	indexes := map[table.PortTables]int{}
	class := func(tables table.PortTables) *Class {
		if _, ok := indexes[tables]; !ok {
			indexes[tables] = len(s.Classes)
			s.Classes = append(s.Classes, Class{Pods: map[types.NamespacedName][]netip.Addr{}, Spans: spans(tables)})
		}
		return &s.Classes[indexes[tables]]
	}
	byAddress := func(addr netip.Addr) table.PortTables {
		return c.image.PortTables(anyRow, blocks, profile, table.Pod{}, addr)
	}
	rest := c.image.PortTables(anyRow, 0, profile, table.Pod{}, netip.IPv6Unspecified())
	s.Rest = spans(rest)

	notePod := func(key table.Key) {
		addr := key.Addr()
		if tables := c.image.PortTables(anyRow, blocks, profile, view.Pod(addr), addr); tables != byAddress(addr) {
			if party := c.Party(addr, 0); party.local != l {
				pods := class(tables).Pods
				pods[party.NamespacedName] = append(pods[party.NamespacedName], addr)
			}
		}
	}
	for key := range c.claims {
		notePod(key)
	}
	for key, locals := range c.localsAt {
		if c.claims[key] == nil && slices.Contains(locals[0].Addresses, key.Addr()) {
			notePod(key)
		}
	}

	// IPv4 lies inside IPv6, and no range may run from one into the other.
	starts := []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified(), netip.MustParseAddr("::1:0:0:0")}
	for _, key := range c.image.BlockStarts(blocks) {
		starts = append(starts, key.Addr())
	}
	slices.SortFunc(starts, netip.Addr.Compare)
	starts = slices.Compact(starts)
	for i, start := range starts {
		last := netipx.PrefixLastIP(netip.PrefixFrom(start, 0))
		if i+1 < len(starts) && starts[i+1].Is4() == start.Is4() {
			last = starts[i+1].Prev()
		}
		if tables := byAddress(start); tables != rest {
			class := class(tables)
			class.Ranges = append(class.Ranges, netipx.IPRangeFrom(start, last))
		}
	}
	return s
}
