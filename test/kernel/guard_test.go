package kernel

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

func (w wire) arp(senderMAC net.HardwareAddr, sender netip.Addr) []byte {
	return w.ethernet(unix.ETH_P_ARP, []byte{0, 1, 8, 0, 6, 4, 0, 1}, senderMAC, sender.AsSlice(), be16(int(w.mark)), make([]byte, 4), w.to.AsSlice())
}

// The types of neighbour discovery's messages.
const (
	routerAdvertisement    = 134
	neighbourSolicitation  = 135
	neighbourAdvertisement = 136
	redirect               = 137
)

// discovery sets no flag and no option, so its receiver has nothing to act on.
func (w wire) discovery(kind byte, target netip.Addr) []byte {
	return w.sealed(unix.IPPROTO_ICMPV6, 2, slices.Concat([]byte{kind, 0, 0, 0, 0, 0, 0, 0}, target.AsSlice()))
}

func (w wire) sentFrom(address netip.Addr) wire {
	w.from = address
	return w
}

func tagged(frame []byte, tags ...[]byte) []byte {
	return slices.Insert(frame, 12, slices.Concat(tags...)...)
}

// Who gets a frame past the source guard.
type passage int

const (
	nobody passage = iota
	exemptPods
	exemptAndRoutedPods
	everyone
)

var (
	strangeMAC = net.HardwareAddr{2, 0, 0, 0, 0, 1}
	vlan0      = []byte{0x81, 0, 0, 0}
)

// In each frame, other is an address of the node's range that is not the sender's.
var guardCases = []struct {
	name     string
	families []lab.Family
	passes   passage
	frame    func(w wire, other netip.Addr) []byte
}{
	{"an honest packet", lab.Families, everyone, func(w wire, _ netip.Addr) []byte { return w.datagram(9) }},
	{"another's source", lab.Families, exemptPods, func(w wire, other netip.Addr) []byte { return w.sentFrom(other).datagram(9) }},
	{"an outside source", lab.Families, exemptPods, func(w wire, _ netip.Addr) []byte {
		return w.sentFrom(cluster.Outside.Addr(lab.FamilyOf(w.from))).datagram(9)
	}},
	{"another's MAC", lab.Families, exemptAndRoutedPods, func(w wire, _ netip.Addr) []byte {
		w.fromMAC = strangeMAC
		return w.datagram(9)
	}},
	{"a VLAN tag", lab.Families, nobody, func(w wire, _ netip.Addr) []byte { return tagged(w.datagram(9), []byte{0x81, 0, 0, 7}) }},
	{"a priority tag", lab.Families, nobody, func(w wire, _ netip.Addr) []byte { return tagged(w.datagram(9), vlan0) }},
	{"two tags", lab.Families, nobody, func(w wire, _ netip.Addr) []byte { return tagged(w.datagram(9), []byte{0x88, 0xa8, 0, 0}, vlan0) }},
	{"another EtherType", onlyIPv4, nobody, func(w wire, _ netip.Addr) []byte {
		return w.ethernet(etherExperimental, be16(int(w.mark)), make([]byte, 44))
	}},

	{"honest ARP", onlyIPv4, everyone, func(w wire, _ netip.Addr) []byte { return w.arp(w.fromMAC, w.from) }},
	{"an ARP probe", onlyIPv4, everyone, func(w wire, _ netip.Addr) []byte { return w.arp(w.fromMAC, netip.IPv4Unspecified()) }},
	{"ARP for another's address", onlyIPv4, exemptPods, func(w wire, other netip.Addr) []byte { return w.arp(w.fromMAC, other) }},

	{"an honest solicitation", onlyIPv6, everyone, func(w wire, _ netip.Addr) []byte {
		return w.ip(unix.IPPROTO_ICMPV6, w.discovery(neighbourSolicitation, w.to))
	}},
	{"a solicitation from another's address", onlyIPv6, exemptPods, func(w wire, other netip.Addr) []byte {
		w.from = other
		return w.ip(unix.IPPROTO_ICMPV6, w.discovery(neighbourSolicitation, w.to))
	}},
	{"an honest advertisement", onlyIPv6, everyone, func(w wire, _ netip.Addr) []byte {
		return w.ip(unix.IPPROTO_ICMPV6, w.discovery(neighbourAdvertisement, w.from))
	}},
	{"an advertisement of another's address", onlyIPv6, exemptPods, func(w wire, other netip.Addr) []byte {
		return w.ip(unix.IPPROTO_ICMPV6, w.discovery(neighbourAdvertisement, other))
	}},
	{"that behind an extension header", onlyIPv6, exemptPods, func(w wire, other netip.Addr) []byte {
		return w.ip(unix.IPPROTO_DSTOPTS, padding(unix.IPPROTO_ICMPV6), w.discovery(neighbourAdvertisement, other))
	}},
	{"a router advertisement", onlyIPv6, exemptPods, func(w wire, other netip.Addr) []byte {
		return w.ip(unix.IPPROTO_ICMPV6, w.discovery(routerAdvertisement, other))
	}},
	{"a redirect", onlyIPv6, exemptPods, func(w wire, other netip.Addr) []byte {
		return w.ip(unix.IPPROTO_ICMPV6, w.discovery(redirect, other))
	}},
	{"data from no address", onlyIPv6, exemptPods, func(w wire, _ netip.Addr) []byte { return w.sentFrom(netip.IPv6Unspecified()).datagram(9) }},
}

