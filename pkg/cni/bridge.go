package cni

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"picket.dev/picket/pkg/bridgefilter"
)

// filterBridgeOf sends the traffic of the bridge that a veth is on, if it is on
// one, through netfilter.
func filterBridgeOf(node *netlink.Handle, hostIndex int) error {
	if hostIndex == 0 {
		return nil
	}
	veth, err := node.LinkByIndex(hostIndex)
	if err != nil || veth.Attrs().MasterIndex == 0 {
		return err
	}
	master, err := node.LinkByIndex(veth.Attrs().MasterIndex)
	if err != nil || master.Type() != "bridge" {
		return err
	}
	return bridgefilter.Enable(master)
}

// ensureBridge returns the bridge, up. Pods that start together race to make it.
func ensureBridge(name string, mtu int) (netlink.Link, error) {
	bridge, err := netlink.LinkByName(name)
	if isNotFound(err) {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU = name, mtu
		// Left to itself, a bridge takes a port's address and changes it as
		// pods come and go, which cuts the others off from their gateway.
		attrs.HardwareAddr = randomMAC()
		if err := ignoreExists(netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs})); err != nil {
			return nil, fmt.Errorf("making bridge %s: %w", name, err)
		}
		bridge, err = netlink.LinkByName(name)
	}
	if err != nil {
		return nil, fmt.Errorf("finding bridge %s: %w", name, err)
	}
	if bridge.Type() != "bridge" {
		return nil, invalidConfig(fmt.Sprintf("%s is a %s, not a bridge", name, bridge.Type()))
	}
	if bridge.Attrs().Flags&net.FlagUp != 0 {
		return bridge, nil
	}
	// A tentative link-local address would delay the node's first neighbour
	// solicitations by a second. The file is absent on a node without IPv6.
	if err := setSysctl("ipv6/conf/"+name+"/accept_dad", "0"); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	return bridge, netlink.LinkSetUp(bridge)
}

// becomeGateway gives the bridge the gateway addresses and makes the node forward.
func becomeGateway(bridge netlink.Link, ips []*current.IPConfig) error {
	for _, ip := range ips {
		if ip.Gateway == nil {
			continue
		}
		gateway := net.IPNet{IP: ip.Gateway, Mask: ip.Address.Mask}
		if err := ignoreExists(netlink.AddrAdd(bridge, usableAtOnce(gateway))); err != nil {
			return fmt.Errorf("adding gateway %s to %s: %w", &gateway, bridge.Attrs().Name, err)
		}
		forwarding := "ipv4/ip_forward"
		if ip.Gateway.To4() == nil {
			forwarding = "ipv6/conf/all/forwarding"
		}
		if err := setSysctl(forwarding, "1"); err != nil {
			return err
		}
	}
	return nil
}

// setSysctl writes only a change: writing "all" overwrites every interface's value.
func setSysctl(name, value string) error {
	path := "/proc/sys/net/" + name
	if old, err := os.ReadFile(path); err != nil || string(old) == value+"\n" {
		return err
	}
	return os.WriteFile(path, []byte(value), 0)
}

// usableAtOnce skips duplicate address detection, which IPAM makes needless.
func usableAtOnce(address net.IPNet) *netlink.Addr {
	return &netlink.Addr{IPNet: &address, Flags: unix.IFA_F_NODAD}
}

func randomMAC() net.HardwareAddr {
	mac := make(net.HardwareAddr, 6)
	rand.Read(mac)
	mac[0] = mac[0]&^1 | 2 // Unicast, locally administered.
	return mac
}

func ignoreExists(err error) error {
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

func isNotFound(err error) bool {
	_, ok := errors.AsType[netlink.LinkNotFoundError](err)
	return ok || errors.Is(err, unix.ENODEV)
}
