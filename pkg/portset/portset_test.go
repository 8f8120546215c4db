package portset

import (
	"math/rand/v2"
	"testing"

	"picket.dev/picket/pkg/agent/table"
)

func between(protocol string, first, last uint16) Set {
	base := map[string]table.Service{"TCP": 1 << 16, "UDP": 2 << 16, "SCTP": 3 << 16}[protocol]
	return Range(base+table.Service(first), base+table.Service(last)+1)
}

func TestWords(t *testing.T) {
	for want, set := range map[string]Set{
		"none":                     between("TCP", 0, 0),
		"all":                      Range(0, 1).Or(between("TCP", 1, 65535)).Or(between("UDP", 0, 65535)).Or(between("SCTP", 1, 65535)),
		"TCP/1":                    between("TCP", 1, 1),
		"TCP/65535,UDP/1":          between("TCP", 65535, 65535).Or(between("UDP", 1, 1)),
		"TCP/80-82,TCP/443,UDP":    between("TCP", 80, 81).Or(between("UDP", 1, 65535)).Or(between("TCP", 443, 443)).Or(between("TCP", 82, 82)),
		"all but TCP/22,SCTP/9-10": All.Without(between("TCP", 22, 22)).Without(between("SCTP", 9, 10)),
	} {
		if got := set.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAlgebra(t *testing.T) {
	const base, width = 1<<16 + 10, 24
	random := rand.New(rand.NewPCG(1, 0))
	build := func(bits uint32) Set {
		var b Builder
		for i := range table.Service(width) {
			if bits>>i&1 == 1 {
				b.Add(base+i, base+i+1)
			}
		}
		return b.Set()
	}
	for range 2000 {
		x, y := random.Uint32()&random.Uint32(), random.Uint32()
		a, b := build(x), build(y)
		if a.And(b) != build(x&y) || a.Or(b) != build(x|y) || a.Without(b) != build(x&^y) || a.Has(base+3) != (x&8 != 0) {
			t.Fatalf("wrong results for %s and %s", a, b)
		}
	}
}
