package cni

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"picket.dev/picket/pkg/cniapi"
)

// sandbox is a pod's network namespace, with netlink sockets on both sides.
type sandbox struct {
	podArgs
	podNS, nodeNS netns.NsHandle
	pod, node     *netlink.Handle
}

func openSandbox(args *skel.CmdArgs) (*sandbox, error) {
	pod, err := parsePodArgs(args.Args)
	if err != nil {
		return nil, err
	}
	box := &sandbox{podArgs: pod, podNS: netns.None(), nodeNS: netns.None(), pod: &netlink.Handle{}, node: &netlink.Handle{}}
	if err := box.open(args.Netns); err != nil {
		box.close()
		return nil, types.NewError(types.ErrInvalidNetNS, fmt.Sprintf("cannot use network namespace %q", args.Netns), err.Error())
	}
	return box, nil
}

func (s *sandbox) open(path string) (err error) {
	if s.nodeNS, err = netns.Get(); err != nil {
		return err
	}
	if s.podNS, err = netns.GetFromPath(path); err != nil {
		return err
	}
	if s.podNS.Equal(s.nodeNS) {
		return errors.New("it is the node's own")
	}
	pod, err := netlink.NewHandleAt(s.podNS, unix.NETLINK_ROUTE)
	if err == nil {
		s.pod = pod
	}
	return err
}

func (s *sandbox) close() {
	s.pod.Close()
	s.podNS.Close()
	s.nodeNS.Close()
}

// hostIndex returns the index of the node's end of a pod's veth, or 0 if the
// interface is something else.
func (s *sandbox) hostIndex(ifName string) (int, error) {
	link, err := s.pod.LinkByName(ifName)
	if err != nil {
		return 0, fmt.Errorf("finding %s in the pod: %w", ifName, err)
	}
	attrs := link.Attrs()
	if link.Type() != "veth" || attrs.NetNsID < 0 {
		return 0, nil
	}
	// An index means nothing without its namespace: the peer may be in a third one.
	nodeID, err := s.pod.GetNetNsIdByFd(int(s.nodeNS))
	if err != nil {
		return 0, fmt.Errorf("finding the peer of %s: %w", ifName, err)
	}
	if attrs.NetNsID != nodeID {
		return 0, nil
	}
	return attrs.ParentIndex, nil
}

// attachments describes the pod's interfaces in a result to the agent. There
// are none for a sandbox that is not a Kubernetes pod.
func (c *call) attachments(box *sandbox, result *current.Result) ([]cniapi.Attachment, error) {
	if !box.isKubernetes() {
		c.log.Debug("Passing a sandbox that is not a Kubernetes pod")
		return nil, nil
	}
	interfaces, err := podInterfaces(result, c.args.IfName)
	if err != nil {
		return nil, invalidConfig(err.Error())
	}
	var attachments []cniapi.Attachment
	for _, iface := range interfaces {
		index, err := box.hostIndex(iface.name)
		if err != nil {
			return nil, err
		}
		attachments = append(attachments, cniapi.Attachment{
			Interface:    cniapi.Interface{ContainerID: c.args.ContainerID, IfName: iface.name},
			Network:      c.conf.Name,
			PodNamespace: box.namespace,
			PodName:      box.name,
			PodUID:       box.uid,
			HostIndex:    index,
			IPs:          iface.ips,
		})
	}
	return attachments, nil
}

type podInterface struct {
	name string
	ips  []netip.Addr
}

// podInterfaces groups a result's addresses by the pod's interface that has
// them. An address that names no interface is on the primary one.
func podInterfaces(result *current.Result, primary string) ([]podInterface, error) {
	var interfaces []podInterface
	for _, config := range result.IPs {
		ip, ok := netip.AddrFromSlice(config.Address.IP)
		if !ok {
			return nil, errors.New("an entry of the result's ips has no address")
		}
		ip = ip.Unmap()
		name := primary
		if config.Interface != nil && *config.Interface >= 0 {
			if *config.Interface >= len(result.Interfaces) {
				return nil, fmt.Errorf("address %s is on interface %d, which the result does not list", ip, *config.Interface)
			}
			iface := result.Interfaces[*config.Interface]
			if iface.Sandbox == "" && iface.Name != primary {
				continue // The node's.
			}
			name = iface.Name
		}
		if ip.IsLoopback() {
			continue
		}
		i := slices.IndexFunc(interfaces, func(p podInterface) bool { return p.name == name })
		if i < 0 {
			i, interfaces = len(interfaces), append(interfaces, podInterface{name: name})
		}
		interfaces[i].ips = append(interfaces[i].ips, ip)
	}
	if len(interfaces) == 0 {
		return nil, errors.New("the result gives the pod no address")
	}
	return interfaces, nil
}
