package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// Flow is a long-lived TCP or UDP connection on which either end can send.
// Nothing travels on it between calls, except TCP's retransmissions.
type Flow struct {
	path   Probe
	id     uint32
	prober *prober
	ends   [2]flowEnd
}

const (
	clientEnd = iota
	serverEnd
)

type flowEnd struct {
	link           atomic.Pointer[flowLink]
	sent, received atomic.Uint32
	// sending keeps one message in flight, so that a later one cannot stand in for it.
	sending sync.Mutex
}

type flowLink struct {
	write func([]byte) error
	// conn is nil at a UDP server, whose socket is shared.
	conn *os.File
}

func writerTo(conn *os.File) func([]byte) error {
	return func(data []byte) error {
		_, err := conn.Write(data)
		return err
	}
}

// OpenFlow connects along a probe's path, and returns once data has gone both ways.
func (l *Lab) OpenFlow(ctx context.Context, path Probe) (*Flow, error) {
	p := l.prober
	a, err := p.prepare(path)
	if err == nil && a.raw != nil {
		err = errors.New("a flow is TCP or UDP")
	}
	if err != nil {
		return nil, fmt.Errorf("flow %s: %w", path, err)
	}
	if err := a.from.Do(func() error { return a.connect(p) }); err != nil {
		a.closeSocket()
		return nil, fmt.Errorf("flow %s: %w", path, err)
	}
	f := &Flow{path: a.probe, id: a.id, prober: p}
	conn := os.NewFile(uintptr(a.fd), "flow")
	f.ends[clientEnd].link.Store(&flowLink{writerTo(conn), conn})
	p.mu.Lock()
	p.flows[f.id] = f
	p.mu.Unlock()
	go f.ends[clientEnd].receive(conn)

	// The first write waits for TCP's handshake.
	err = errors.Join(conn.SetWriteDeadline(time.Now().Add(patience)), f.Check(ctx, Answered), conn.SetWriteDeadline(time.Time{}))
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// receive counts messages until the connection fails or is closed.
func (e *flowEnd) receive(conn *os.File) {
	data := make([]byte, messageSize)
	for {
		if _, err := io.ReadFull(conn, data); err != nil {
			return
		}
		e.received.Store(decodeMessage(data).seq)
	}
}

// serverGot notes a message at the server, and the way back that came with it.
func (f *Flow) serverGot(m message, write func([]byte) error, conn *os.File) {
	f.ends[serverEnd].link.Store(&flowLink{write, conn})
	f.ends[serverEnd].received.Store(m.seq)
}

// Forward sends from the end that opened the flow, and reports whether the
// message arrived within wait.
func (f *Flow) Forward(ctx context.Context, wait time.Duration) bool {
	return f.send(ctx, &f.ends[clientEnd], &f.ends[serverEnd], wait)
}

// Backward is Forward from the server's end.
func (f *Flow) Backward(ctx context.Context, wait time.Duration) bool {
	return f.send(ctx, &f.ends[serverEnd], &f.ends[clientEnd], wait)
}

func (f *Flow) send(ctx context.Context, from, to *flowEnd, wait time.Duration) bool {
	from.sending.Lock()
	defer from.sending.Unlock()
	link, seq := from.link.Load(), from.sent.Add(1)
	if link == nil || link.write(message{flowMagic, f.id, seq}.encode(0)) != nil {
		return false
	}
	deadline := time.Now().Add(wait)
	for pause := 50 * time.Microsecond; to.received.Load() != seq; pause = min(2*pause, 5*time.Millisecond) {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// Check sends one message each way. For Answered both must arrive, and for
// Dropped neither may. A TCP flow that was cut for a while is slow to resume.
func (f *Flow) Check(ctx context.Context, want Outcome) error {
	wait := patience
	if want == Dropped {
		wait = 4 * quietPeriod
	}
	forward, backward := f.Forward(ctx, wait), f.Backward(ctx, wait)
	if open := want == Answered; forward != open || backward != open {
		return fmt.Errorf("flow %s: want %s, but delivery from the client is %t and from the server %t", f.path, want, forward, backward)
	}
	return ctx.Err()
}

// Expect repeats Check until it passes, or Timeout does.
func (f *Flow) Expect(ctx context.Context, want Outcome) error {
	return Eventually(ctx, func(ctx context.Context) error { return f.Check(ctx, want) })
}

// Delivered returns a number that changes whenever a message reaches either end.
func (f *Flow) Delivered() int {
	return int(f.ends[clientEnd].received.Load()) + int(f.ends[serverEnd].received.Load())
}

// Retransmissions counts the segments that a TCP flow's ends have sent again.
// TCP hides a brief loss from Check; UDP does not.
func (f *Flow) Retransmissions() (count int) {
	for _, conn := range f.conns() {
		_ = withFD(conn, func(fd int) error { // A closed end has nothing to add.
			count += retransmissions(fd)
			return nil
		})
	}
	return count
}

func (f *Flow) conns() (conns []*os.File) {
	for i := range f.ends {
		if link := f.ends[i].link.Load(); link != nil && link.conn != nil {
			conns = append(conns, link.conn)
		}
	}
	return conns
}

// Close ends the flow. An open flow keeps its client's namespace alive.
func (f *Flow) Close() {
	f.prober.mu.Lock()
	delete(f.prober.flows, f.id)
	f.prober.mu.Unlock()
	for _, conn := range f.conns() {
		conn.Close()
	}
}
