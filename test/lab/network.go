package lab

import (
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Family is an IP version. The zero value is IPv4.
type Family int

const (
	IPv4 Family = iota
	IPv6
)

// Families lists both families.
var Families = []Family{IPv4, IPv6}

func (f Family) String() string { return [...]string{"IPv4", "IPv6"}[f] }

// FamilyOf returns the family of an address.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// addrPair is indexed by Family. A missing address is the zero Addr.
type addrPair [2]netip.Addr

func pairOf(addrs []netip.Addr) (pair addrPair) {
	for _, addr := range addrs {
		pair[FamilyOf(addr)] = addr
	}
	return pair
}

const (
	clusterCIDRs = "10.244.0.0/16,fd00:244::/48"
	serviceCIDRs = "10.96.0.0/16,fd00:96::/112"
	apiServiceIP = "10.96.0.1"

	// A host's number ends its addresses. Node i has the number firstNode-1+i.
	controlNumber = 1
	outsideNumber = 2
	firstNode     = 11
	maxNodes      = 200

	switchName = "switch"
	uplinkName = "eth0"
)

// OutsideRanges hold the addresses at which the outside host answers.
var OutsideRanges = []netip.Prefix{
	netip.MustParsePrefix("198.51.100.0/24"),
	netip.MustParsePrefix("203.0.113.0/24"),
	netip.MustParsePrefix("2001:db8::/32"),
}

func hostAddrs(number int) addrPair {
	return addrPair{
		netip.MustParseAddr(fmt.Sprintf("172.30.0.%d", number)),
		netip.MustParseAddr(fmt.Sprintf("fd00:30::%d", number)),
	}
}

func podCIDR(node int, f Family) netip.Prefix {
	return netip.MustParsePrefix(fmt.Sprintf([...]string{"10.244.%d.0/24", "fd00:244:0:%d::/64"}[f], node))
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func (l *Lab) startSwitch() (err error) {
	if l.fabric, err = createNetns(switchName, l.prober); err != nil {
		return err
	}
	l.onClose(l.fabric.close)
	return l.fabric.Do(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.Flags = switchName, net.FlagUp
		return netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)})
	})
}

// plugIn connects a host to the switch and routes each node's pods to it.
func (l *Lab) plugIn(h *Host, number int) error {
	err := l.fabric.Do(func() error {
		bridge, err := netlink.LinkByName(switchName)
		if err != nil {
			return err
		}
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.Flags, attrs.MasterIndex = fmt.Sprint("port", number), net.FlagUp, bridge.Attrs().Index
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerNamespace = uplinkName, netlink.NsPid(h.Pid())
		return netlink.LinkAdd(veth)
	})
	if err != nil {
		return err
	}
	return h.Do(func() error {
		uplink, err := netlink.LinkByName(uplinkName)
		if err != nil {
			return err
		}
		if err := netlink.LinkSetUp(uplink); err != nil {
			return err
		}
		for _, f := range Families {
			subnet := netip.PrefixFrom(h.Addr(f), [...]int{24, 64}[f])
			if err := netlink.AddrAdd(uplink, &netlink.Addr{IPNet: ipNet(subnet), Flags: unix.IFA_F_NODAD}); err != nil {
				return err
			}
			for dst, via := range l.routes(number, f) {
				if err := netlink.RouteAdd(&netlink.Route{Dst: ipNet(dst), Gw: hostAddrs(via)[f].AsSlice()}); err != nil {
					return fmt.Errorf("route to %s: %w", dst, err)
				}
			}
		}
		return nil
	})
}

// makeBridge makes a bridged node's bridge, as its pods' gateway. With isGateway
// the bridge plugin would, but it then sets the bridge's MAC on every ADD. That
// empties the neighbour table, and now and then loses another pod's packet.
func (n *Node) makeBridge() error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Flags, attrs.HardwareAddr = BridgeName, net.FlagUp, net.HardwareAddr{2, 0, 0, 0, 0, byte(n.index)}
	bridge := &netlink.Bridge{LinkAttrs: attrs}
	if err := netlink.LinkAdd(bridge); err != nil {
		return err
	}
	for _, f := range Families {
		pods := n.PodCIDR(f)
		gateway := netip.PrefixFrom(pods.Addr().Next(), pods.Bits())
		if err := netlink.AddrAdd(bridge, &netlink.Addr{IPNet: ipNet(gateway), Flags: unix.IFA_F_NODAD}); err != nil {
			return err
		}
	}
	return nil
}

// routes maps a host's destinations to the numbers of their gateways. Default
// routes end at the outside host, which forwards nothing.
func (l *Lab) routes(number int, f Family) map[netip.Prefix]int {
	routes := map[netip.Prefix]int{}
	if number != outsideNumber {
		routes[netip.PrefixFrom(hostAddrs(number)[f], 0).Masked()] = outsideNumber
	}
	for i := range l.options.Nodes {
		if firstNode+i != number {
			routes[podCIDR(i+1, f)] = firstNode + i
		}
	}
	return routes
}

// Outside is the host that stands for the world beyond the cluster. It owns
// every address of OutsideRanges. As an Endpoint it is 198.51.100.1 and 2001:db8::1.
type Outside struct {
	*Host
	at addrPair
}

func (l *Lab) startOutside() error {
	h, err := l.startHost("outside", outsideNumber)
	if err != nil {
		return err
	}
	l.Outside = (&Outside{Host: h}).At("198.51.100.1", "2001:db8::1")
	return h.Do(func() error {
		lo, err := netlink.LinkByName("lo")
		if err != nil {
			return err
		}
		for _, prefix := range OutsideRanges {
			route := &netlink.Route{Dst: ipNet(prefix), LinkIndex: lo.Attrs().Index,
				Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST}
			if err := netlink.RouteAdd(route); err != nil {
				return fmt.Errorf("claim %s: %w", prefix, err)
			}
		}
		return writeSysctls(map[string]string{"net/ipv6/ip_nonlocal_bind": "1"})
	})
}

// At returns the outside host under other addresses of OutsideRanges, at most
// one of each family. It panics on a malformed address.
func (o *Outside) At(addrs ...string) *Outside {
	return &Outside{Host: o.Host, at: pairOf(Addrs(addrs...))}
}

// Addr returns the address from and to which probes go.
func (o *Outside) Addr(f Family) netip.Addr { return o.at[f] }

func (o *Outside) String() string { return "outside(" + strings.Join(o.at.strings(), ",") + ")" }

func (p addrPair) strings() (all []string) {
	for _, addr := range p {
		if addr.IsValid() {
			all = append(all, addr.String())
		}
	}
	return all
}

// Addrs parses literal addresses. It panics on a malformed one.
func Addrs(literals ...string) []netip.Addr {
	addrs := make([]netip.Addr, len(literals))
	for i, s := range literals {
		addrs[i] = netip.MustParseAddr(s)
	}
	return addrs
}
