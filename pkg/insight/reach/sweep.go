package reach

import (
	"iter"
	"math/bits"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/portset"
)

type bitset []uint64

func newBitset(size int) bitset { return make(bitset, size/64+1) }

func (b bitset) set(i int, on bool) {
	if b[i/64] &^= 1 << (i % 64); on {
		b[i/64] |= 1 << (i % 64)
	}
}

// between yields the members in [start, end).
func (b bitset) between(start, end int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for at := start; at < end; at++ {
			word := b[at/64] >> (at % 64)
			if word == 0 {
				at |= 63
			} else if at += bits.TrailingZeros64(word); at < end && !yield(at) {
				return
			}
		}
	}
}

// sweep goes through the clients of a side in order, and keeps what each
// server's ingress rules make of the current one.
type sweep struct {
	*side
	ingress []*model.Outcome
	// admitting holds the servers that allow it some port.
	admitting bitset
	// turns has, for each client, the servers whose outcome changes there.
	turns [][]turn
}

type turn struct {
	servers []int
	outcome *model.Outcome
}

func newSweep(d *side) *sweep {
	size := len(d.members)
	w := &sweep{d, make([]*model.Outcome, size), newBitset(size), make([][]turn, size)}
	// Servers that share their steps turn together.
	servers := map[*step][]int{}
	for server := range size {
		first := &d.stepsOf(server, table.Ingress)[0]
		servers[first] = append(servers[first], server)
	}
	for _, alike := range servers {
		for _, s := range d.stepsOf(alike[0], table.Ingress) {
			w.turns[s.start] = append(w.turns[s.start], turn{alike, s.outcome})
		}
	}
	return w
}

// advance moves on to the next client.
func (w *sweep) advance(client int) {
	for _, t := range w.turns[client] {
		for _, server := range t.servers {
			w.ingress[server] = t.outcome
			w.admitting.set(server, t.outcome.Allowed != portset.None)
		}
	}
}

// stepEnd returns where the first of some steps ends.
func (l *line) stepEnd(steps []step) int {
	if len(steps) > 1 {
		return steps[1].start
	}
	return len(l.members)
}

// Cell is the connections from one group to another.
type Cell struct {
	Ports portset.Set
	// Partial means that only some pods, or one IP family, have all of the ports.
	Partial bool
	// Reason is set in a Diff.
	Reason string
}

// Run is the cells of the groups in [First, End), which are alike.
type Run struct {
	First, End int
	Cell
}

// tally adds up the pairs of members in one row.
type tally struct {
	survey  *survey
	cells   []Cell
	pairs   []int
	touched bitset
}

func (s *survey) tally() *tally {
	return &tally{s, make([]Cell, len(s.groups)), make([]int, len(s.groups)), newBitset(len(s.groups))}
}

func (t *tally) add(to int, ports portset.Set, reason string) {
	if ports == portset.None {
		return
	}
	switch cell := &t.cells[to]; {
	case t.pairs[to] == 0:
		*cell = Cell{Ports: ports, Reason: reason}
		t.touched.set(to, true)
	case cell.Ports != ports:
		cell.Ports, cell.Partial = cell.Ports.Or(ports), true
	}
	t.pairs[to]++
}

// row returns what was added, and starts the next row.
func (t *tally) row(from int) (runs []Run) {
	for to := range t.touched.between(0, len(t.cells)) {
		cell := &t.cells[to]
		cell.Partial, t.pairs[to] = cell.Partial || t.pairs[to] < t.survey.pairs(from, to), 0
		if last := len(runs) - 1; last >= 0 && runs[last].End == to && runs[last].Cell == *cell {
			runs[last].End++
		} else {
			runs = append(runs, Run{to, to + 1, *cell})
		}
	}
	clear(t.touched)
	return runs
}

// pairs counts the pairs of members between two groups.
func (s *survey) pairs(from, to int) (count int) {
	for _, l := range s.lines {
		clients := l.members[l.starts[from]:l.starts[from+1]]
		count += len(clients) * (l.starts[to+1] - l.starts[to])
		if from == to {
			for i := range clients {
				if clients[i].alone {
					count--
				}
			}
		}
	}
	return count
}

// Matrix says which groups can open connections to which.
type Matrix struct {
	Groups []Group
	// Rows has, for each group as a client, the cells that are not empty.
	Rows [][]Run

	survey *survey
	sweeps []*sweep
}

// NewMatrix surveys a cluster.
func NewMatrix(state State, options Options) (*Matrix, error) {
	s := newSurvey(options, state)
	matrix := &Matrix{Groups: s.groups, Rows: make([][]Run, len(s.groups)), survey: s}
	for _, l := range s.lines {
		matrix.sweeps = append(matrix.sweeps, newSweep(s.side(l, 0)))
	}
	open := s.tally()
	for from := range s.groups {
		first, end := s.targets(from)
		for _, w := range matrix.sweeps {
			for client := w.starts[from]; client < w.starts[from+1]; client++ {
				w.advance(client)
				for steps := w.stepsOf(client, table.Egress); len(steps) > 0; steps = steps[1:] {
					egress := steps[0].outcome.Allowed
					if egress == portset.None {
						continue
					}
					for server := range w.admitting.between(max(steps[0].start, w.starts[first]), min(w.stepEnd(steps), w.starts[end])) {
						if m := &w.members[server]; server != client || !m.alone {
							open.add(m.group, egress.And(w.ingress[server].Allowed), "")
						}
					}
				}
			}
		}
		matrix.Rows[from] = open.row(from)
	}
	return matrix, s.err()
}
