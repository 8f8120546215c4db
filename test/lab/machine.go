package lab

import (
	"context"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
)

// AddMachine boots one more node in a lab with kubelets, as far as containerd
// with BusyboxImage. It has no Node and no kubelet until the caller joins it.
func (l *Lab) AddMachine(ctx context.Context) (*Node, error) {
	l.options.Nodes = append(slices.Clone(l.options.Nodes), NodeOptions{})
	n, err := l.startNode(len(l.options.Nodes), NodeOptions{})
	if err != nil {
		return nil, err
	}
	hosts := []*Host{l.Control, l.Outside.Host}
	for _, other := range l.Nodes {
		hosts = append(hosts, other.Host)
	}
	for _, host := range hosts {
		for _, f := range Families {
			err := host.Do(func() error {
				return netlink.RouteAdd(&netlink.Route{Dst: ipNet(n.PodCIDR(f)), Gw: n.Addr(f).AsSlice()})
			})
			if err != nil {
				return nil, fmt.Errorf("route from %s to %s: %w", host, n, err)
			}
		}
	}
	l.Nodes = append(l.Nodes, n)
	if err := n.startContainerd(ctx); err != nil {
		return nil, err
	}
	busybox, err := l.Busybox(ctx)
	if err != nil {
		return nil, err
	}
	return n, l.LoadImage(ctx, BusyboxImage, busybox)
}

// PowerOff ends all that runs on a machine, and takes it out of Nodes.
func (n *Node) PowerOff() {
	n.lifeline.Close()
	n.lab.Nodes = slices.DeleteFunc(slices.Clone(n.lab.Nodes), func(other *Node) bool { return other == n })
}
