package table

import (
	"math"
	"math/bits"
)

// Steps is a step function being built: a value holds from its start up to the
// next one's. Below the first start the value is zero.
type Steps struct{ starts, values []uint64 }

// Reset empties the function and keeps its memory.
func (s *Steps) Reset() { s.starts, s.values = s.starts[:0], s.values[:0] }

// From sets the value from a start on. Starts must not decrease.
func (s *Steps) From(start, value uint64) {
	if len(s.starts) == 0 {
		s.starts, s.values = append(s.starts, 0), append(s.values, 0)
	}
	if last := len(s.starts) - 1; s.starts[last] == start {
		s.starts, s.values = s.starts[:last], s.values[:last]
	}
	if len(s.values) == 0 || s.values[len(s.values)-1] != value {
		s.starts, s.values = append(s.starts, start), append(s.values, value)
	}
}

// AddSteps adds a step function. One that is zero throughout takes no space.
func (im *Image) AddSteps(s *Steps) Offset {
	count := len(s.starts)
	if count == 0 || count == 1 && s.values[0] == 0 {
		return 0
	}
	buckets, shift := 0, 0
	if count >= minGuided {
		buckets = count / 2
		shift = bits.Len64((s.starts[count-1] - s.starts[1]) / uint64(buckets))
	}
	at, space := im.reserve(1 + 2*count + buckets)
	space[0] = uint64(shift)<<32 | uint64(count)
	for i, start := range s.starts {
		space[1+2*i], space[2+2*i] = start, s.values[i]
	}
	s.guide(space[1+2*count:], shift)
	return at
}

// minGuided is the number of steps from which a search would miss the CPU's
// cache more often than a guide does.
const minGuided = 16

// guide divides the keys from the second start on into buckets of 1<<shift, and
// gives each the steps that it meets, as their number<<32 | the first one's index.
func (s *Steps) guide(buckets []uint64, shift int) {
	const one = 1 << 32
	last := 1
	for i := range buckets {
		buckets[i] = one | uint64(last)
		for ; last+1 < len(s.starts) && (s.starts[last+1]-s.starts[1])>>shift == uint64(i); last++ {
			buckets[i] += one
		}
	}
}

// BlockStep gives the row of the addresses from Start on.
type BlockStep struct {
	Start Key
	Row   Offset
}

// AddBlocks adds a step function over addresses, from steps in ascending order.
func (im *Image) AddBlocks(steps []BlockStep) Offset {
	var highs, lows Steps
	var current Offset
	startLows := func() {
		lows.Reset()
		lows.From(0, uint64(current))
	}
	for len(steps) > 0 {
		high := steps[0].Start.High
		for startLows(); len(steps) > 0 && steps[0].Start.High == high; steps = steps[1:] {
			current = steps[0].Row
			lows.From(steps[0].Start.Low, uint64(current))
		}
		highs.From(high, uint64(im.AddSteps(&lows)))
		// The last row runs on through the high halves that no step starts in.
		if len(lows.starts) > 1 && high != math.MaxUint64 {
			startLows()
			highs.From(high+1, uint64(im.AddSteps(&lows)))
		}
	}
	return im.AddSteps(&highs)
}
