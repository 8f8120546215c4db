package table

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

// entries returns a table's keys that have a value.
func (h *Hash) entries() map[Key]uint32 {
	entries := map[Key]uint32{}
	for slot := range slices.Chunk(h.image.words[h.slots:][:(h.mask+1)*slotWords], slotWords) {
		if value := uint32(slot[0]); value != 0 {
			entries[Key{slot[1], slot[2]}] += value
		}
	}
	return entries
}

func TestStepsKeepOnlyChanges(t *testing.T) {
	var steps Steps
	for _, step := range [][2]uint64{{0, 0}, {5, 1}, {6, 0}, {6, 1}, {7, 1}, {9, 2}, {9, 0}} {
		steps.From(step[0], step[1])
	}
	if !slices.Equal(steps.starts, []uint64{0, 5, 9}) || !slices.Equal(steps.values, []uint64{0, 1, 0}) {
		t.Errorf("got the starts %v and the values %v", steps.starts, steps.values)
	}
	steps.Reset()
	steps.From(3, 0)
	if im := NewImage(nil, 0); im.AddSteps(&steps) != 0 || im.AddPod(Pod{}) != 0 || im.Len() != 1 {
		t.Error("nothing took space")
	}
}

func TestBlocksGiveEachAddressItsRow(t *testing.T) {
	halves := []uint64{0, 1, 2, 3, 1 << 63, math.MaxUint64 - 1, math.MaxUint64}
	random := rand.New(rand.NewPCG(1, 0))
	for range 2000 {
		var steps []BlockStep
		want, row := map[Key]Offset{}, Offset(0)
		for _, high := range halves {
			for _, low := range halves {
				if random.IntN(8) == 0 {
					row = Offset(random.IntN(3))
					steps = append(steps, BlockStep{Key{high, low}, row})
				}
				want[Key{high, low}] = row
			}
		}
		im := NewImage(nil, 0)
		blocks := im.AddBlocks(steps)
		for key, row := range want {
			if got := im.stepAt(Offset(im.stepAt(blocks, key.High)), key.Low); got != uint64(row) {
				t.Fatalf("%v has row %d, want %d, in %v", key, got, row, steps)
			}
		}
	}
}

func TestAHashHoldsAQuarterMoreThanItWasMadeFor(t *testing.T) {
	for _, keys := range []int{0, 75, 1129, 19199, 154100} {
		im := NewImage(nil, 0)
		hash, addr := im.AddHash(keys), netip.MustParseAddr("10.0.0.0")
		for i := range keys + keys/4 {
			addr = addr.Next()
			hash.Set(AddressKey(addr), uint32(i+1))
		}
		if got := len(hash.entries()); !im.Complete() || got != keys+keys/4 {
			t.Errorf("a table for %d keys took %d", keys, got)
		}
	}
}

func TestAHashNeverReusesASlot(t *testing.T) {
	im := NewImage(nil, 0)
	hash := im.AddHash(0)
	im.MoveTo(make([]uint64, im.Len()))
	for i := range uint32(1000) {
		hash.Set(NumberKey(i), 0) // was never there
		hash.Set(NumberKey(0), i%2*7)
	}
	if got := hash.entries(); hash.taken != 1 || got[Key{}] != 7 || !im.Live() {
		t.Fatalf("one key took %d slots: %v", hash.taken, got)
	}
	for i := range uint32(1000) {
		hash.Set(NumberKey(1+i), 1)
		hash.Set(NumberKey(1+i), 0)
	}
	if got := hash.entries(); len(got) != 1 || im.Complete() || im.Live() {
		t.Errorf("a table that ran out of slots has %v, and its image is live: %t", got, im.Live())
	}
}

func TestAnImageThatOutgrowsItsMemoryLeavesItAlone(t *testing.T) {
	im, memory := NewImage(nil, 0), make([]uint64, 6)
	first := im.AddPod(Pod{Row: 1})
	im.MoveTo(memory)
	second := im.AddPod(Pod{Row: 2})
	im.Publish(second)
	if !im.Live() || memory[first] != 1 || memory[second] != 2 || memory[0] != 1<<rootBits|uint64(second) {
		t.Fatalf("the memory holds %v", memory)
	}

	before := slices.Clone(memory)
	third := im.AddPod(Pod{Row: 3})
	im.Publish(third)
	if im.Live() || !slices.Equal(memory, before) || im.words[second] != 2 || im.words[third] != 3 {
		t.Errorf("the memory holds %v, and the image %v", memory, im.words)
	}

	next := NewImage(im, 0)
	if next.Publish(0); next.words[0] != 3<<rootBits {
		t.Errorf("the next image's header is %#x, want the third epoch", next.words[0])
	}
}
