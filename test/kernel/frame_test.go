package kernel

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

// etherExperimental is the EtherType that IEEE 802 sets aside for trials.
const etherExperimental = 0x88b5

// wire builds frames from one interface to another. Each carries a mark that
// survives forwarding: a traffic class, with the IPv4 ID or the IPv6 flow label.
type wire struct {
	fromMAC, toMAC net.HardwareAddr
	from, to       netip.Addr
	mark           uint16
}

const markedClass = 0x20

func be16(value int) []byte { return binary.BigEndian.AppendUint16(nil, uint16(value)) }

func checksum(parts ...[]byte) []byte {
	sum := 0
	for i, b := range slices.Concat(parts...) {
		sum += int(b) << (8 * (1 - i%2))
	}
	return be16(0xffff - (sum-1)%0xffff - 1)
}

func (w wire) ethernet(etherType int, payload ...[]byte) []byte {
	return slices.Concat(w.toMAC, w.fromMAC, be16(etherType), slices.Concat(payload...))
}

// ipv4 takes the flags and fragment offset as one word.
func (w wire) ipv4(protocol byte, fragment int, options, payload []byte) []byte {
	header := slices.Concat([]byte{0x45 + byte(len(options)/4), markedClass}, be16(20+len(options)+len(payload)),
		be16(int(w.mark)), be16(fragment), []byte{255, protocol, 0, 0}, w.from.AsSlice(), w.to.AsSlice(), options)
	copy(header[10:], checksum(header))
	return w.ethernet(unix.ETH_P_IP, header, payload)
}

// ip returns a packet of the addresses' family, whose payload may start with extension headers.
func (w wire) ip(next byte, payload ...[]byte) []byte {
	data := slices.Concat(payload...)
	if w.from.Is4() {
		return w.ipv4(next, 0, nil, data)
	}
	return w.ethernet(unix.ETH_P_IPV6, []byte{0x60 | markedClass>>4, 0}, be16(int(w.mark)), be16(len(data)), []byte{next, 255},
		w.from.AsSlice(), w.to.AsSlice(), data)
}

// fragment returns the part of a packet's payload that starts at an offset.
func (w wire) fragment(protocol byte, offset int, more bool, part []byte) []byte {
	flag := map[bool]int{true: 1}[more]
	if w.from.Is4() {
		return w.ipv4(protocol, flag<<13|offset/8, nil, part)
	}
	return w.ip(unix.IPPROTO_FRAGMENT, []byte{protocol, 0}, be16(offset|flag), be16(0), be16(int(w.mark)), part)
}

// sealed fills in a transport header's checksum.
func (w wire) sealed(protocol, checksumAt int, segment []byte) []byte {
	copy(segment[checksumAt:], checksum(w.from.AsSlice(), w.to.AsSlice(), be16(protocol), be16(len(segment)), segment))
	return segment
}

// udp and tcp come from a port that no other mark has, so each is a new connection.
func (w wire) udp(port int) []byte {
	return w.sealed(unix.IPPROTO_UDP, 6, slices.Concat(be16(int(w.mark)), be16(port), be16(40), make([]byte, 34)))
}

func (w wire) tcp(port int, flags byte) []byte {
	return w.sealed(unix.IPPROTO_TCP, 16, slices.Concat(be16(int(w.mark)), be16(port), make([]byte, 8), []byte{5 << 4, flags, 1, 0}, make([]byte, 4)))
}

func (w wire) datagram(port int) []byte { return w.ip(unix.IPPROTO_UDP, w.udp(port)) }

// padding is an IPv6 options header that holds nothing.
func padding(next byte) []byte { return []byte{next, 0, 1, 4, 0, 0, 0, 0} }

func markOf(etherType int, packet []byte) uint16 {
	switch {
	case etherType == unix.ETH_P_IP && packet[1] == markedClass:
		return binary.BigEndian.Uint16(packet[4:])
	case etherType == unix.ETH_P_IPV6 && packet[0]&15 == markedClass>>4:
		return binary.BigEndian.Uint16(packet[2:])
	case etherType == unix.ETH_P_ARP:
		return binary.BigEndian.Uint16(packet[18:]) // The target's MAC, which a request leaves unused.
	case etherType == etherExperimental:
		return binary.BigEndian.Uint16(packet)
	}
	return 0
}

