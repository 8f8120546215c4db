package kernel

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

const (
	fin = 1
	syn = 2
	ack = 16

	tcp, udp = unix.IPPROTO_TCP, unix.IPPROTO_UDP
)

func one(frame []byte) [][]byte { return [][]byte{frame} }

// decoys are IPv4 options, or an IPv6 options header, that have the allowed port
// where a reader that did not skip them would look for one.
var (
	decoyOptions = []byte{0x1e, 8, 0, 80, 0, 80, 0, 80}
	decoyHeader  = func(next byte) []byte { return []byte{next, 0, 0x1e, 4, 0, 80, 0, 80} }
)

// Each is sent to the allowed port and to the denied one. Conntrack calls some
// invalid, which leaves the verdict to read their headers itself.
var oddPackets = []struct {
	name     string
	families []lab.Family
	// portless packets are dropped whichever port they were meant for.
	portless bool
	frames   func(w wire, port int) [][]byte
}{
	{"a plain datagram", lab.Families, false, func(w wire, port int) [][]byte { return one(w.datagram(port)) }},
	{"an ACK of no connection", lab.Families, false, func(w wire, port int) [][]byte { return one(w.ip(tcp, w.tcp(port, ack))) }},
	{"a SYN-ACK of no connection", lab.Families, false, func(w wire, port int) [][]byte { return one(w.ip(tcp, w.tcp(port, syn|ack))) }},
	{"SYN with FIN", lab.Families, false, func(w wire, port int) [][]byte { return one(w.ip(tcp, w.tcp(port, syn|fin))) }},
	{"TCP cut after its ports", lab.Families, false, func(w wire, port int) [][]byte { return one(w.ip(tcp, w.tcp(port, syn)[:4])) }},
	{"UDP cut in its payload", lab.Families, false, func(w wire, port int) [][]byte { return one(w.ip(udp, w.udp(port)[:12])) }},
	{"TCP cut inside its ports", lab.Families, true, func(w wire, port int) [][]byte { return one(w.ip(tcp, w.tcp(port, syn)[:3])) }},
	{"ports beyond the packet's length", lab.Families, true, func(w wire, port int) [][]byte {
		return one(append(w.ip(udp, w.udp(port)[:2]), w.udp(port)[2:]...))
	}},
	{"a pod's own ESP", lab.Families, true, func(w wire, port int) [][]byte { return one(w.ip(unix.IPPROTO_ESP, w.udp(port))) }},

	{"IP options", onlyIPv4, false, func(w wire, port int) [][]byte { return one(w.ipv4(udp, 0, decoyOptions, w.udp(port))) }},
	{"IP options on an invalid segment", onlyIPv4, false, func(w wire, port int) [][]byte {
		return one(w.ipv4(tcp, 0, bytes.Repeat(decoyOptions, 5), w.tcp(port, syn|fin)))
	}},
	{"extension headers", onlyIPv6, false, func(w wire, port int) [][]byte { return one(w.ip(0, everyHeader(udp), w.udp(port))) }},
	{"extension headers on an invalid segment", onlyIPv6, false, func(w wire, port int) [][]byte {
		return one(w.ip(0, everyHeader(tcp), w.tcp(port, syn|fin)))
	}},
	{"an atomic fragment", onlyIPv6, false, func(w wire, port int) [][]byte { return one(w.fragment(udp, 0, false, w.udp(port))) }},

	{"fragments", lab.Families, false, func(w wire, port int) [][]byte {
		return [][]byte{w.fragment(udp, 0, true, w.udp(port)[:16]), w.fragment(udp, 16, false, w.udp(port)[16:])}
	}},
	{"fragments, last first", lab.Families, false, func(w wire, port int) [][]byte {
		return [][]byte{w.fragment(udp, 16, false, w.udp(port)[16:]), w.fragment(udp, 0, true, w.udp(port)[:16])}
	}},
	{"a TCP header in two fragments", onlyIPv4, false, func(w wire, port int) [][]byte {
		return [][]byte{w.fragment(tcp, 0, true, w.tcp(port, syn)[:8]), w.fragment(tcp, 8, false, w.tcp(port, syn)[8:])}
	}},
}

