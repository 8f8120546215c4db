package table

import (
	"iter"
	"net/netip"
	"slices"
	"sort"

	corev1 "k8s.io/api/core/v1"
)

// This file reads an image as the programs do, but for all ports at once. It is
// for the tools that say what the programs will decide.

// View is an image as of its last Publish.
type View struct {
	image *Image
	root  []uint64
}

// The words of a Root.
const (
	rootAddresses = iota
	_
	rootIdentities
	rootRows
)

// View returns what the programs now see.
func (im *Image) View() View { return View{im, im.words[im.words[0]&(MaxWords-1):]} }

// Rows returns the Root's AnyRow and Blocks.
func (v View) Rows() (anyRow, blocks Offset) {
	return Offset(v.root[rootRows]), Offset(v.root[rootRows] >> 32)
}

// Pod returns the Pod behind an address, which is zero if no rule concerns it.
func (v View) Pod(addr netip.Addr) (pod Pod) {
	identity := v.find(rootAddresses, AddressKey(addr))
	at := v.find(rootIdentities, NumberKey(identity))
	if identity == 0 || at == 0 {
		return pod
	}
	rows, profiles := v.image.words[at], v.image.words[at+1]
	pod.Row, pod.NamedBlocks = Offset(rows), Offset(rows>>32)
	for direction := range pod.Enforced {
		pair := profiles >> (32 * direction)
		pod.Enforced[direction], pod.Audited[direction] = Profile(pair), Profile(pair>>16)
	}
	return pod
}

func (v View) find(field int, key Key) uint32 {
	h := Hash{image: v.image, slots: Offset(v.root[field]), mask: uint32(v.root[field] >> 32)}
	for step, first := uint32(0), h.first(key); step < maxProbes; step++ {
		if slot := h.slot(first + step); slot[0] == 0 || slot[1] == key.High && slot[2] == key.Low {
			return uint32(slot[0])
		}
	}
	return 0
}

// steps yields each start with its value.
func (im *Image) steps(at Offset) iter.Seq2[uint64, uint64] {
	return func(yield func(start, value uint64) bool) {
		for i := Offset(0); at != 0 && i < Offset(im.words[at]); i++ {
			if !yield(im.words[at+1+2*i], im.words[at+2+2*i]) {
				return
			}
		}
	}
}

func (im *Image) stepAt(at Offset, key uint64) uint64 {
	if at == 0 {
		return 0
	}
	count, shift, pairs := uint64(uint32(im.words[at])), im.words[at]>>32, im.words[at+1:]
	if count >= minGuided && key >= pairs[2] {
		bucket := pairs[2*count+min((key-pairs[2])>>shift, count/2-1)]
		count, pairs = bucket>>32, pairs[2*uint32(bucket):]
	}
	return pairs[2*sort.Search(int(count), func(i int) bool { return pairs[2*i] > key })-1]
}

func (im *Image) blockRow(blocks Offset, key Key) Offset {
	return Offset(im.stepAt(Offset(im.stepAt(blocks, key.High)), key.Low))
}

// BlockStarts returns, in order, the addresses at which a table of blocks may
// change its row.
func (im *Image) BlockStarts(blocks Offset) []Key {
	var keys []Key
	for high, lows := range im.steps(blocks) {
		keys = append(keys, Key{High: high})
		for low := range im.steps(Offset(lows)) {
			if low != 0 {
				keys = append(keys, Key{high, low})
			}
		}
	}
	return keys
}

// PortTables are all that a profile has to say of one peer: as any address, as
// a pod, in blocks, and as a pod in blocks whose rules name ports.
type PortTables [4]Offset

// PortTables finds a peer's port tables.
func (im *Image) PortTables(anyRow, blocks Offset, profile Profile, peer Pod, addr netip.Addr) PortTables {
	key := AddressKey(addr)
	tables := PortTables{anyRow, peer.Row, im.blockRow(blocks, key), im.blockRow(peer.NamedBlocks, key)}
	for i, row := range tables {
		tables[i] = Offset(im.stepAt(row, uint64(profile)))
	}
	return tables
}

// Span is a half-open interval of Services with the same first matches.
type Span struct {
	Start, End   Service
	Admin, Lower Match
}

// Match returns the match that decides.
func (s Span) Match() Match {
	if s.Admin != 0 && Action(s.Admin&3) != Pass {
		return s.Admin
	}
	return s.Lower
}

// Spans merges port tables. The result covers every Service, in order.
func (im *Image) Spans(tables PortTables) []Span {
	bounds := []uint64{0, uint64(ServiceEnd)}
	for _, at := range tables {
		for start := range im.steps(at) {
			bounds = append(bounds, start)
		}
	}
	slices.Sort(bounds)
	bounds = slices.Compact(bounds)

	spans := make([]Span, len(bounds)-1)
	for i := range spans {
		span := Span{Start: Service(bounds[i]), End: Service(bounds[i+1])}
		for _, at := range tables {
			matches := im.stepAt(at, bounds[i])
			span.Admin, span.Lower = earlier(span.Admin, Match(matches>>32)), earlier(span.Lower, Match(matches))
		}
		spans[i] = span
	}
	return spans
}

// Less one, "no match" is the highest number.
func earlier(a, b Match) Match { return min(a-1, b-1) + 1 }

// Split undoes ServiceOf. Protocols that have no ports give "".
func (s Service) Split() (corev1.Protocol, uint16) {
	if s >= ServiceEnd {
		return "", 0
	}
	return [...]corev1.Protocol{"", corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP}[s>>16], uint16(s)
}
