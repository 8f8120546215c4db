package conntrack

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

const (
	minRest = time.Second
	// restFactor keeps purges that nobody waits for to a hundredth of a CPU.
	restFactor = 100
)

// Purger keeps an address's next owner from inheriting connections. Most purges
// read the whole table, so requests share them.
type Purger struct {
	urgent   chan struct{}
	flushing sync.Mutex

	mu      sync.Mutex
	reused  map[netip.Addr]bool
	waiting []chan<- error
	// retired holds other nodes' addresses, with the pods that gave them up.
	retired map[netip.Addr]v1alpha1.PodID
}

// NewPurger returns a Purger, which works once it runs.
func NewPurger() *Purger {
	return &Purger{urgent: make(chan struct{}, 1), reused: map[netip.Addr]bool{}, retired: map[netip.Addr]v1alpha1.PodID{}}
}

// Purge deletes every entry that names a new local pod's addresses.
func (p *Purger) Purge(addrs []netip.Addr) <-chan error {
	done := make(chan error, 1)
	go p.purgeLocal(addrs, done)
	return done
}

func (p *Purger) purgeLocal(addrs []netip.Addr, done chan<- error) {
	// A later purge for the last owner would cut the new pod's connections.
	p.mu.Lock()
	for _, addr := range addrs {
		delete(p.retired, addr)
	}
	p.mu.Unlock()
	if p.flushAlone(addrs) {
		done <- nil
	} else {
		p.enqueue(addrs, done)
	}
}

// flushAlone leaves pods that start together to share one listing.
func (p *Purger) flushAlone(addrs []netip.Addr) bool {
	if !p.flushing.TryLock() {
		return false
	}
	defer p.flushing.Unlock()
	return flushed(addrs)
}

func (p *Purger) enqueue(addrs []netip.Addr, done chan<- error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, addr := range addrs {
		p.reused[addr] = true
	}
	p.waiting = append(p.waiting, done)
	p.hurry()
}

// Withdrawn deletes, in a while, the entries of an address that another node's
// pod gave up. TCP's stay: a successor cannot continue those.
func (p *Purger) Withdrawn(addr netip.Addr, pod v1alpha1.PodID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.retired[addr] = pod
}

// Published brings that forward if the address has a new owner, and calls it
// off if the pod is back.
func (p *Purger) Published(addr netip.Addr, pod v1alpha1.PodID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last, retired := p.retired[addr]; retired && last == pod {
		delete(p.retired, addr)
	} else if retired {
		p.hurry()
	}
}

func (p *Purger) hurry() {
	select {
	case p.urgent <- struct{}{}:
	default:
	}
}

// Run purges until the context ends.
func (p *Purger) Run(ctx context.Context) {
	for rest := minRest; ; {
		select {
		case <-ctx.Done():
			return
		case <-p.urgent:
		case <-time.After(rest):
		}
		start := time.Now()
		p.purge(klog.FromContext(ctx))
		rest = max(minRest, min(restFactor*time.Since(start), time.Minute))
	}
}

func (p *Purger) purge(logger klog.Logger) {
	p.mu.Lock()
	reused, retired, waiting := p.reused, p.retired, p.waiting
	p.reused, p.retired, p.waiting = map[netip.Addr]bool{}, map[netip.Addr]v1alpha1.PodID{}, nil
	p.mu.Unlock()
	if len(retired)+len(waiting) == 0 {
		return
	}
	deleted, err := deleteEntries(func(addr netip.Addr, protocol uint8) bool {
		_, gone := retired[addr]
		return reused[addr] || gone && protocol != unix.IPPROTO_TCP
	})
	for _, done := range waiting {
		done <- err
	}
	if err != nil {
		logger.Error(err, "Could not purge connections")
		return
	}
	logger.V(4).Info("Purged connections", "addresses", len(reused)+len(retired), "entries", deleted)
}
