package table

import "math"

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
	at, space := im.reserve(1 + 2*count)
	space[0] = uint64(count)
	copy(space[1:], s.starts)
	copy(space[1+count:], s.values)
	return at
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
