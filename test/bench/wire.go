package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/test/lab"
)

const (
	probeInterval = 250 * time.Microsecond
	// steadyProbes in a row with one outcome make a verdict.
	steadyProbes = 100
)

func (b *bench) wire(ctx context.Context) ([]figure, error) {
	s, err := b.picketSite(ctx)
	if err != nil {
		return nil, err
	}
	figures, err := s.timeChanges(ctx, b.samples)
	if err != nil || !b.agent.given() {
		return figures, err
	}
	b.say("%s", b.agent.name)
	if s, err = b.startSite(ctx, &b.agent); err != nil {
		return nil, err
	}
	defer s.Close()
	// A slow engine needs few samples.
	others, err := s.timeChanges(ctx, (b.samples+4)/5)
	return pair(figures, b.agent.name, others), err
}

// timeChanges closes and opens the path from the client to the server, in two ways.
func (s *site) timeChanges(ctx context.Context, samples int) ([]figure, error) {
	editPolicy := func(ctx context.Context, open bool) error {
		port := servicePort
		if !open {
			port++
		}
		patch := fmt.Appendf(nil, `[{"op":"replace","path":"/spec/ingress/0/ports/0/port","value":%d}]`, port)
		_, err := s.Client.NetworkingV1().NetworkPolicies(pairNamespace).Patch(ctx, s.policy.Name, types.JSONPatchType, patch, metav1.PatchOptions{})
		return err
	}
	relabel := func(ctx context.Context, open bool) error {
		if open {
			return s.client.SetLabels(ctx, role("client"))
		}
		return s.client.SetLabels(ctx, role("stranger"))
	}
	p, err := s.openPath()
	if err != nil {
		return nil, err
	}
	defer p.ends.close()

	var figures []figure
	for _, change := range []struct {
		name  string
		write func(context.Context, bool) error
	}{{"policy edit", editPolicy}, {"pod relabel", relabel}} {
		var delays, writes []time.Duration
		// The first pair is left out: the engine may still be starting.
		for i := -2; i < 2*samples; i++ {
			open := i%2 != 0
			if err := awaitIdle(ctx, s.agent, 100*time.Millisecond); err != nil {
				return nil, err
			}
			delay, write, err := p.time(ctx, open, func(ctx context.Context) error { return change.write(ctx, open) })
			if err != nil {
				return nil, fmt.Errorf("%s: %w\n%s", change.name, err, s.LogTails())
			}
			if i >= 0 {
				delays, writes = append(delays, delay), append(writes, write)
			}
		}
		figures = append(figures,
			inMillis(change.name+" until the verdict changes, p50", median(delays)).charted(),
			inMillis(change.name+", the API write alone, p50", median(writes)),
			measured(change.name+", in API writes", "×", millis(median(delays))/millis(median(writes))))
	}
	memory, err := memoryOf(s.agent)
	return append(figures, inMiB("agent's peak RSS", memory.VmHWM).charted()), err
}

// path carries datagrams that are never answered, so that an engine which spares
// established connections judges each of them too.
type path struct {
	ends   sockets
	server *unix.SockaddrInet4
	sent   uint64
}

func (s *site) openPath() (*path, error) {
	client, err := openSockets(s.client, 0, 1)
	if err != nil {
		return nil, err
	}
	server, err := openSockets(s.server, servicePort, 1)
	if err != nil {
		client.close()
		return nil, err
	}
	return &path{ends: append(client, server...), server: socketAddress(s.server.Addr(lab.IPv4), servicePort)}, nil
}

// probe reports whether a datagram arrives. Veths deliver it during the send.
func (p *path) probe() (bool, error) {
	p.sent++
	payload := binary.BigEndian.AppendUint64(nil, p.sent)
	// An engine that rejects makes a later send fail.
	if err := unix.Sendto(p.ends[0], payload, 0, p.server); err != nil && err != unix.ECONNREFUSED {
		return false, os.NewSyscallError("sendto", err)
	}
	_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(probeInterval))), nil) // finer than time.Sleep
	for {
		if _, err := unix.Read(p.ends[1], payload); err != nil {
			return false, nil
		}
		if binary.BigEndian.Uint64(payload) == p.sent {
			return true, nil
		}
	}
}

// reach returns when the path began to be steadily open, or closed.
func (p *path) reach(ctx context.Context, open bool) (since time.Time, err error) {
	ctx, cancel := context.WithTimeout(ctx, lab.Timeout)
	defer cancel()
	for run := 0; run < steadyProbes; run++ {
		if run == 0 {
			since = time.Now()
		}
		arrived, err := p.probe()
		if err != nil {
			return since, err
		}
		if ctx.Err() != nil {
			return since, fmt.Errorf("the path did not come to be %s: %w", lab.Allowed(open), ctx.Err())
		}
		if arrived != open {
			run = -1
		}
	}
	return since, nil
}

// time measures from the start of a write until its verdict, and until its answer.
func (p *path) time(ctx context.Context, open bool, write func(context.Context) error) (delay, answer time.Duration, err error) {
	if _, err := p.reach(ctx, !open); err != nil {
		return 0, 0, err
	}
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	group.Go(func() error {
		changed, err := p.reach(ctx, open)
		delay = changed.Sub(start)
		return err
	})
	group.Go(func() error {
		err := write(ctx)
		answer = time.Since(start)
		return err
	})
	err = group.Wait()
	return delay, answer, err
}
