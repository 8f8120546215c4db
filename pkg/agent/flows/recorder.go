// Package flows turns the programs' events into flow records.
package flows

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/flowlog"
)

const (
	// eventsPerSecond is for the node. The kernel's limits are for each CPU.
	eventsPerSecond = 2000
	// maxBatch bounds how long the compiler is kept from changes.
	maxBatch = 256
	// pause lets events gather, so that a flood costs few wake-ups.
	pause = 10 * time.Millisecond
	// maxIsolators keeps a record short.
	maxIsolators = 16
	// pipeBuffer is the most that a pipe takes in one piece. The debug log may share it.
	pipeBuffer = 4096
)

// Recorder writes a node's records.
type Recorder struct {
	node     string
	datapath *datapath.Datapath
	inspect  func(func(*compiler.Compiler))
	out      io.Writer
	skipped  atomic.Uint64
}

// NewRecorder returns a Recorder. Inspect lends it the compiler, and is never
// called while a write may block.
func NewRecorder(node string, d *datapath.Datapath, inspect func(func(*compiler.Compiler)), out io.Writer) *Recorder {
	return &Recorder{node: node, datapath: d, inspect: inspect, out: out}
}

// LeftOut counts the events that were over a limit.
func (r *Recorder) LeftOut() uint64 {
	count, _ := r.datapath.Count(datapath.EventsLeftOut) // fails only once the agent has stopped
	return count + r.skipped.Load()
}

// Run writes records until the context ends.
func (r *Recorder) Run(ctx context.Context) error {
	events, err := r.datapath.Events()
	if err != nil {
		return err
	}
	defer events.Close()
	defer context.AfterFunc(ctx, func() { events.Close() })()

	limiter := rate.NewLimiter(eventsPerSecond, eventsPerSecond)
	var counted uint64
	// Nothing is left out in a second without events, so an idle node has no timer.
	var countDue time.Time
	var batch []datapath.Event
	var repeats repeats
	for busy := false; ; {
		events.SetDeadline(countDue)
		for batch = batch[:0]; len(batch) == 0 || len(batch) < maxBatch && events.AvailableBytes() > 0; {
			event, err := events.Next()
			if ctx.Err() != nil {
				return nil
			} else if errors.Is(err, os.ErrDeadlineExceeded) {
				break
			} else if err != nil {
				return err
			}
			batch, busy = append(batch, event), true
		}
		now := time.Now()
		news := batch[:0]
		for _, event := range batch {
			if !repeats.has(event) {
				news = append(news, event)
			}
		}
		admitted := min(len(news), int(limiter.TokensAt(now)))
		limiter.AllowN(now, admitted)
		r.skipped.Add(uint64(len(news) - admitted))
		records := r.describe(news[:admitted], now)

		if !now.Before(countDue) {
			if total := r.LeftOut(); total > counted {
				records, counted = append(records, flowlog.Record{Time: now.UTC(), Node: r.node, LeftOut: total - counted}), total
			}
			if countDue = (time.Time{}); busy {
				countDue, busy = now.Add(time.Second), false
			}
		}
		if err := r.write(records); err != nil {
			return err
		}
		if len(batch) < maxBatch {
			time.Sleep(pause)
		}
	}
}

func (r *Recorder) describe(events []datapath.Event, now time.Time) (records []flowlog.Record) {
	boot := now.UTC().Add(-datapath.Uptime())
	r.inspect(func(c *compiler.Compiler) {
		for _, event := range events {
			for _, flow := range Describe(c, event) {
				records = append(records, flowlog.Record{Time: boot.Add(event.Uptime).Truncate(time.Microsecond), Node: r.node, Flow: flow})
			}
		}
	})
	return records
}

// write never splits a line between two writes.
func (r *Recorder) write(records []flowlog.Record) error {
	var lines bytes.Buffer
	encoder := json.NewEncoder(&lines)
	for i := range records {
		whole := lines.Len()
		if err := encoder.Encode(&records[i]); err != nil {
			return err
		}
		if lines.Len() > pipeBuffer && whole > 0 {
			if _, err := r.out.Write(lines.Next(whole)); err != nil {
				return err
			}
		}
	}
	_, err := lines.WriteTo(r.out)
	return err
}

var protocolNames = map[uint8]string{1: "ICMP", 6: "TCP", 17: "UDP", 58: "ICMPv6", 132: "SCTP"}

// Describe returns an event's flows. A drop gives one, for the direction that
// dropped it. Otherwise each end that is on this node gives one, as it would if
// the other were elsewhere.
func Describe(c *compiler.Compiler, event datapath.Event) (flows []*flowlog.Flow) {
	client, server := c.Party(event.Client, event.ClientDevice), c.Party(event.Server, event.ServerDevice)
	base := flowlog.Flow{
		Source:      flowlog.End{Namespace: client.Namespace, Pod: client.Name, IP: event.Client},
		Destination: flowlog.End{Namespace: server.Namespace, Pod: server.Name, IP: event.Server},
		Protocol:    protocolNames[event.Protocol],
	}
	if base.Protocol == "" {
		base.Protocol = strconv.Itoa(int(event.Protocol))
	}
	if protocol, port := event.Service.Split(); protocol != "" {
		base.Source.Port, base.Destination.Port = event.ClientPort, port
	}

	for _, direction := range [...]table.Direction{table.Egress, table.Ingress} {
		subject := [...]compiler.Party{table.Ingress: server, table.Egress: client}[direction]
		enforced, audited := event.Enforced[direction], event.Audited[direction]
		switch {
		case !event.Allowed() && !enforced.Denies():
			continue
		case event.Allowed() && !audited.Denies() && (!event.AllowedInAudit() || !subject.Local()):
			continue
		}
		flow := base
		flow.Direction = direction.String()
		flow.Decision = decide(c, event.Generation, enforced, subject.Profile(direction, false))
		if event.Allowed() != event.AllowedInAudit() {
			flow.Audit = new(decide(c, event.Generation, audited, subject.Profile(direction, true)))
		}
		if flows = append(flows, &flow); enforced.Denies() {
			break
		}
	}
	return flows
}

func decide(c *compiler.Compiler, generation uint32, match table.Match, profile compiler.Profile) flowlog.Decision {
	decider, ok := c.Decider(generation, match)
	var isolators []*v1alpha1.Policy
	if !ok {
		decider.Cause = flowlog.ReasonSuperseded
	} else if decider.Cause == compiler.CauseIsolation {
		isolators = profile.Isolators()
	}
	return flowlog.Decide(decider, match.Denies(), isolators[:min(len(isolators), maxIsolators)])
}
