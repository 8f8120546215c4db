package lab

import (
	"errors"
	"net/netip"
	"os"

	"golang.org/x/net/icmp"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab/sctp"
)

// attempt is a probe in flight.
type attempt struct {
	probe Probe
	route route
	id    uint32
	from  *Netns
	// SCTP and ICMP go through the namespace's raw socket; TCP and UDP have an fd.
	raw *socket
	fd  int

	connected, retransmitted bool
	rejection                error

	// seen is guarded by the prober's mutex.
	seen struct {
		server   string
		source   netip.Addr
		answered bool
	}
}

func (a *attempt) payload() []byte {
	return message{magic: probeMagic, id: a.id}.encode(a.probe.Size)
}

// launch sends the first packet. The thread must be in the source's namespace.
func (a *attempt) launch(p *prober) error {
	host := sockaddr(netip.AddrPortFrom(a.route.dst.Addr(), 0))
	switch a.probe.Protocol {
	case SCTP:
		init := sctp.Handshake{SrcPort: p.sourcePort(a.route), DstPort: a.route.dst.Port(), OwnTag: a.id, Chunk: sctp.Init}
		return a.raw.send(init.Encode(), a.route.src, host)
	case ICMP:
		echo := &icmp.Echo{ID: int(p.sourcePort(a.route)), Data: a.payload()}
		data, err := (&icmp.Message{Type: echoRequestType(a.probe.Family), Body: echo}).Marshal(nil)
		if err != nil {
			return err
		}
		return a.raw.send(data, a.route.src, host)
	}
	if err := a.connect(p); err != nil || a.probe.Protocol == TCP {
		return err
	}
	_, err := unix.Write(a.fd, a.payload())
	return os.NewSyscallError("write", ignoreDrop(err))
}

// connect opens a TCP or UDP socket and starts to connect it.
func (a *attempt) connect(p *prober) (err error) {
	if a.fd, err = newSocket(a.probe.Protocol, a.probe.Family, false); err != nil {
		return err
	}
	if a.probe.Protocol == TCP {
		err = errors.Join(
			// Repair mode is the one way to choose the initial sequence number.
			setOptions(a.fd,
				sockopt{unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON},
				sockopt{unix.SOL_TCP, unix.TCP_REPAIR_QUEUE, tcpSendQueue},
				sockopt{unix.SOL_TCP, unix.TCP_QUEUE_SEQ, int(a.id)},
				sockopt{unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_OFF},
				sockopt{unix.SOL_TCP, unix.TCP_NODELAY, 1}),
			// Closing with a reset leaves no socket behind to keep a namespace alive.
			unix.SetsockoptLinger(a.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
	} else {
		err = setOptions(a.fd, sockopt{unix.SOL_SOCKET, unix.SO_BROADCAST, 1})
	}
	if err != nil {
		return err
	}
	for range sourcePorts {
		if err = unix.Bind(a.fd, sockaddr(netip.AddrPortFrom(a.route.src, p.sourcePort(a.route)))); !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	if err != nil {
		return os.NewSyscallError("bind", err)
	}
	if err := unix.Connect(a.fd, sockaddr(a.route.dst)); !errors.Is(err, unix.EINPROGRESS) {
		return os.NewSyscallError("connect", err)
	}
	return nil
}

const tcpSendQueue = 2

// advance takes a TCP or UDP attempt as far as it goes without blocking.
func (a *attempt) advance(p *prober) {
	if a.fd < 0 {
		return
	}
	var err error
	if a.probe.Protocol == TCP && !a.connected {
		err = unix.Send(a.fd, message{magic: probeMagic, id: a.id}.encode(0), unix.MSG_NOSIGNAL)
		a.connected = err == nil
		// Later retransmissions can be the work of a slow machine; a SYN's cannot.
		a.retransmitted = a.connected && retransmissions(a.fd) > 0
	}
	if err == nil {
		var answer [messageSize]byte
		var size int
		if size, err = unix.Read(a.fd, answer[:]); err == nil && size > 0 {
			p.answered(a.id)
		}
	}
	if !errors.Is(err, unix.EAGAIN) {
		a.rejection = err
		a.closeSocket()
	}
}

func retransmissions(fd int) int {
	info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
	if err != nil {
		return 0
	}
	return int(info.Total_retrans)
}

func (a *attempt) closeSocket() {
	if a.fd >= 0 {
		unix.Close(a.fd)
		a.fd = -1
	}
}

func (a *attempt) result() Result {
	r := Result{Probe: a.probe, Outcome: Dropped, Server: a.seen.server, Source: a.seen.source,
		Retransmitted: a.retransmitted, Rejection: a.rejection}
	if a.seen.answered {
		r.Outcome = Answered
	} else if a.seen.server != "" || a.connected {
		r.Outcome = Unanswered
	}
	return r
}
