package datapath

import (
	"fmt"
	"time"
	"unsafe"

	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"

	"picket.dev/picket/pkg/agent/table"
)

// Event is a packet that was dropped, or the first of a connection that audit
// policies would drop or that was asked for.
type Event struct {
	// Uptime is when it was judged.
	Uptime time.Duration
	Connection
	Verdict
	// Generation is that of the rules which the matches refer to.
	Generation uint32
	ClientPort uint16
	// Protocol is the IP protocol's number.
	Protocol uint8
	// Opening marks a connection's first packet.
	Opening bool
}

// Events reads the programs' ring buffer. Close interrupts Next.
type Events struct {
	*ringbuf.Reader
	record ringbuf.Record
}

// Events opens the ring buffer, which has room for one reader.
func (d *Datapath) Events() (*Events, error) {
	reader, err := ringbuf.NewReader(d.objects.PicketEvents)
	return &Events{Reader: reader}, err
}

// Next waits for an event, until the reader's deadline.
func (e *Events) Next() (Event, error) {
	if err := e.ReadInto(&e.record); err != nil {
		return Event{}, err
	}
	var raw picketEvent
	if size := int(unsafe.Sizeof(raw)); copy(unsafe.Slice((*byte)(unsafe.Pointer(&raw)), size), e.record.RawSample) < size {
		return Event{}, fmt.Errorf("an event of %d bytes is too short", len(e.record.RawSample))
	}
	c := &raw.Connection
	event := Event{
		Uptime: time.Duration(raw.BootTime), Generation: raw.Generation, ClientPort: raw.ClientPort, Protocol: raw.Protocol, Opening: raw.Opening != 0,
		Connection: Connection{
			Client: table.Key{High: c.Client.High, Low: c.Client.Low}.Addr(), Server: table.Key{High: c.Server.High, Low: c.Server.Low}.Addr(),
			ClientDevice: int(c.ClientDevice), ServerDevice: int(c.ServerDevice), Service: table.Service(c.Service),
		},
	}
	for direction := range event.Enforced {
		event.Enforced[direction], event.Audited[direction] = table.Match(raw.Verdict.Enforced[direction]), table.Match(raw.Verdict.Audited[direction])
	}
	return event, nil
}

// Uptime reads the programs' clock.
func Uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // fails only for an unknown clock
	return time.Duration(now.Nano())
}

// ReportAllowed has allowed connections reported for a while, or with zero no longer.
func (d *Datapath) ReportAllowed(span time.Duration) error {
	var until uint64
	if span > 0 {
		until = uint64(Uptime() + span)
	}
	return d.objects.ReportAllowedUntil.Set(until)
}
