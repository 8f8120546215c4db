package table

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"sync/atomic"
)

// Key is a hash table's key: an address as a number, or a smaller integer.
type Key struct{ High, Low uint64 }

// AddressKey returns an address's key. IPv4 lies at ::ffff:0:0/96.
func AddressKey(addr netip.Addr) Key {
	bytes := addr.As16()
	return Key{binary.BigEndian.Uint64(bytes[:8]), binary.BigEndian.Uint64(bytes[8:])}
}

// Addr undoes AddressKey.
func (k Key) Addr() netip.Addr {
	var bytes [16]byte
	binary.BigEndian.PutUint64(bytes[:8], k.High)
	binary.BigEndian.PutUint64(bytes[8:], k.Low)
	return netip.AddrFrom16(bytes).Unmap()
}

// NumberKey returns the key of an identity or an interface index.
func NumberKey(number uint32) Key { return Key{Low: uint64(number)} }

const (
	slotWords = 3 // value, key
	slotTaken = 1 << 32
	maxProbes = 1024
)

// Hash is an open-addressed table inside an image. A slot keeps its key for
// good, which is what makes it safe to read while it changes.
type Hash struct {
	image *Image
	slots Offset
	mask  uint32
	taken uint32
}

func hashSlots(keys int) int { return 1 << bits.Len(uint(keys+keys*7/10+128)) }

// HashWords returns the size of a table made for a number of keys.
func HashWords(keys int) int { return hashSlots(keys) * slotWords }

// AddHash adds a table with room for a number of keys, and a quarter more.
func (im *Image) AddHash(keys int) *Hash {
	slots, _ := im.reserve(HashWords(keys))
	return &Hash{image: im, slots: slots, mask: uint32(hashSlots(keys) - 1)}
}

// Set gives a key a value. Zero removes it. A table with no room for the key
// leaves its image incomplete.
func (h *Hash) Set(key Key, value uint32) {
	first := h.first(key)
	for step := range uint32(maxProbes) {
		slot := h.slot(first + step)
		if slot[0] == 0 {
			if value == 0 {
				return
			}
			if h.taken >= h.mask-h.mask/4 {
				break
			}
			h.taken++
			slot[1], slot[2] = key.High, key.Low
		}
		if slot[1] == key.High && slot[2] == key.Low {
			atomic.StoreUint64(&slot[0], slotTaken|uint64(value))
			return
		}
	}
	h.image.crowded = true
}

// first returns where the search for a key starts.
func (h *Hash) first(key Key) uint32 {
	hash := (key.High*0xc2b2ae3d27d4eb4f ^ key.Low ^ uint64(h.slots)) * 0x9e3779b97f4a7c15
	return uint32((hash ^ hash>>32) * 0xd6e8feb86659fd93 >> 32)
}

func (h *Hash) slot(index uint32) []uint64 {
	return h.image.words[uint32(h.slots)+index&h.mask*slotWords:][:slotWords]
}

func (h *Hash) reference() uint64 { return uint64(h.mask)<<32 | uint64(h.slots) }
