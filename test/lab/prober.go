package lab

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// batchSize bounds the probes in flight, and so descriptors and queues.
	batchSize = 2000
	// quietPeriod is the wait for packets that should not come. A veth delivers
	// within the sender's system call unless the kernel defers its work, and
	// servers are drained by the waiter itself, so load does not eat into it.
	quietPeriod = 15 * time.Millisecond

	// Source ports lie below those of NodePorts and of the kernel's choosing.
	firstSourcePort, sourcePorts = 10000, 20000
)

// prober matches packets that any server of the lab sees to the probes in flight.
type prober struct {
	lastID atomic.Uint32
	// sockets is the set of every namespace's *socket.
	sockets sync.Map

	mu       sync.Mutex
	attempts map[uint32]*attempt
	flows    map[uint32]*Flow
	// uses counts the connections of each path. It is keyed by address and not by
	// endpoint, so that a pod does not repeat the ports of its predecessor.
	uses map[route]int
}

// route is a connection without its source port.
type route struct {
	protocol Protocol
	src      netip.Addr
	dst      netip.AddrPort
}

func newProber() *prober {
	p := &prober{attempts: map[uint32]*attempt{}, flows: map[uint32]*Flow{}, uses: map[route]int{}}
	p.lastID.Store(1 << 28)
	return p
}

// sourcePort returns the port that the route has left unused the longest, so
// that conntrack sees a new connection. Routes start far apart, because two of
// them can lead to one backend.
func (p *prober) sourcePort(r route) uint16 {
	p.mu.Lock()
	defer p.mu.Unlock()
	n, known := p.uses[r]
	if !known {
		n = len(p.uses) * 7919
	}
	p.uses[r] = n + 1
	return uint16(firstSourcePort + n%sourcePorts)
}

func (p *prober) arrived(id uint32, at *Netns, pkt packet) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if a := p.attempts[id]; a != nil && a.seen.server == "" {
		a.seen.server, a.seen.source = at.name, addrOf(pkt.from)
	}
}

func (p *prober) answered(id uint32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if a := p.attempts[id]; a != nil {
		a.seen.answered = true
	}
}

func (p *prober) flow(id uint32) *Flow {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.flows[id]
}

// drain returns when every server has handled what had reached it.
func (p *prober) drain() {
	for key := range p.sockets.Range {
		s := key.(*socket)
		// This fails only for a socket that has just been closed.
		_ = withFD(s.file, func(fd int) error {
			s.drain(fd)
			return nil
		})
	}
}

// prepare starts a probe's server and works out its addresses.
func (p *prober) prepare(probe Probe) (*attempt, error) {
	probe = probe.withDefaults()
	switch {
	case probe.From == nil || probe.To == nil && !probe.Via.IsValid():
		return nil, errors.New("it needs From, and To or Via")
	case !slices.Contains([]Protocol{TCP, UDP, SCTP, ICMP}, probe.Protocol):
		return nil, errors.New("unknown protocol")
	}
	from, err := netnsOf(probe.From)
	if err != nil {
		return nil, err
	}
	r := route{probe.Protocol, probe.From.Addr(probe.Family), probe.Via}
	if probe.To != nil {
		to, err := netnsOf(probe.To)
		if err != nil {
			return nil, err
		}
		if err := to.serve(probe.Protocol, probe.Family, probe.Port); err != nil {
			return nil, err
		}
		if !r.dst.IsValid() {
			r.dst = netip.AddrPortFrom(probe.To.Addr(probe.Family), uint16(probe.Port))
		}
	}
	if !r.src.IsValid() || !r.dst.IsValid() {
		return nil, fmt.Errorf("an end has no %s address", probe.Family)
	}
	a := &attempt{probe: probe, route: r, id: p.lastID.Add(1), from: from, fd: -1}
	if probe.Protocol == SCTP || probe.Protocol == ICMP {
		a.raw, err = from.socket(socketKey{probe.Protocol, probe.Family, 0})
	}
	return a, err
}

func (p *prober) run(ctx context.Context, probes []Probe, patience time.Duration) ([]Result, error) {
	results := make([]Result, 0, len(probes))
	for batch := range slices.Chunk(probes, batchSize) {
		attempts := make([]*attempt, len(batch))
		for i, probe := range batch {
			var err error
			if attempts[i], err = p.prepare(probe); err != nil {
				return nil, fmt.Errorf("probe %s: %w", probe, err)
			}
		}
		if err := p.runBatch(ctx, attempts, patience); err != nil {
			return nil, err
		}
		for _, a := range attempts {
			results = append(results, a.result())
		}
	}
	return results, nil
}

func (p *prober) runBatch(ctx context.Context, attempts []*attempt, patience time.Duration) error {
	bySource := map[*Netns][]*attempt{}
	p.mu.Lock()
	for _, a := range attempts {
		p.attempts[a.id] = a
		bySource[a.from] = append(bySource[a.from], a)
	}
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		for _, a := range attempts {
			delete(p.attempts, a.id)
		}
		p.mu.Unlock()
		for _, a := range attempts {
			a.closeSocket()
		}
	}()

	err := onSpareThread(func() error {
		for from, group := range bySource {
			if err := setns(from.file, unix.CLONE_NEWNET); err != nil {
				return fmt.Errorf("probe from %s: %w", from.name, err)
			}
			for _, a := range group {
				if err := a.launch(p); err != nil {
					return fmt.Errorf("probe %s: %w", a.probe, err)
				}
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return p.await(ctx, attempts, patience)
}

// await returns when all are answered, or when a sweep that began a quiet
// period after the last progress finds none, and nothing is owed or patience is over.
func (p *prober) await(ctx context.Context, attempts []*attempt, patience time.Duration) error {
	start := time.Now()
	lastProgress, lastScore := start, 0
	for {
		began := time.Now()
		p.drain()
		for _, a := range attempts {
			a.advance(p)
		}
		score, open, owed := p.tally(attempts)
		switch {
		case !open:
			p.drain() // An answer can be noticed before the arrival that caused it.
			return nil
		case score != lastScore:
			lastProgress, lastScore = time.Now(), score
			continue
		case began.Sub(lastProgress) >= quietPeriod && (!owed || began.Sub(start) >= patience):
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(min(time.Millisecond+began.Sub(lastProgress), quietPeriod)):
		}
	}
}

// tally returns a number that grows with each step of any attempt, whether one
// is still unanswered, and whether one has yet to get as far as it should.
func (p *prober) tally(attempts []*attempt) (score int, open, owed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, a := range attempts {
		arrived := a.seen.server != ""
		for _, step := range []bool{arrived, a.connected, a.seen.answered} {
			if step {
				score++
			}
		}
		if !a.seen.answered {
			open = true
			owed = owed || a.rejection == nil && (a.connected || a.probe.Want == Answered || a.probe.Want == Unanswered && !arrived)
		}
	}
	return score, open, owed
}
