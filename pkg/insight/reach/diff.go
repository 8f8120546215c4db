package reach

import (
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/portset"
)

// Diff holds the connections that a change opens and closes. The two matrices
// have the same groups.
type Diff struct{ Opened, Closed *Matrix }

// Empty reports whether the change leaves every connection as it was.
func (d *Diff) Empty() bool { return d.Opened.Count()+d.Closed.Count() == 0 }

// path is the outcomes at the two ends of a connection, by direction.
type path [2]*model.Outcome

func (p path) allowed() portset.Set { return p[table.Egress].Allowed.And(p[table.Ingress].Allowed) }

// change is what differs between two paths.
type change struct{ opened, closed Cell }

func compare(before, after path) *change {
	was, is := before.allowed(), after.allowed()
	c := &change{Cell{Ports: is.Without(was)}, Cell{Ports: was.Without(is)}}
	c.opened.Reason, c.closed.Reason = blame(c.opened.Ports, before, after, "new workload"), blame(c.closed.Ports, after, after, "the workload is gone")
	return c
}

// blame finds the directions in which the stricter path stops the first of some
// ports, and says what decides them after the change.
func blame(ports portset.Set, stricter, after path, missing string) string {
	switch {
	case ports == portset.None:
		return ""
	case stricter[table.Egress] == absent || stricter[table.Ingress] == absent:
		return missing
	}
	var why [2]string
	for direction, outcome := range after {
		if !stricter[direction].Allowed.Has(ports.First()) {
			why[direction] = outcome.Decision(outcome.At(ports.First())).Why(table.Direction(direction).String())
		}
	}
	switch egress, ingress := why[table.Egress], why[table.Ingress]; {
	case egress == "":
		return "ingress: " + ingress
	case ingress == "":
		return "egress: " + egress
	case egress == ingress:
		return "both ends: " + egress
	default:
		return "egress: " + egress + "; ingress: " + ingress
	}
}

// differ sweeps one line in two states.
type differ struct {
	*line
	before, after *sweep
	// changed holds the servers whose ingress differs for the current client,
	// and admitting those that allow it some port in either state.
	changed, admitting bitset

	changes        map[[2]path]*change
	opened, closed *tally
}

// NewDiff compares two states of a cluster.
func NewDiff(before, after State, options Options) (*Diff, error) {
	s := newSurvey(options, before, after)
	matrix := func() *Matrix { return &Matrix{Groups: s.groups, Rows: make([][]Run, len(s.groups)), survey: s} }
	diff, opened, closed := &Diff{matrix(), matrix()}, s.tally(), s.tally()
	var differs []*differ
	for _, l := range s.lines {
		differs = append(differs, &differ{
			l, newSweep(s.side(l, 0)), newSweep(s.side(l, 1)), newBitset(len(l.members)), newBitset(len(l.members)),
			map[[2]path]*change{}, opened, closed,
		})
	}
	for from := range s.groups {
		first, end := s.targets(from)
		for _, d := range differs {
			for client := d.starts[from]; client < d.starts[from+1]; client++ {
				d.advance(client)
				d.compareRow(client, d.starts[first], d.starts[end])
			}
		}
		diff.Opened.Rows[from], diff.Closed.Rows[from] = opened.row(from), closed.row(from)
	}
	return diff, s.err()
}

func (d *differ) advance(client int) {
	d.before.advance(client)
	d.after.advance(client)
	for _, w := range [...]*sweep{d.before, d.after} {
		for _, t := range w.turns[client] {
			for _, server := range t.servers {
				was, is := d.before.ingress[server].Allowed, d.after.ingress[server].Allowed
				d.changed.set(server, was != is)
				d.admitting.set(server, was != portset.None || is != portset.None)
			}
		}
	}
}

// compareRow tallies the changes between a client and the servers in [first, end).
func (d *differ) compareRow(client, first, end int) {
	was, is := d.before.stepsOf(client, table.Egress), d.after.stepsOf(client, table.Egress)
	for start := 0; len(was) > 0 && len(is) > 0; {
		stop := min(d.stepEnd(was), d.stepEnd(is))
		before, after := was[0].outcome, is[0].outcome
		suspects := d.changed
		if before.Allowed != after.Allowed {
			suspects = d.admitting
		}
		if before.Allowed != portset.None || after.Allowed != portset.None {
			for server := range suspects.between(max(start, first), min(stop, end)) {
				if m := &d.members[server]; server != client || !m.alone {
					d.note(m.group, [2]path{{d.before.ingress[server], before}, {d.after.ingress[server], after}})
				}
			}
		}
		if start = stop; d.stepEnd(was) == stop {
			was = was[1:]
		}
		if d.stepEnd(is) == stop {
			is = is[1:]
		}
	}
}

func (d *differ) note(to int, paths [2]path) {
	if paths[0].allowed() == paths[1].allowed() {
		return
	}
	c := d.changes[paths]
	if c == nil {
		c = compare(paths[0], paths[1])
		d.changes[paths] = c
	}
	d.opened.add(to, c.opened.Ports, c.opened.Reason)
	d.closed.add(to, c.closed.Ports, c.closed.Reason)
}
