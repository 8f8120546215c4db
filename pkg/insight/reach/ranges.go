package reach

import (
	"net/netip"
	"slices"
	"sort"

	"go4.org/netipx"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/insight/model"
)

var directions = [...]table.Direction{table.Ingress, table.Egress}

// addressRange is a CIDR that some policy names, less the narrower ones that
// policies name. No rule tells its addresses apart.
type addressRange struct {
	prefix netip.Prefix
	except []netip.Prefix
	// first is its lowest address, if the narrower ones leave any.
	first netip.Addr
}

// ranges divides all addresses, for some models' policies.
type ranges struct {
	list []*addressRange
	// Each of starts begins a stretch that belongs to the range at the same index of owners.
	starts []netip.Addr
	owners []*addressRange
	// named says, by family, whether a policy names a CIDR.
	named [2]bool
}

func prefixesOf(block v1alpha1.Block) []netip.Prefix {
	prefixes := make([]netip.Prefix, 0, 1+len(block.Except))
	for _, text := range append([]string{block.CIDR}, block.Except...) {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}

func newRanges(models []*model.Model) *ranges {
	r := &ranges{}
	var prefixes []netip.Prefix
	for _, m := range models {
		for _, policy := range m.Resolved {
			for _, direction := range directions {
				for _, rule := range model.RulesOf(policy, direction) {
					for _, block := range rule.Blocks {
						prefixes = append(prefixes, prefixesOf(block)...)
					}
				}
			}
		}
	}
	for _, prefix := range prefixes {
		r.named[model.FamilyOf(prefix.Addr())] = true
	}
	prefixes = append(prefixes, netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0))
	// In this order a range comes right before those inside it.
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	for _, prefix := range slices.Compact(prefixes) {
		r.list = append(r.list, &addressRange{prefix: prefix})
	}
	for rest := r.list; len(rest) > 0; {
		rest = r.divide(rest[0], rest[1:])
	}
	return r
}

// divide shares a range's addresses between it and those among the following
// that lie inside it. It returns the others.
func (r *ranges) divide(outer *addressRange, following []*addressRange) []*addressRange {
	next := outer.prefix.Addr()
	keep := func() {
		r.starts, r.owners = append(r.starts, next), append(r.owners, outer)
		if !outer.first.IsValid() {
			outer.first = next
		}
	}
	for len(following) > 0 && outer.prefix.Overlaps(following[0].prefix) {
		inner := following[0]
		if next != inner.prefix.Addr() {
			keep()
		}
		outer.except, next = append(outer.except, inner.prefix), netipx.PrefixLastIP(inner.prefix).Next()
		following = r.divide(inner, following[1:])
	}
	if outer.prefix.Contains(next) {
		keep()
	}
	return following
}

// of returns the range that an address is in, or nil for no address.
func (r *ranges) of(addr netip.Addr) *addressRange {
	if !addr.IsValid() {
		return nil
	}
	return r.owners[sort.Search(len(r.starts), func(i int) bool { return addr.Less(r.starts[i]) })-1]
}
