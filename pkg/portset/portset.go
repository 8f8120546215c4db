// Package portset holds sets of protocols and ports, and puts them in words.
package portset

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/pkg/agent/table"
)

// Set is an immutable set of table.Services. Equal sets compare equal. It lists,
// in four bytes each, the Services at which membership flips.
type Set string

// None is the empty set.
const None Set = ""

// All holds every protocol and port.
var All = Range(0, table.ServiceEnd)

const perProtocol table.Service = 1 << 16

// Range returns a half-open interval.
func Range(start, end table.Service) Set {
	if start, end = canonical(start), canonical(end); start >= end {
		return None
	}
	return Set(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(start)), uint32(end)))
}

// canonical moves a bound past the Services that stand for nothing. Port 0 is
// one of them, so that 1-65535 is the whole protocol.
func canonical(bound table.Service) table.Service {
	switch {
	case 0 < bound && bound < perProtocol:
		return perProtocol
	case bound%perProtocol == 1:
		return bound - 1
	}
	return bound
}

// bound returns the flip at a byte offset, or past the end the highest number.
func (s Set) bound(at int) table.Service {
	if at >= len(s) {
		return math.MaxUint32
	}
	return table.Service(binary.BigEndian.Uint32([]byte(s[at : at+4])))
}

// Has reports whether the set holds a Service.
func (s Set) Has(service table.Service) bool {
	inside := false
	for at := 0; s.bound(at) <= service; at += 4 {
		inside = !inside
	}
	return inside
}

// First returns the lowest Service of a set that is not empty.
func (s Set) First() table.Service { return s.bound(0) }

// And returns the intersection.
func (s Set) And(other Set) Set {
	switch {
	case s == other || s == None || other == All:
		return s
	case s == All || other == None:
		return other
	}
	return combine(s, other, func(a, b bool) bool { return a && b })
}

// Or returns the union.
func (s Set) Or(other Set) Set {
	switch {
	case s == other || other == None:
		return s
	case s == None:
		return other
	}
	return combine(s, other, func(a, b bool) bool { return a || b })
}

// Without returns the difference.
func (s Set) Without(other Set) Set {
	return combine(s, other, func(a, b bool) bool { return a && !b })
}

func combine(a, b Set, keep func(inA, inB bool) bool) Set {
	flips := make([]byte, 0, 64)
	for i, j, inside := 0, 0, false; i < len(a) || j < len(b); {
		at := min(a.bound(i), b.bound(j))
		if a.bound(i) == at {
			i += 4
		}
		if b.bound(j) == at {
			j += 4
		}
		if keep(i%8 != 0, j%8 != 0) != inside {
			flips, inside = binary.BigEndian.AppendUint32(flips, uint32(at)), !inside
		}
	}
	return Set(flips)
}

// Builder makes a Set of intervals that come in ascending order.
type Builder struct{ flips []byte }

// Add adds a half-open interval.
func (b *Builder) Add(start, end table.Service) {
	next := Range(start, end)
	if last := len(b.flips) - 4; next != None && last > 0 && Set(b.flips[last:]) == next[:4] {
		b.flips, next = b.flips[:last], next[4:]
	}
	b.flips = append(b.flips, next...)
}

// Set returns what has been added.
func (b *Builder) Set() Set { return Set(b.flips) }

// Union returns the set of some half-open intervals, which it sorts.
func Union(intervals [][2]table.Service) Set {
	slices.SortFunc(intervals, func(a, b [2]table.Service) int { return cmp.Compare(a[0], b[0]) })
	var union Builder
	var covered table.Service
	for _, in := range intervals {
		union.Add(max(in[0], covered), in[1])
		covered = max(covered, in[1])
	}
	return union.Set()
}

// Share is the ports that one match decides.
type Share struct {
	Match table.Match
	Ports Set
}

// ByMatch groups spans by what decides them, in the order of evaluation.
func ByMatch(spans []table.Span) (shares []Share) {
	spans = slices.Clone(spans)
	slices.SortStableFunc(spans, func(a, b table.Span) int { return cmp.Compare(a.Match()-1, b.Match()-1) }) // no match comes last
	for len(spans) > 0 {
		var ports Builder
		match := spans[0].Match()
		for ; len(spans) > 0 && spans[0].Match() == match; spans = spans[1:] {
			ports.Add(spans[0].Start, spans[0].End)
		}
		if set := ports.Set(); set != None {
			shares = append(shares, Share{match, set})
		}
	}
	return shares
}

// Interval is an inclusive range of one protocol's ports. An empty protocol
// stands for all that have no ports, such as ICMP.
type Interval struct {
	Protocol    corev1.Protocol
	First, Last uint16
}

// Intervals lists the set in order.
func (s Set) Intervals() []Interval {
	var intervals []Interval
	for at := 0; at < len(s); at += 8 {
		for start, end := s.bound(at), s.bound(at+4); start < end; {
			stop := min(end, start-start%perProtocol+perProtocol)
			protocol, first := start.Split()
			intervals, start = append(intervals, Interval{protocol, max(first, 1), uint16(stop - 1)}), stop
		}
	}
	return intervals
}

func (in Interval) String() string {
	text := string(in.Protocol) + "/" + strconv.Itoa(int(in.First))
	switch {
	case in.Protocol == "":
		return "other"
	case in.First == 1 && in.Last == math.MaxUint16:
		return string(in.Protocol)
	case in.First < in.Last:
		return text + "-" + strconv.Itoa(int(in.Last))
	}
	return text
}

// String is "all", "none", a list such as "TCP/80,TCP/8000-8099,UDP", or "all but" a list.
func (s Set) String() string {
	switch s {
	case None:
		return "none"
	case All:
		return "all"
	}
	if rest := All.Without(s); s.Has(0) {
		return "all but " + rest.String()
	}
	var words []string
	for _, interval := range s.Intervals() {
		words = append(words, interval.String())
	}
	return strings.Join(words, ",")
}