// lastMark starts above the ports that probes and policies use.
var lastMark uint16 = 40000

func podLink(t *testing.T, pod *lab.Pod) (attrs *netlink.LinkAttrs) {
	t.Helper()
	lab.Must(t, pod.Do(func() error {
		link, err := netlink.LinkByName("eth0")
		if err == nil {
			attrs = link.Attrs()
		}
		return err
	}))
	return attrs
}

// wireBetween addresses frames as one pod's own stack would to another on its node.
func wireBetween(t *testing.T, from, to *lab.Pod, family lab.Family) wire {
	t.Helper()
	lastMark++
	w := wire{podLink(t, from).HardwareAddr, podLink(t, to).HardwareAddr, from.Addr(family), to.Addr(family), lastMark}
	if !from.Node.Options.Bridged {
		link, err := from.Sandbox().HostLink()
		lab.Must(t, err)
		w.toMAC = link.Attrs().HardwareAddr
	}
	return w
}

type namespace interface{ Do(func() error) error }

func packetSocket(t *testing.T, in namespace, kind, etherType int) (fd int) {
	t.Helper()
	lab.Must(t, in.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(binary.NativeEndian.Uint16(be16(etherType))))
		return err
	}))
	// Closing one waits for the kernel's readers.
	t.Cleanup(func() { go unix.Close(fd) })
	return fd
}

// tap notes the marks that reach a namespace's protocols, which come after any tc program.
type tap struct {
	sockets map[int]int
	seen    map[uint16]bool
}

func newTap(t *testing.T, in namespace) *tap {
	p := &tap{map[int]int{}, map[uint16]bool{}}
	for _, etherType := range []int{unix.ETH_P_IP, unix.ETH_P_IPV6, unix.ETH_P_ARP, etherExperimental} {
		p.sockets[etherType] = packetSocket(t, in, unix.SOCK_DGRAM, etherType)
	}
	return p
}

func (p *tap) saw(mark uint16) bool {
	packet := make([]byte, 64)
	for etherType, fd := range p.sockets {
		for {
			clear(packet)
			if _, err := unix.Read(fd, packet); err != nil {
				break
			}
			p.seen[markOf(etherType, packet)] = true
		}
	}
	return p.seen[mark]
}

// trial sends frames, and then checks where each arrived.
type trial struct {
	*testing.T
	senders map[*lab.Pod]func([]byte) error
	taps    map[namespace]*tap
	wanted  []arrival
}

type arrival struct {
	name    string
	mark    uint16
	at      *tap
	arrives bool
}

func newTrial(t *testing.T) *trial {
	return &trial{T: t, senders: map[*lab.Pod]func([]byte) error{}, taps: map[namespace]*tap{}}
}

// want comes before the frames with the mark are sent.
func (t *trial) want(name string, mark uint16, at namespace, arrives bool) {
	if t.taps[at] == nil {
		t.taps[at] = newTap(t.T, at)
	}
	t.wanted = append(t.wanted, arrival{name, mark, t.taps[at], arrives})
}

func (t *trial) send(from *lab.Pod, frames ...[]byte) {
	t.Helper()
	if t.senders[from] == nil {
		fd, to := packetSocket(t.T, from, unix.SOCK_RAW, 0), &unix.SockaddrLinklayer{Ifindex: podLink(t.T, from).Index}
		t.senders[from] = func(frame []byte) error { return unix.Sendto(fd, frame, 0, to) }
	}
	for _, frame := range frames {
		lab.Must(t, t.senders[from](frame))
	}
	for _, p := range t.taps {
		p.saw(0) // A socket's queue is short.
	}
}

// check believes a drop once all that should arrive has, and a moment has passed.
func (t *trial) check() {
	t.Helper()
	missing := func(a arrival) bool { return a.arrives && !a.at.saw(a.mark) }
	for deadline := time.Now().Add(10 * time.Second); slices.ContainsFunc(t.wanted, missing) && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(30 * time.Millisecond)
	for _, a := range t.wanted {
		if a.at.saw(a.mark) != a.arrives {
			t.Errorf("%s: arrival is %t, want %t", a.name, !a.arrives, a.arrives)
		}
	}
	t.wanted = nil
}
