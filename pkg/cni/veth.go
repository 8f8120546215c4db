package cni

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"

	"picket.dev/picket/pkg/cniapi"
)

// hostVethName derives the name from the sandbox, so that DEL needs neither
// saved state nor the pod's namespace. Network managers ignore "veth" names.
func hostVethName(containerID, ifName string) string {
	sum := sha256.Sum256([]byte(containerID + "/" + ifName))
	return "veth" + hex.EncodeToString(sum[:])[:11]
}

// vethAlias marks the veths of a network, for GC.
func vethAlias(network string) string {
	return fmt.Sprintf("picket-cni %.240s", network)
}

// addVeth makes the pair, with both ends down.
func addVeth(box *sandbox, hostName, podName string, mtu int, podMAC net.HardwareAddr) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = hostName, mtu
	// udev replaces an address that the kernel chose, but not one that was set.
	attrs.HardwareAddr = randomMAC()
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = podName, podMAC, netlink.NsFd(box.podNS)
	if err := box.node.LinkAdd(veth); err != nil {
		return fmt.Errorf("making %s in the pod and its peer %s: %w", podName, hostName, err)
	}
	return nil
}

func deleteVeth(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err != nil && !isNotFound(err) {
		return fmt.Errorf("deleting %s: %w", name, err)
	}
	return nil
}

func deleteStaleVeths(network string, valid []cniapi.Interface) error {
	keep := make(map[string]bool, len(valid))
	for _, id := range valid {
		keep[hostVethName(id.ContainerID, id.IfName)] = true
	}
	links, err := netlinksafe.LinkList()
	if err != nil {
		return fmt.Errorf("listing interfaces: %w", err)
	}
	for _, link := range links {
		if attrs := link.Attrs(); attrs.Alias == vethAlias(network) && !keep[attrs.Name] {
			if err := deleteVeth(attrs.Name); err != nil {
				return err
			}
		}
	}
	return nil
}

// awaitCarrier waits for the kernel's deferred handling of a link that has come
// up. Until then it drops packets, and a container's first one would be lost.
func awaitCarrier(ctx context.Context, handle *netlink.Handle, name string) error {
	for {
		link, err := handle.LinkByName(name)
		if err != nil || link.Attrs().OperState == netlink.OperUp {
			return err
		}
		select {
		case <-ctx.Done():
			return types.NewError(types.ErrTryAgainLater, "timed out waiting for "+name+" to come up", "")
		case <-time.After(time.Millisecond):
		}
	}
}
