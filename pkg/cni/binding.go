package cni

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"picket.dev/picket/pkg/bridgefilter"
)

// podInterfaceIndex is the pod's place in a result: after the bridge and the veth.
const podInterfaceIndex = 2

// bind wires the pod to the bridge. The node's end of the veth stays down until
// the pod is enforced. A failure leaves only the bridge, which pods share.
func (c *call) bind(ctx context.Context, box *sandbox) (_ *current.Result, err error) {
	if c.conf.IPAM.Type == "" {
		return nil, invalidConfig(`"bridge" needs "ipam" with a "type"`)
	}
	mac, err := podMAC(cmp.Or(c.conf.RuntimeConfig.MAC, box.mac))
	if err != nil {
		return nil, err
	}
	if err := bridgefilter.Require(); err != nil {
		return nil, err
	}
	bridge, err := ensureBridge(c.conf.Bridge, c.conf.MTU)
	if err != nil {
		return nil, err
	}
	// This comes before IPAM, so that a repeated ADD fails with nothing to undo
	// and the first one's work stands.
	hostName := hostVethName(c.args.ContainerID, c.args.IfName)
	mtu := cmp.Or(c.conf.MTU, bridge.Attrs().MTU)
	if err := addVeth(box, hostName, c.args.IfName, mtu, mac); err != nil {
		return nil, err
	}
	enforced := false
	defer func() {
		if err == nil {
			return
		}
		c.undo(func(context.Context) error { return deleteVeth(hostName) })
		if enforced {
			c.undo(func(ctx context.Context) error { return c.release(ctx, c.args.IfName) })
		}
		c.undo(func(ctx context.Context) error { return c.tellIPAM(ctx, "DEL") })
	}()

	host, err := c.plugIn(hostName, bridge)
	if err != nil {
		return nil, fmt.Errorf("putting %s on %s: %w", hostName, c.conf.Bridge, err)
	}
	result, err := c.allocate(ctx)
	if err != nil {
		return nil, err
	}
	if len(result.IPs) == 0 {
		return nil, invalidConfig("IPAM plugin " + c.conf.IPAM.Type + " returned no address")
	}
	result.Interfaces = []*current.Interface{
		{Name: c.conf.Bridge, Mac: bridge.Attrs().HardwareAddr.String()},
		{Name: hostName, Mac: host.Attrs().HardwareAddr.String(), Mtu: mtu},
		podInterfaceIndex: {Name: c.args.IfName, Mac: mac.String(), Mtu: mtu, Sandbox: c.args.Netns},
	}
	for _, ip := range result.IPs {
		ip.Interface = current.Int(podInterfaceIndex)
	}
	if !c.conf.DNS.IsEmpty() {
		result.DNS = c.conf.DNS
	}
	if c.conf.IsGateway {
		addDefaultRoutes(result)
		if err := becomeGateway(bridge, result.IPs); err != nil {
			return nil, err
		}
	}
	if err := c.configurePod(box, result); err != nil {
		return nil, fmt.Errorf("configuring %s in the pod: %w", c.args.IfName, err)
	}

	if err := c.enforce(ctx, box, result); err != nil {
		return nil, err
	}
	enforced = true
	if err := netlink.LinkSetUp(host); err != nil {
		return nil, fmt.Errorf("bringing %s up: %w", hostName, err)
	}
	return result, errors.Join(awaitCarrier(ctx, box.node, hostName), awaitCarrier(ctx, box.pod, c.args.IfName))
}

func podMAC(requested string) (net.HardwareAddr, error) {
	if requested == "" {
		return randomMAC(), nil
	}
	mac, err := net.ParseMAC(requested)
	if err != nil || len(mac) != 6 || mac[0]&1 != 0 {
		return nil, invalidConfig(fmt.Sprintf("mac %q is not a unicast Ethernet address", requested))
	}
	return mac, nil
}

// plugIn makes the node's end of the veth a port of the bridge.
func (c *call) plugIn(hostName string, bridge netlink.Link) (netlink.Link, error) {
	host, err := netlink.LinkByName(hostName)
	if err != nil {
		return nil, err
	}
	if err := netlink.LinkSetAlias(host, vethAlias(c.conf.Name)); err != nil {
		return nil, err
	}
	if err := netlink.LinkSetMaster(host, bridge); err != nil {
		return nil, err
	}
	return host, netlink.LinkSetHairpin(host, c.conf.HairpinMode)
}

// addDefaultRoutes routes through the gateway each family for which IPAM gave no routes.
func addDefaultRoutes(result *current.Result) {
	for _, ip := range result.IPs {
		inFamily := func(route *types.Route) bool { return isIPv6(route.Dst.IP) == isIPv6(ip.Gateway) }
		if ip.Gateway == nil || slices.ContainsFunc(result.Routes, inFamily) {
			continue
		}
		size := net.IPv4len
		if isIPv6(ip.Gateway) {
			size = net.IPv6len
		}
		everywhere := net.IPNet{IP: make(net.IP, size), Mask: make(net.IPMask, size)}
		result.Routes = append(result.Routes, &types.Route{Dst: everywhere, GW: ip.Gateway})
	}
}

