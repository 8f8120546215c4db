package lab

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"github.com/containernetworking/cni/libcni"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	netnsDir    = "/run/netns"
	podLinkName = "eth0"
)

// Sandbox is a pod's network namespace, as a container runtime handles it.
type Sandbox struct {
	*Netns
	// Runtime and Chain are what the plugins get. They may be changed before Add.
	Runtime *libcni.RuntimeConf
	Chain   *libcni.NetworkConfigList
	// Result is the outcome of Add.
	Result *types100.Result

	node  *Node
	path  string
	addrs atomic.Pointer[addrPair]
}

// NewSandbox gives the pod a fresh, unwired sandbox, and leaves any earlier one
// as it is. The plugins are told the UID that p.Object has now.
func (p *Pod) NewSandbox() (*Sandbox, error) {
	n, id := p.Node, strings.ToLower(rand.Text())
	chain, err := n.conflist(p.spec.Families)
	if err != nil {
		return nil, err
	}
	ns, err := createNetns(p.String(), n.lab.prober)
	if err != nil {
		return nil, err
	}
	s := &Sandbox{Netns: ns, Chain: chain, node: n, path: filepath.Join(netnsDir, id)}
	n.sandboxes.Store(s, nil)
	s.addrs.Store(new(pairOf(p.spec.Addrs)))
	s.Runtime = &libcni.RuntimeConf{
		ContainerID: id,
		NetNS:       s.path,
		IfName:      podLinkName,
		Args: [][2]string{
			{"IgnoreUnknown", "1"},
			{"K8S_POD_NAMESPACE", p.Namespace},
			{"K8S_POD_NAME", p.Name},
			{"K8S_POD_INFRA_CONTAINER_ID", id},
			{"K8S_POD_UID", string(p.Object.UID)},
		},
		CapabilityArgs: p.capabilityArgs(),
	}
	if err := n.Enter(s.mount); err != nil {
		return nil, fmt.Errorf("mount the sandbox of %s: %w", p, err)
	}
	p.sandbox.Store(s)
	return s, nil
}

func (p *Pod) capabilityArgs() map[string]any {
	args := map[string]any{}
	if len(p.spec.Addrs) > 0 {
		args["ips"] = p.spec.Addrs
	}
	var mappings []map[string]any
	for _, container := range p.Object.Spec.Containers {
		for _, port := range container.Ports {
			if port.HostPort != 0 {
				mappings = append(mappings, map[string]any{"hostPort": port.HostPort, "containerPort": port.ContainerPort,
					"protocol": strings.ToLower(string(port.Protocol)), "hostIP": port.HostIP})
			}
		}
	}
	if mappings != nil {
		args["portMappings"] = mappings
	}
	return args
}

// mount names the namespace on the node. It works from the descriptor, because
// the node's /proc does not show this process.
func (s *Sandbox) mount() error {
	if err := os.WriteFile(s.path, nil, 0o444); err != nil {
		return err
	}
	return withFD(s.file, func(fd int) error {
		tree, err := unix.OpenTree(fd, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
		if err != nil {
			return os.NewSyscallError("open_tree", err)
		}
		defer unix.Close(tree)
		return os.NewSyscallError("move_mount", unix.MoveMount(tree, "", unix.AT_FDCWD, s.path, unix.MOVE_MOUNT_F_EMPTY_PATH))
	})
}

func (s *Sandbox) String() string { return s.name }

func (s *Sandbox) netns() *Netns { return s.Netns }

// Addr returns the address that Add gave, or before that the requested one.
func (s *Sandbox) Addr(f Family) netip.Addr { return s.addrs.Load()[f] }

// Add is CNI ADD, tried once. A plugin's error unwraps to a *types.Error.
func (s *Sandbox) Add(ctx context.Context) error {
	return s.node.Enter(func() error {
		answer, err := s.node.cni.AddNetworkList(ctx, s.Chain, s.Runtime)
		if err != nil {
			return err
		}
		if s.Result, err = types100.NewResultFromResult(answer); err != nil {
			return err
		}
		var addrs []netip.Addr
		for _, ip := range s.Result.IPs {
			addr, _ := netip.AddrFromSlice(ip.Address.IP)
			addrs = append(addrs, addr.Unmap())
		}
		s.addrs.Store(new(pairOf(addrs)))
		for _, addr := range addrs {
			if _, reused := s.node.usedAddrs.Swap(addr, nil); reused {
				s.node.forgetNeighbour(addr)
			}
		}
		return nil
	})
}

// forgetNeighbour makes the node and its pods look a reused address up afresh.
// On a bridge they would send to its last owner for half a minute.
func (n *Node) forgetNeighbour(addr netip.Addr) {
	forget := func(ns *Netns, device string) {
		// This fails where there is no such entry, device or namespace any more.
		_ = ns.Do(func() error {
			link, err := netlink.LinkByName(device)
			if err != nil {
				return err
			}
			return netlink.NeighDel(&netlink.Neigh{LinkIndex: link.Attrs().Index, IP: addr.AsSlice()})
		})
	}
	forget(n.Netns, BridgeName)
	for s := range n.sandboxes.Range {
		forget(s.(*Sandbox).Netns, podLinkName)
	}
}

// Check is CNI CHECK.
func (s *Sandbox) Check(ctx context.Context) error {
	return s.node.Enter(func() error { return s.node.cni.CheckNetworkList(ctx, s.Chain, s.Runtime) })
}

// Del is CNI DEL. It may also follow Close.
func (s *Sandbox) Del(ctx context.Context) error {
	return s.node.Enter(func() error { return s.node.cni.DelNetworkList(ctx, s.Chain, s.Runtime) })
}

// HostLink returns the node's end of the sandbox's veth pair.
func (s *Sandbox) HostLink() (link netlink.Link, err error) {
	err = s.Do(func() (err error) {
		link, err = netlink.LinkByName(s.Runtime.IfName)
		return err
	})
	if err != nil {
		return nil, err
	}
	err = s.node.Do(func() (err error) {
		link, err = netlink.LinkByIndex(link.Attrs().ParentIndex)
		return err
	})
	return link, err
}

// Close destroys the namespace and its servers. Without Del, it is a missed DEL.
func (s *Sandbox) Close() error {
	if s.isClosed() {
		return nil
	}
	s.close()
	s.node.sandboxes.Delete(s)
	return s.node.Enter(func() error {
		return errors.Join(os.NewSyscallError("umount", unix.Unmount(s.path, unix.MNT_DETACH)), os.Remove(s.path))
	})
}

func (s *Sandbox) isClosed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.closed
}
