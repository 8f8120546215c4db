package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/test/lab"
)

const (
	changeRate = 100
	// turn is how long one pair of pods runs before the other does.
	turn        = 50 * time.Millisecond
	requestSize = 64
	streamWrite = 128 << 10
)

// throughput runs TCP between two pods under policy, and in turns between two
// on a node with no engine. All the while peers join and leave the server's rule.
func (b *bench) throughput(ctx context.Context) ([]figure, error) {
	s, err := b.picketSite(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := s.bare.Run(ctx, "nft", keepConntrack); err != nil {
		return nil, err
	}
	client, server, err := startPair(ctx, s.bare)
	if err != nil {
		return nil, err
	}
	defer client.Remove(ctx) //nolint:errcheck // the lab's end removes it otherwise
	defer server.Remove(ctx) //nolint:errcheck // the same
	guarded, err := connect(ctx, s.client, s.server)
	if err != nil {
		return nil, err
	}
	defer guarded.close()
	free, err := connect(ctx, client, server)
	if err != nil {
		return nil, err
	}
	defer free.close()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watch, err := record(ctx, s.Lab, policyRecords)
	if err != nil {
		return nil, err
	}
	if err := awaitIdle(ctx, s.APIServer, shortQuiet); err != nil {
		return nil, err
	}
	mark, start := watch.mark(), time.Now()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.flipRemotes(ctx, int(b.duration.Seconds()*changeRate)) })
	group.Go(func() (err error) {
		for err == nil && time.Since(start) < b.duration {
			err = errors.Join(guarded.stream(), free.stream(), guarded.request(), free.request(), ctx.Err())
		}
		return err
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	changes := measured("changes that reached the node", "a second", float64(watch.mark()-mark)/time.Since(start).Seconds())
	return append(pair(guarded.figures(), "no policy", free.figures()), changes), watch.broken()
}

// flipRemotes takes the pods in turn, since two quick changes to one could cancel out.
func (s *site) flipRemotes(ctx context.Context, changes int) error {
	return paced(ctx, changes, changeRate, func(i int) func(context.Context) error {
		patch := fmt.Appendf(nil, `{"metadata":{"labels":{%q:%q}}}`, roleLabel, [...]string{"stranger", "client"}[i/len(s.remotes)%2])
		return func(ctx context.Context) error {
			_, err := s.pods.CoreV1().Pods(pairNamespace).Patch(ctx, s.remotes[i%len(s.remotes)].Name, types.MergePatchType, patch, metav1.PatchOptions{})
			return err
		}
	})
}

// tcpPair is two TCP connections between a pair of pods, and what they measured.
type tcpPair struct {
	sink, echo net.Conn
	gigabits   []float64
	latencies  []time.Duration
}

func connect(ctx context.Context, client, server *lab.Pod) (*tcpPair, error) {
	address := netip.AddrPortFrom(server.Addr(lab.IPv4), servicePort).String()
	var listener net.Listener
	err := server.Do(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	})
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	dial := func(echoes bool) (net.Conn, error) {
		near, err := client.Sandbox().Dial(ctx, "tcp", address)
		if err != nil {
			return nil, err
		}
		far, err := listener.Accept()
		if err != nil {
			near.Close()
			return nil, err
		}
		go serve(far, echoes)
		return near, nil
	}
	l := &tcpPair{}
	if l.sink, err = dial(false); err != nil {
		return nil, err
	}
	if l.echo, err = dial(true); err != nil {
		l.sink.Close()
		return nil, err
	}
	return l, nil
}

// serve ends at the first error, which the client sees too.
func serve(conn net.Conn, echoes bool) {
	defer conn.Close()
	buffer := make([]byte, streamWrite)
	for {
		n, err := conn.Read(buffer)
		if err == nil && echoes {
			_, err = conn.Write(buffer[:n])
		}
		if err != nil {
			return
		}
	}
}

func (l *tcpPair) close() {
	l.sink.Close()
	l.echo.Close()
}

// repeat runs an exchange for one turn.
func repeat(conn net.Conn, exchange func() error) (count int, took time.Duration, err error) {
	start := time.Now()
	for err = conn.SetDeadline(start.Add(lab.Timeout)); err == nil && took < turn; took = time.Since(start) {
		count++
		err = exchange()
	}
	return count, took, err
}

func (l *tcpPair) stream() error {
	buffer := make([]byte, streamWrite)
	writes, took, err := repeat(l.sink, func() error {
		_, err := l.sink.Write(buffer)
		return err
	})
	l.gigabits = append(l.gigabits, float64(8*writes*streamWrite)/float64(took.Nanoseconds()))
	return err
}

func (l *tcpPair) request() error {
	buffer := make([]byte, requestSize)
	_, _, err := repeat(l.echo, func() error {
		start := time.Now()
		if _, err := l.echo.Write(buffer); err != nil {
			return err
		}
		_, err := io.ReadFull(l.echo, buffer)
		l.latencies = append(l.latencies, time.Since(start))
		return err
	})
	return err
}

func (l *tcpPair) figures() []figure {
	return []figure{
		measured("one TCP stream", "Gbit/s", median(l.gigabits)),
		measured("request and answer, p50", "µs", 1000*millis(median(l.latencies))),
		measured("request and answer, p99", "µs", 1000*millis(percentile(l.latencies, 0.99))),
	}
}