func everyHeader(last byte) []byte {
	const experimentalRouting = 253
	return slices.Concat(padding(unix.IPPROTO_ROUTING), []byte{unix.IPPROTO_DSTOPTS, 0, experimentalRouting, 0, 0, 0, 0, 0}, decoyHeader(last))
}

func TestOddPacketsAreJudgedByTheirRealPort(t *testing.T) {
	onEachSite(t, func(t *testing.T, s *site) {
		try := func(t *testing.T, enforced bool) {
			trial := newTrial(t)
			for _, c := range oddPackets {
				for _, family := range c.families {
					for _, port := range []int{80, 81} {
						w := wireBetween(t, s.client, s.server, family)
						trial.want(fmt.Sprintf("%s, %s, to port %d", c.name, family, port), w.mark, s.server, !enforced || port == 80 && !c.portless)
						trial.send(s.client, c.frames(w, port)...)
					}
				}
			}
			trial.check()
		}
		cluster.MustExpect(t, lab.Probe{From: s.client, To: s.server, Port: 80, Family: lab.IPv6, Want: lab.Answered})
		t.Run("no policy", func(t *testing.T) { try(t, false) })
		for direction, spec := range directions {
			t.Run(direction, func(t *testing.T) {
				enforce(t, spec, toServer(s, s, lab.UDP)...)
				try(t, true)
			})
		}
	})
}

// A header chain in which no port can be found never passes for an allowed one.
func TestUnreadableHeadersAreDropped(t *testing.T) {
	onEachSite(t, func(t *testing.T, s *site) {
		enforce(t, serversIngress, toServer(s, s, lab.UDP)...)
		trial := newTrial(t)
		chain := func(w wire, headers int) []byte {
			return w.ip(unix.IPPROTO_DSTOPTS, bytes.Repeat(padding(unix.IPPROTO_DSTOPTS), headers-1), padding(tcp), w.tcp(80, syn|fin))
		}
		// The bare pod has no guard in front of the verdict.
		for _, sender := range []*lab.Pod{s.client, s.bare} {
			try := func(name string, receiver *lab.Pod, arrives bool, frame func(wire) []byte) {
				w := wireBetween(t, sender, receiver, lab.IPv6)
				w.from = s.client.Addr(lab.IPv6)
				trial.want(fmt.Sprintf("%s from %s to %s", name, sender, receiver), w.mark, receiver, arrives)
				trial.send(sender, frame(w))
			}
			cutShort := func(w wire) []byte { return w.ip(unix.IPPROTO_DSTOPTS, padding(unix.IPPROTO_DSTOPTS)) }
			try("a chain that is cut short", s.open, sender == s.bare, cutShort)
			try("a chain that is cut short", s.server, false, cutShort)
			// Recent kernels drop more than 12 themselves, so 12 has to show that the path works.
			try("a chain of 12 headers", s.server, true, func(w wire) []byte { return chain(w, 12) })
			try("a chain of 13 headers", s.server, false, func(w wire) []byte { return chain(w, 13) })
			if sender == s.client {
				try("a chain of 13 headers", s.open, false, func(w wire) []byte { return chain(w, 13) })
			}
		}
		trial.check()
	})
}

func linkLocal(t *testing.T, pod *lab.Pod) netip.Addr {
	mac := podLink(t, pod).HardwareAddr
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]})
}

const espInUDP = 4500

