package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/debug"

	"picket.dev/picket/test/lab"
)

// packet attaches one datapath after another to the same pods, many times over
// and in changing order, and sends each the same kinds of traffic.
func (b *bench) packet(ctx context.Context) ([]figure, error) {
	l, err := lab.Start(ctx, lab.Options{NoControlPlane: true, Nodes: []lab.NodeOptions{{NoPicketCNI: true}}})
	if err != nil {
		return nil, err
	}
	defer l.Close()
	r, err := newRig(ctx, l.Nodes[0], b.seed)
	if err != nil {
		return nil, err
	}
	defer r.close()

	usual := ruleSet{rules: peerGroups, peers: b.peers}
	none := &mode{name: "no policy", peers: r.peersOf(usual)}
	untracked := r.untracked(none.peers)
	baselines, err := r.emptyPrograms(none.peers)
	if err != nil {
		return nil, err
	}
	nftables, err := r.nftables(none.peers)
	if err != nil {
		return nil, err
	}
	baselines = append(baselines, nftables)
	if b.tc.given() {
		other, err := r.peerPrograms(ctx, b.tc, none.peers)
		if err != nil {
			return nil, err
		}
		baselines = append(baselines, other)
	}
	sets := []ruleSet{usual, {rules: peerGroups, peers: b.peers, guardRails: 100},
		{rules: peerGroups, peers: 100}, {rules: b.rules, peers: 100}, {rules: peerGroups, peers: b.manyPeers}}
	pickets := make([]*mode, len(sets))
	for i, set := range sets {
		if pickets[i], err = r.picket(set); err != nil {
			return nil, fmt.Errorf("%s: %w", set, err)
		}
	}
	if err := r.measure(ctx, b.rounds, append(append([]*mode{none, untracked}, baselines...), pickets...)); err != nil {
		return nil, err
	}

	picket, railed, small, rival := pickets[0], pickets[1], pickets[2], baselines[len(baselines)-1]
	var figures []figure
	for kind, name := range trafficNames {
		added := func(m *mode) float64 { return m.addedTo(none, traffic(kind)) }
		figures = append(figures,
			measured(name+", the whole send with no policy", "ns", median(none.costs[kind])),
			measured(name+", of that, connection tracking", "ns", -added(untracked)))
		for _, baseline := range baselines {
			f := measured(name+", added CPU", "ns", added(picket)).against(baseline.name, added(baseline))
			f.Charted = baseline == rival && (traffic(kind) == established || traffic(kind) == firstContact)
			figures = append(figures, f)
		}
		figures = append(figures, measured(name+", with 100 cluster policies", "ns", added(railed)).against(rival.name, added(rival)))
		if traffic(kind) == firstContact || traffic(kind) == remoteContact {
			for _, large := range pickets[3:] {
				figures = append(figures, measured(name+", "+large.name, "ns", added(large)).against(small.name, added(small)))
			}
		}
	}
	return figures, nil
}

// addedTo returns the median of the differences within rounds, which drift and
// other work on the machine do not move.
func (m *mode) addedTo(base *mode, kind traffic) float64 {
	var differences []float64
	for round, cost := range m.costs[kind] {
		differences = append(differences, cost-base.costs[kind][round])
	}
	return median(differences)
}

func (r *rig) measure(ctx context.Context, rounds int, modes []*mode) error {
	debug.FreeOSMemory()
	// The thread's clock also counts the softirq that forwards and delivers a packet.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	order := rand.New(rand.NewPCG(r.seed, 2))
	for range rounds {
		for _, i := range order.Perm(len(modes)) {
			if err := r.takeTurn(ctx, modes[i]); err != nil {
				return fmt.Errorf("%s: %w", modes[i].name, err)
			}
		}
	}
	return nil
}