// configurePod applies a result to the pod's end. The library's ConfigureIface
// would wait seconds for address detection on a link that has no carrier yet.
func (c *call) configurePod(box *sandbox, result *current.Result) error {
	link, err := box.pod.LinkByName(c.args.IfName)
	if err != nil {
		return err
	}
	var addresses []net.IPNet
	for _, ip := range result.IPs {
		addresses = append(addresses, ip.Address)
	}
	if slices.ContainsFunc(addresses, func(a net.IPNet) bool { return isIPv6(a.IP) }) {
		err := ns.WithNetNSPath(c.args.Netns, func(ns.NetNS) error {
			return setSysctl("ipv6/conf/"+c.args.IfName+"/disable_ipv6", "0")
		})
		if err != nil {
			return err
		}
		// The kernel would add it only with the carrier: too late for the agent to see.
		addresses = append(addresses, linkLocal(link.Attrs().HardwareAddr))
	}
	if err := box.pod.LinkSetUp(link); err != nil {
		return err
	}
	for _, address := range addresses {
		if err := box.pod.AddrReplace(link, usableAtOnce(address)); err != nil {
			return fmt.Errorf("address %s: %w", &address, err)
		}
	}
	for _, route := range result.Routes {
		if err := box.pod.RouteAddEcmp(kernelRoute(route, link, result.IPs)); err != nil {
			return fmt.Errorf("route to %s: %w", &route.Dst, err)
		}
	}
	return nil
}

// kernelRoute sends a route that names no gateway through its family's.
func kernelRoute(route *types.Route, link netlink.Link, ips []*current.IPConfig) *netlink.Route {
	out := &netlink.Route{
		LinkIndex: link.Attrs().Index, Dst: &route.Dst, Gw: route.GW,
		MTU: route.MTU, AdvMSS: route.AdvMSS, Priority: route.Priority,
	}
	if route.Table != nil {
		out.Table = *route.Table
	}
	if route.Scope != nil {
		out.Scope = netlink.Scope(*route.Scope)
	}
	for _, ip := range ips {
		if out.Gw == nil && out.Scope < netlink.SCOPE_LINK && isIPv6(ip.Address.IP) == isIPv6(route.Dst.IP) {
			out.Gw = ip.Gateway
		}
	}
	return out
}

// linkLocal is the address that the kernel derives from a MAC (RFC 4291, appendix A).
func linkLocal(mac net.HardwareAddr) net.IPNet {
	ip := net.IP{0: 0xfe, 1: 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
	return net.IPNet{IP: ip, Mask: net.CIDRMask(64, 128)}
}

func isIPv6(ip net.IP) bool {
	return ip.To4() == nil
}

// checkBinding compares the pod's wiring with the previous result.
func (c *call) checkBinding(box *sandbox, hostName string) error {
	bridge, err := box.node.LinkByName(c.conf.Bridge)
	if err != nil {
		return fmt.Errorf("bridge %s: %w", c.conf.Bridge, err)
	}
	host, err := box.node.LinkByName(hostName)
	if err != nil {
		return fmt.Errorf("%s: %w", hostName, err)
	}
	if host.Attrs().MasterIndex != bridge.Attrs().Index || host.Attrs().RawFlags&unix.IFF_LOWER_UP == 0 {
		return fmt.Errorf("%s is not up on %s", hostName, c.conf.Bridge)
	}
	interfaces, err := podInterfaces(c.conf.previous, c.args.IfName)
	if err != nil {
		return err
	}
	pod := netlinksafe.Handle{Handle: box.pod}
	for _, iface := range interfaces {
		link, err := pod.LinkByName(iface.name)
		if err != nil {
			return fmt.Errorf("%s: %w", iface.name, err)
		}
		have, err := pod.AddrList(link, netlink.FAMILY_ALL)
		if err != nil {
			return err
		}
		for _, ip := range iface.ips {
			if !slices.ContainsFunc(have, func(a netlink.Addr) bool { return a.IP.Equal(ip.AsSlice()) }) {
				return fmt.Errorf("%s lacks address %s", iface.name, ip)
			}
		}
	}
	for _, route := range c.conf.previous.Routes {
		family := netlink.FAMILY_V4
		if isIPv6(route.Dst.IP) {
			family = netlink.FAMILY_V6
		}
		// Filtering on the unspecified table searches them all.
		have, err := box.pod.RouteListFiltered(family, &netlink.Route{Dst: &route.Dst}, netlink.RT_FILTER_DST|netlink.RT_FILTER_TABLE)
		if err != nil {
			return err
		}
		if len(have) == 0 {
			return fmt.Errorf("the route to %s is missing", &route.Dst)
		}
	}
	return nil
}