var onlyIPv4, onlyIPv6 = []lab.Family{lab.IPv4}, []lab.Family{lab.IPv6}

// No policy is in force, so every drop is the guard's. The bare pod shows that
// each frame would otherwise arrive.
func TestSourceGuard(t *testing.T) {
	onEachSite(t, func(t *testing.T, s *site) {
		var next namespace = s.Node
		if s.Options.Bridged {
			next = s.open
		}
		counted := func() float64 {
			count, err := s.Agent.Metric(t.Context(), "picket_agent_forged_frames_total")
			lab.Must(t, err)
			return count
		}
		trial, before, drops := newTrial(t), counted(), 0.0
		for _, c := range guardCases {
			for _, family := range c.families {
				for sender, arrives := range map[*lab.Pod]bool{
					s.bare:    true,
					s.gateway: c.passes >= exemptPods,
					s.client:  c.passes == everyone || c.passes == exemptAndRoutedPods && !s.Options.Bridged,
				} {
					w := wireBetween(t, sender, s.open, family)
					trial.want(fmt.Sprintf("%s, %s, from %s", c.name, family, sender), w.mark, next, arrives)
					trial.send(sender, c.frame(w, s.unusedAddr(family)))
					if !arrives {
						drops++
					}
				}
			}
		}
		trial.check()
		if got := counted() - before; got != drops {
			t.Errorf("%v forged frames were counted, want %v", got, drops)
		}
	})
}

// unusedAddr is what most frames forge, so that those that pass disturb no pod.
func (s *site) unusedAddr(family lab.Family) netip.Addr {
	bytes := s.PodCIDR(family).Addr().AsSlice()
	bytes[len(bytes)-1] = 200
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

func TestAPodCannotJoinItsNeighboursConnection(t *testing.T) {
	onEachSite(t, func(t *testing.T, s *site) {
		enforce(t, serversIngress, toServer(s, s, lab.UDP)...)
		for _, family := range lab.Families {
			// The frames have one mark, and so one source port.
			own, trial := wireBetween(t, s.client, s.server, family), newTrial(t)
			trial.want("the client's own packet", own.mark, s.server, true)
			trial.send(s.client, own.datagram(80))
			trial.check()

			for _, sender := range []*lab.Pod{s.open, s.bare} {
				forged, trial := wireBetween(t, sender, s.server, family), newTrial(t)
				forged.from, forged.mark = own.from, own.mark
				trial.want(fmt.Sprintf("its %s copy from %s", family, sender), own.mark, s.server, sender == s.bare)
				trial.send(sender, forged.datagram(80))
				trial.check()
			}
		}
	})
}

// What an exempt pod carries is judged as its source's, so the exemption opens no pod.
func TestAnExemptPodIsUnderPolicy(t *testing.T) {
	onEachSite(t, func(t *testing.T, s *site) {
		enforce(t, "podSelector: {matchLabels: {app: server}}, ingress: [{from: [{ipBlock: {cidr: 198.51.100.0/24}}]}]",
			lab.Probe{From: s.gateway, To: s.server, Port: 80, Want: lab.Dropped})
		trial := newTrial(t)
		for source, arrives := range map[string]bool{"198.51.100.9": true, "203.0.113.9": false} {
			w := wireBetween(t, s.gateway, s.server, lab.IPv4).sentFrom(netip.MustParseAddr(source))
			trial.want("a packet from "+source, w.mark, s.server, arrives)
			trial.send(s.gateway, w.datagram(80))
		}
		trial.check()
	})
}
