package main

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// cni times ADD with and without picket-cni at the end of the chain, in turns.
func (b *bench) cni(ctx context.Context) ([]figure, error) {
	s, err := b.picketSite(ctx)
	if err != nil {
		return nil, err
	}
	var times [2][]time.Duration
	for i := range 4 * b.samples {
		took, err := s.timeAdd(ctx, fmt.Sprint("added-", i), 1+i%2)
		if err != nil {
			return nil, err
		}
		times[i%2] = append(times[i%2], took)
	}
	alone, chained := median(times[0]), median(times[1])
	return []figure{
		inMillis("added to ADD, p50", chained-alone).against("ptp's own ADD", millis(alone)),
		inMillis("the whole ADD, p90", percentile(times[1], 0.9)).against("ptp alone", millis(percentile(times[0], 0.9))),
	}, nil
}

// timeAdd wires a new pod with the first so many plugins, and removes it.
func (s *site) timeAdd(ctx context.Context, name string, plugins int) (took time.Duration, err error) {
	pod := s.node.NewPod(s.tenantPod(name))
	defer func() { err = errors.Join(err, pod.Remove(ctx)) }()
	if err := pod.Create(ctx); err != nil {
		return 0, err
	}
	sandbox, err := pod.NewSandbox()
	if err != nil {
		return 0, err
	}
	sandbox.Chain.Plugins = sandbox.Chain.Plugins[:plugins]
	// The kernel is still tearing the last sandbox down, under a lock that ADD needs.
	if err := sleep(ctx, 200*time.Millisecond); err != nil {
		return 0, err
	}
	start := time.Now()
	err = sandbox.Add(ctx)
	return time.Since(start), err
}