// Nothing keeps link-local addresses apart, so none may tell whose a packet is.
func TestAPodDoesNotPassForAnotherByItsLinkLocalAddress(t *testing.T) {
	needCluster(t)
	s := &bridged
	borrowed := linkLocal(t, s.client)
	twin := s.newPod("shop", "twin")
	sandbox, err := twin.NewSandbox()
	lab.Must(t, err)
	sandbox.Runtime.Args = append(sandbox.Runtime.Args, [2]string{"MAC", podLink(t, s.client).HardwareAddr.String()})
	lab.Must(t, twin.Start(t.Context()))
	t.Cleanup(func() { lab.Must(t, twin.Remove(context.Background())) })

	try := func(t *testing.T, allowed *lab.Pod) {
		trial := newTrial(t)
		for _, sender := range []*lab.Pod{twin, s.client} {
			w := wireBetween(t, sender, s.server, lab.IPv6)
			w.from = borrowed
			trial.want(fmt.Sprint("from ", sender), w.mark, s.server, allowed == nil || sender == allowed)
			trial.send(sender, w.datagram(espInUDP))
		}
		trial.check()
	}
	try(t, nil)
	enforce(t, "podSelector: {matchLabels: {app: server}}, ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]",
		lab.Probe{From: s.open, To: s.server, Protocol: lab.UDP, Port: espInUDP, Want: lab.Dropped})
	try(t, s.client)
}

// None of these names its receiver by the address that the cluster knows.
func TestBroadcastMulticastAndLinkLocalOnABridge(t *testing.T) {
	needCluster(t)
	s := &bridged
	to := func(mac, address string) func(*lab.Pod, *lab.Pod) wire {
		return func(sender, receiver *lab.Pod) wire {
			group := netip.MustParseAddr(address)
			w := wireBetween(t, sender, receiver, lab.FamilyOf(group))
			w.toMAC, _ = net.ParseMAC(mac)
			w.to = group
			return w
		}
	}
	ways := map[string]func(sender, receiver *lab.Pod) wire{
		"broadcast":        to("ff:ff:ff:ff:ff:ff", "255.255.255.255"),
		"subnet broadcast": to("ff:ff:ff:ff:ff:ff", "10.244.2.255"),
		"IPv4 multicast":   to("01:00:5e:00:00:fb", "224.0.0.251"),
		"IPv6 multicast":   to("33:33:00:00:00:01", "ff02::1"),
		"link-local": func(sender, receiver *lab.Pod) wire {
			w := wireBetween(t, sender, receiver, lab.IPv6)
			w.from, w.to = linkLocal(t, sender), linkLocal(t, receiver)
			return w
		},
		"another's address": func(sender, receiver *lab.Pod) wire {
			w := wireBetween(t, sender, receiver, lab.IPv4)
			w.to = s.bare.Addr(lab.IPv4)
			return w
		},
	}
	try := func(t *testing.T, allowed func(sender, receiver *lab.Pod, port int) bool) {
		trial := newTrial(t)
		for name, way := range ways {
			for _, path := range [][2]*lab.Pod{{s.client, s.server}, {s.client, s.open}, {s.open, s.server}} {
				// A pod must not pass for the node by using IPsec's port.
				for _, port := range []int{80, 81, espInUDP} {
					w := way(path[0], path[1])
					trial.want(fmt.Sprintf("%s from %s to %s, port %d", name, path[0], path[1], port), w.mark, path[1], allowed(path[0], path[1], port))
					trial.send(path[0], w.datagram(port))
				}
			}
		}
		trial.check()
	}
	t.Run("no policy", func(t *testing.T) { try(t, func(_, _ *lab.Pod, _ int) bool { return true }) })
	t.Run("ingress", func(t *testing.T) {
		enforce(t, serversIngress, toServer(s, s, lab.UDP)...)
		try(t, func(sender, receiver *lab.Pod, port int) bool {
			return receiver != s.server || sender == s.client && port == 80
		})
	})
	t.Run("egress", func(t *testing.T) {
		enforce(t, clientsEgress, toServer(s, s, lab.UDP)...)
		try(t, func(sender, receiver *lab.Pod, port int) bool {
			return sender != s.client || receiver == s.server && port == 80
		})
	})
}
