package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// socketKey names a namespace's socket. Port 0 is a protocol's raw socket.
type socketKey struct {
	protocol Protocol
	family   Family
	port     int
}

// socket is a listening, datagram or raw socket that lasts as long as its namespace.
type socket struct {
	key  socketKey
	ns   *Netns
	file *os.File

	// mu is held from a packet's read to the end of its handling, so when drain
	// returns, all that had arrived has been handled.
	mu sync.Mutex
	// ports are the SCTP ports on which a raw socket answers.
	ports sync.Map
	// conns are the open connections that a listener has accepted.
	conns sync.Map
}

// packet is a received datagram, or a transport header and what follows it.
type packet struct {
	data []byte
	from unix.Sockaddr
	// local is the address to answer from; zero leaves that to the kernel.
	local netip.Addr
}

func (f Family) domain() int { return [...]int{unix.AF_INET, unix.AF_INET6}[f] }

func protocolNumber(p Protocol, f Family) int {
	switch p {
	case TCP:
		return unix.IPPROTO_TCP
	case UDP:
		return unix.IPPROTO_UDP
	case SCTP:
		return unix.IPPROTO_SCTP
	default:
		return [...]int{unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6}[f]
	}
}

// newSocket opens a non-blocking socket in the calling thread's namespace.
func newSocket(protocol Protocol, f Family, raw bool) (int, error) {
	kind := unix.SOCK_DGRAM
	if raw {
		kind = unix.SOCK_RAW
	} else if protocol == TCP {
		kind = unix.SOCK_STREAM
	}
	fd, err := unix.Socket(f.domain(), kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocolNumber(protocol, f))
	return fd, os.NewSyscallError("socket", err)
}

type sockopt struct{ level, name, value int }

func setOptions(fd int, options ...sockopt) error {
	for _, o := range options {
		if err := unix.SetsockoptInt(fd, o.level, o.name, o.value); err != nil {
			return fmt.Errorf("setsockopt %d/%d: %w", o.level, o.name, err)
		}
	}
	return nil
}

func sockaddr(ap netip.AddrPort) unix.Sockaddr {
	if ap.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: ap.Addr().As4(), Port: int(ap.Port())}
	}
	zone, _ := strconv.Atoi(ap.Addr().Zone())
	return &unix.SockaddrInet6{Addr: ap.Addr().As16(), Port: int(ap.Port()), ZoneId: uint32(zone)}
}

func addrOf(sa unix.Sockaddr) netip.Addr {
	if v4, ok := sa.(*unix.SockaddrInet4); ok {
		return netip.AddrFrom4(v4.Addr)
	}
	return netip.AddrFrom16(sa.(*unix.SockaddrInet6).Addr)
}

// socket returns the namespace's socket for key, which it opens on first use.
func (n *Netns) socket(key socketKey) (*socket, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if s := n.sockets[key]; s != nil {
		return s, nil
	}
	s := &socket{key: key, ns: n}
	if err := n.Do(s.open); err != nil {
		return nil, fmt.Errorf("open %s %s port %d in %s: %w", key.family, key.protocol, key.port, n.name, err)
	}
	raw, err := s.file.SyscallConn()
	if err != nil {
		return nil, err
	}
	n.sockets[key] = s
	n.prober.sockets.Store(s, nil)
	go func() {
		// This ends, with an error, when the socket is closed.
		_ = raw.Read(func(fd uintptr) bool {
			s.drain(int(fd))
			return false
		})
	}()
	return s, nil
}

func (s *socket) open() error {
	fd, err := newSocket(s.key.protocol, s.key.family, s.key.port == 0)
	if err != nil {
		return err
	}
	if err := s.configure(fd); err != nil {
		unix.Close(fd)
		return err
	}
	s.file = os.NewFile(uintptr(fd), "socket in "+s.ns.name)
	return nil
}

