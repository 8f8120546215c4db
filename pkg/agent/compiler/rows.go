package compiler

import (
	"cmp"
	"encoding/binary"
	"math"
	"math/bits"
	"slices"

	"go4.org/netipx"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

const (
	// The price of what takes memory, in steps of the budget.
	intervalCost = 16
	// A long selector takes longer to match.
	selectorBytesPerStep = 64
)

func rulesKey(rules []ruleID, ports []v1alpha1.NamedPort) []byte {
	key := binary.AppendUvarint(make([]byte, 0, 8+2*len(rules)), uint64(len(rules)))
	for _, id := range rules {
		key = binary.AppendUvarint(key, uint64(id))
	}
	return appendPorts(key, ports)
}

// portsNamedBy drops the ports that none of some rules asks for, or one author's
// names would multiply the tables of another's rules.
func (g *generation) portsNamedBy(rules []ruleID, ports []v1alpha1.NamedPort) []v1alpha1.NamedPort {
	if len(ports) == 0 {
		return nil
	}
	names := portNames{}
	for _, id := range rules {
		g.charge(id, len(g.rules[id].names))
		names.add(g.rules[id].rule)
	}
	return names.filter(ports)
}

// row writes, for each profile, the port table of those among some rules that it
// has. The rules are in order, and peerPorts are the named ports of their peer.
func (g *generation) row(rules []ruleID, peerPorts []v1alpha1.NamedPort) table.Offset {
	if len(rules) == 0 || g.overBudget() {
		return 0
	}
	for _, id := range rules {
		g.charge(id, 1)
	}
	peerPorts = g.portsNamedBy(rules, peerPorts)
	return once(g.rows, rulesKey(rules, peerPorts), func() table.Offset {
		byProfile := map[table.Profile][]ruleID{}
		var numbers []table.Profile
		for _, id := range rules {
			g.charge(id, len(g.rules[id].profiles))
			for _, number := range g.rules[id].profiles {
				if byProfile[number] == nil {
					g.charge(id, intervalCost)
					numbers = append(numbers, number)
				}
				byProfile[number] = append(byProfile[number], id)
			}
		}
		slices.Sort(numbers)
		var steps table.Steps
		for _, number := range numbers {
			// A name is resolved on the destination.
			ports := peerPorts
			if profile := g.profiles[number]; profile.direction == table.Ingress {
				ports = profile.ports
			}
			before := g.work
			steps.From(uint64(number), uint64(g.portTable(byProfile[number], ports)))
			g.chargeTenant(byProfile[number], g.work-before)
			steps.From(uint64(number)+1, 0)
		}
		return g.image.AddSteps(&steps)
	})
}

// portTable writes the first Admin match and the first lower match at each port.
func (g *generation) portTable(rules []ruleID, ports []v1alpha1.NamedPort) table.Offset {
	ports = g.portsNamedBy(rules, ports)
	return once(g.portTables, rulesKey(rules, ports), func() table.Offset {
		type stroke struct {
			interval
			id ruleID
		}
		var strokes []stroke
		var bounds []table.Service
		for _, id := range rules {
			if g.charge(id, len(g.rules[id].names)*len(ports)); g.overBudget() {
				return 0
			}
			intervals := g.rules[id].resolve(ports)
			g.charge(id, len(intervals)*intervalCost)
			for _, in := range intervals {
				strokes, bounds = append(strokes, stroke{in, id}), append(bounds, in.start, in.end)
			}
		}
		slices.Sort(bounds)
		bounds = slices.Compact(bounds)

		admin, lower := newCanvas(len(bounds)), newCanvas(len(bounds))
		for _, s := range strokes {
			r, layer := g.rules[s.id], lower
			if r.policy.stage <= stageAdmin {
				layer = admin
			}
			from, _ := slices.BinarySearch(bounds, s.start)
			to, _ := slices.BinarySearch(bounds, s.end)
			layer.paint(from, to, table.MatchOf(int(s.id), r.action))
		}
		var steps table.Steps
		for i, start := range bounds {
			steps.From(uint64(start), table.Matches(admin[i].match, lower[i].match))
		}
		return g.image.AddSteps(&steps)
	})
}

// resolve returns a rule's ports on a destination that has the given names.
func (r *rule) resolve(ports []v1alpha1.NamedPort) []interval {
	intervals := slices.Clip(r.services)
	for _, name := range r.names {
		for _, port := range ports {
			if port.Name != name.name || name.protocol != "" && port.Protocol != name.protocol {
				continue
			}
			// An unknown protocol must not pass for those that have no ports.
			if service := table.ServiceOf(port.Protocol, uint16(port.Port)); service != 0 {
				intervals = append(intervals, interval{service, service + 1})
			}
		}
	}
	return intervals
}

// canvas is a line of cells that each keep the first match painted on them.
// Painted cells point onwards, so that overlaps cost next to nothing.
type canvas []struct {
	match table.Match
	next  int
}

func newCanvas(cells int) canvas { return make(canvas, cells) }

// paint covers the cells in [from, to). The last cell is never painted.
func (c canvas) paint(from, to int, match table.Match) {
	for at := from; at < to; {
		next := c[at].next
		if c[at].match == 0 {
			c[at].match, next = match, at+1
		}
		c[at].next, at = max(next, to), next
	}
}

// edge is where a rule's range of addresses starts or has ended.
type edge struct {
	at     table.Key
	id     ruleID
	starts bool
}

// blocks writes the row of every address, for rules that match by address.
func (g *generation) blocks(rules []ruleID, peerPorts []v1alpha1.NamedPort) table.Offset {
	var edges []edge
	for _, id := range rules {
		if g.overBudget() {
			return 0
		}
		r := g.rules[id]
		if r.allPeers {
			edges = append(edges, edge{id: id, starts: true})
			continue
		}
		g.charge(id, len(r.ranges)*2*intervalCost)
		for _, span := range r.ranges {
			edges = appendEdges(edges, id, span)
		}
	}
	slices.SortFunc(edges, func(a, b edge) int {
		return cmp.Or(cmp.Compare(a.at.High, b.at.High), cmp.Compare(a.at.Low, b.at.Low))
	})

	var steps []table.BlockStep
	var active []ruleID
	depth := map[ruleID]int{}
	for i, e := range edges {
		// A rule's ranges can touch where IPv4 is mapped into IPv6.
		at, present := slices.BinarySearch(active, e.id)
		if e.starts {
			depth[e.id]++
		} else {
			depth[e.id]--
		}
		if inside := depth[e.id] > 0; inside && !present {
			active = slices.Insert(active, at, e.id)
		} else if !inside && present {
			active = slices.Delete(active, at, at+1)
		}
		if i+1 == len(edges) || edges[i+1].at != e.at {
			steps = append(steps, table.BlockStep{Start: e.at, Row: g.row(active, peerPorts)})
		}
	}
	return g.image.AddBlocks(steps)
}

func appendEdges(edges []edge, id ruleID, span netipx.IPRange) []edge {
	edges = append(edges, edge{table.AddressKey(span.From()), id, true})
	last := table.AddressKey(span.To())
	if last.High == math.MaxUint64 && last.Low == math.MaxUint64 {
		return edges
	}
	low, carry := bits.Add64(last.Low, 1, 0)
	return append(edges, edge{table.Key{High: last.High + carry, Low: low}, id, false})
}
