package lab

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab/sctp"
)

// Serve starts servers in both families, which last as long as the endpoint.
// TCP and UDP servers echo, TCP ones also answer an HTTP GET, and SCTP ones
// answer INIT. A probe does this for its To, so Serve is for a Service's other
// backends and for a test's own packets.
func Serve(e Endpoint, protocol Protocol, ports ...int) error {
	ns, err := netnsOf(e)
	if err != nil {
		return err
	}
	for _, f := range Families {
		for _, port := range ports {
			if err := ns.serve(protocol, f, port); err != nil {
				return err
			}
		}
	}
	return nil
}

func (n *Netns) serve(protocol Protocol, f Family, port int) error {
	if protocol != ICMP && (port < 1 || port > 65535) {
		return fmt.Errorf("%s port %d is out of range", protocol, port)
	}
	if protocol != UDP {
		// For TCP, only a raw socket sees a SYN whose answer is lost.
		raw, err := n.socket(socketKey{protocol, f, 0})
		if err != nil {
			return err
		}
		if protocol != TCP {
			raw.ports.Store(uint16(port), nil)
			return nil
		}
	}
	_, err := n.socket(socketKey{protocol, f, port})
	return err
}

// handle notes a probe's arrival or answer, and answers where the kernel does
// not. An answer that cannot be sent shows in the probe's outcome.
func (s *socket) handle(p packet) {
	prober := s.ns.prober
	switch s.key.protocol {
	case TCP:
		if len(p.data) >= 8 {
			prober.arrived(binary.BigEndian.Uint32(p.data[4:]), s.ns, p)
		}
	case UDP:
		switch m := decodeMessage(p.data); m.magic {
		case flowMagic:
			if flow := prober.flow(m.id); flow != nil {
				flow.serverGot(m, func(data []byte) error { return s.send(data, p.local, p.from) }, nil)
			}
			return
		case probeMagic:
			prober.arrived(m.id, s.ns, p)
		}
		_ = s.send(p.data, p.local, p.from)
	case SCTP:
		switch h := sctp.Decode(p.data); h.Chunk {
		case sctp.Init:
			prober.arrived(h.OwnTag, s.ns, p)
			if _, served := s.ports.Load(h.DstPort); served {
				_ = s.send(h.Answer().Encode(), p.local, p.from)
			}
		case sctp.InitAck:
			prober.answered(h.VerificationTag)
		}
	case ICMP:
		s.handleICMP(p)
	}
}

func echoRequestType(f Family) icmp.Type {
	return [...]icmp.Type{ipv4.ICMPTypeEcho, ipv6.ICMPTypeEchoRequest}[f]
}

func (s *socket) handleICMP(p packet) {
	parsed, err := icmp.ParseMessage(protocolNumber(ICMP, s.key.family), p.data)
	if err != nil {
		return
	}
	echo, ok := parsed.Body.(*icmp.Echo)
	if !ok {
		return
	}
	switch m := decodeMessage(echo.Data); {
	case m.magic != probeMagic:
	case parsed.Type == echoRequestType(s.key.family):
		s.ns.prober.arrived(m.id, s.ns, p)
	default:
		s.ns.prober.answered(m.id)
	}
}

func (s *socket) acceptAll(listener int) {
	for {
		fd, _, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		if errors.Is(err, unix.ECONNABORTED) {
			continue
		}
		if err != nil {
			return
		}
		conn := os.NewFile(uintptr(fd), "connection in "+s.ns.name)
		s.conns.Store(conn, nil)
		go func() {
			defer s.conns.Delete(conn)
			defer conn.Close()
			s.converse(conn)
		}()
	}
}

// converse echoes, unless the client opens a flow or speaks HTTP.
func (s *socket) converse(conn *os.File) {
	data := make([]byte, messageSize)
	size, err := conn.Read(data)
	if err != nil {
		return
	}
	if m := decodeMessage(data[:size]); m.magic == flowMagic {
		if flow := s.ns.prober.flow(m.id); flow != nil {
			flow.serverGot(m, writerTo(conn), conn)
			flow.ends[serverEnd].receive(conn)
		}
		return
	}
	if bytes.HasPrefix(data, []byte("GET /")) {
		if _, err := http.ReadRequest(bufio.NewReader(io.MultiReader(bytes.NewReader(data[:size]), conn))); err == nil {
			fmt.Fprintf(conn, "HTTP/1.0 200 OK\r\n\r\nHello from %s\n", s.ns.name)
		}
		return
	}
	if _, err := conn.Write(data[:size]); err == nil {
		// The wrappers hide the methods that would take a buffer of their own.
		_, _ = io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}, make([]byte, 4096))
	}
}