func (s *socket) configure(fd int) error {
	const buffer = 16 << 20
	key := s.key
	err := setOptions(fd,
		sockopt{unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, buffer},
		sockopt{unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, buffer},
		[...]sockopt{{unix.SOL_IP, unix.IP_PKTINFO, 1}, {unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1}}[key.family])
	switch {
	case err != nil:
		return err
	case key.port == 0 && key.protocol == TCP:
		return keepOnlySYNs(fd, key.family)
	case key.port == 0:
		return nil
	}
	wildcard := netip.IPv4Unspecified()
	if key.family == IPv6 {
		wildcard = netip.IPv6Unspecified()
		if err := setOptions(fd, sockopt{unix.SOL_IPV6, unix.IPV6_V6ONLY, 1}); err != nil {
			return err
		}
	}
	if err := unix.Bind(fd, sockaddr(netip.AddrPortFrom(wildcard, uint16(key.port)))); err != nil || key.protocol != TCP {
		return os.NewSyscallError("bind", err)
	}
	return os.NewSyscallError("listen", unix.Listen(fd, 2*batchSize))
}

// keepOnlySYNs spares a raw TCP socket all other traffic. For IPv4 the filter
// sees the IP header, and for IPv6 it does not.
func keepOnlySYNs(fd int, f Family) error {
	const flagsOffset, syn, ack = 13, 0x02, 0x10
	program := []unix.SockFilter{
		[...]unix.SockFilter{{Code: unix.BPF_LDX | unix.BPF_B | unix.BPF_MSH}, {Code: unix.BPF_LDX | unix.BPF_IMM}}[f],
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_IND, K: flagsOffset},
		{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: syn | ack},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: syn, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 128},
		{Code: unix.BPF_RET | unix.BPF_K},
	}
	return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER,
		&unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})
}

var buffers = sync.Pool{New: func() any { return new([1 << 16]byte) }}

// drain handles all that the socket has queued.
func (s *socket) drain(fd int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.key.protocol == TCP && s.key.port != 0 {
		s.acceptAll(fd)
		return
	}
	buffer := buffers.Get().(*[1 << 16]byte)
	defer buffers.Put(buffer)
	var control [64]byte
	for {
		size, controlSize, _, from, err := unix.Recvmsg(fd, buffer[:], control[:], 0)
		if err != nil {
			return
		}
		data := buffer[:size]
		if s.key.port == 0 && s.key.family == IPv4 {
			data = data[4*int(data[0]&0x0f):]
		}
		s.handle(packet{data: data, from: from, local: localAddr(control[:controlSize])})
	}
}

// localAddr reads the packet information that comes with a datagram.
func localAddr(control []byte) netip.Addr {
	if len(control) < unix.SizeofCmsghdr {
		return netip.Addr{}
	}
	header, data, _, err := unix.ParseOneSocketControlMessage(control)
	if err != nil {
		return netip.Addr{}
	}
	if header.Level == unix.SOL_IP {
		return netip.AddrFrom4([4]byte(data[4:8])) // ipi_spec_dst
	}
	if addr := netip.AddrFrom16([16]byte(data[:16])); !addr.IsMulticast() {
		return addr
	}
	return netip.Addr{}
}

// send transmits from a chosen local address. A packet that the sender's own
// kernel drops is lost like any other, which is no error.
func (s *socket) send(data []byte, local netip.Addr, to unix.Sockaddr) error {
	var control []byte
	if local.Is4() {
		control = unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: local.As4()})
	} else if local.Is6() {
		control = unix.PktInfo6(&unix.Inet6Pktinfo{Addr: local.As16()})
	}
	return withFD(s.file, func(fd int) error { return ignoreDrop(unix.Sendmsg(fd, data, control, to, 0)) })
}

func ignoreDrop(err error) error {
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOBUFS) {
		return nil
	}
	return err
}

func (s *socket) close() {
	s.ns.prober.sockets.Delete(s)
	s.file.Close()
	for conn := range s.conns.Range {
		conn.(*os.File).Close()
	}
}
