// Package hostnet reads the node's interfaces, and the pods' ends of its veths.
// It never enters a pod's namespace, which would take CAP_SYS_ADMIN.
package hostnet

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Veth is a pair with one end on the node and one in another namespace.
type Veth struct {
	// Index and Name are those of the node's end.
	Index int    `json:"index"`
	Name  string `json:"name"`
	// Bridged means that the node's end is a bridge's port.
	Bridged bool `json:"bridged,omitempty"`
	// MAC and LinkLocal are the other end's.
	MAC       [6]byte      `json:"mac"`
	LinkLocal []netip.Addr `json:"linkLocal,omitempty"`
}

// Found is a Veth, and what tells whose it is.
type Found struct {
	Veth
	// Namespace is the node's number for the other end's namespace.
	Namespace int
	// Addresses are the other end's, besides the link-local ones.
	Addresses []netip.Addr
}

// Inspect describes the veth whose end on the node has an index.
func Inspect(index int) (Found, error) {
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return Found{}, fmt.Errorf("interface %d: %w", index, err)
	}
	if !leavesNode(link) {
		return Found{}, fmt.Errorf("interface %s is not a veth into another network namespace", link.Attrs().Name)
	}
	return describe(link)
}

// Veths describes the node's veths, except those that are to be skipped.
func Veths(skip map[int]bool) ([]Found, error) {
	links, err := netlinksafe.LinkList()
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	var all []Found
	for _, link := range links {
		if !leavesNode(link) || skip[link.Attrs().Index] {
			continue
		}
		found, err := describe(link)
		// These mean that the pod went away meanwhile.
		if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EINVAL) {
			continue
		} else if err != nil {
			return nil, err
		}
		all = append(all, found)
	}
	return all, nil
}

// Exists reports whether the node still has a veth's end.
func (v *Veth) Exists() (bool, error) {
	link, err := netlink.LinkByIndex(v.Index)
	if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
		return false, nil
	}
	return err == nil && link.Attrs().Name == v.Name, err
}

func leavesNode(link netlink.Link) bool { return link.Type() == "veth" && link.Attrs().NetNsID >= 0 }

func describe(link netlink.Link) (Found, error) {
	attrs := link.Attrs()
	found := Found{Veth: Veth{Index: attrs.Index, Name: attrs.Name}, Namespace: attrs.NetNsID}
	if attrs.MasterIndex != 0 {
		master, err := netlink.LinkByIndex(attrs.MasterIndex)
		if err != nil {
			return found, fmt.Errorf("finding the master of %s: %w", attrs.Name, err)
		}
		found.Bridged = master.Type() == "bridge"
	}
	if err := found.readPeer(attrs.ParentIndex); err != nil {
		return found, fmt.Errorf("reading the other end of %s: %w", attrs.Name, err)
	}
	// The kernel adds this one when the link comes up, which may be later.
	if derived := linkLocalOf(found.MAC); !slices.Contains(found.LinkLocal, derived) {
		found.LinkLocal = append(found.LinkLocal, derived)
	}
	return found, nil
}

// readPeer asks about another namespace by its number, which the netlink library
// has no call for, and which the kernel honours only in strict mode.
func (f *Found) readPeer(index int) error {
	socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer socket.Close()
	if err := unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
		return err
	}
	// One handle numbers the requests, so that the first's acknowledgement does not end the second.
	sockets := map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
	ask := func(kind, flags int, header nl.NetlinkRequestData, namespaceAttribute int, answer uint16) ([][]byte, error) {
		request := nl.NewNetlinkRequest(kind, flags)
		request.Sockets = sockets
		request.AddData(header)
		request.AddData(nl.NewRtAttr(namespaceAttribute, nl.Uint32Attr(uint32(f.Namespace))))
		return request.Execute(unix.NETLINK_ROUTE, answer)
	}

	linkHeader := nl.NewIfInfomsg(unix.AF_UNSPEC)
	linkHeader.Index = int32(index)
	messages, err := ask(unix.RTM_GETLINK, unix.NLM_F_ACK, linkHeader, unix.IFLA_TARGET_NETNSID, unix.RTM_NEWLINK)
	if err != nil {
		return err
	}
	for _, message := range messages {
		peer, err := netlink.LinkDeserialize(nil, message)
		if err != nil {
			return err
		}
		copy(f.MAC[:], peer.Attrs().HardwareAddr)
	}

	addressHeader := nl.NewIfAddrmsg(unix.AF_UNSPEC)
	addressHeader.Index = uint32(index)
	messages, err = ask(unix.RTM_GETADDR, unix.NLM_F_DUMP, addressHeader, unix.IFA_TARGET_NETNSID, unix.RTM_NEWADDR)
	// The dump is marked as interrupted when a link-local address arrives.
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return err
	}
	for _, message := range messages {
		attributes, err := nl.ParseRouteAttrAsMap(message[unix.SizeofIfAddrmsg:])
		if err != nil {
			return err
		}
		own, hasPeer := attributes[unix.IFA_LOCAL]
		if !hasPeer {
			own = attributes[unix.IFA_ADDRESS]
		}
		if addr, ok := netip.AddrFromSlice(own.Value); ok && addr.Is6() && addr.IsLinkLocalUnicast() {
			f.LinkLocal = append(f.LinkLocal, addr)
		} else if ok {
			f.Addresses = append(f.Addresses, addr)
		}
	}
	return nil
}

// linkLocalOf returns the modified EUI-64 address of RFC 4291.
func linkLocalOf(mac [6]byte) netip.Addr {
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]})
}
