// Package octavia keeps the pools of a cluster's OpenStack load balancer in
// step with its nodes.
package octavia

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/loadbalancers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/pagination"

	"picket.dev/picket/pkg/podinfo"
)

// Balancer is a load balancer of the current project.
type Balancer struct {
	client *gophercloud.ServiceClient
	lb     loadbalancers.LoadBalancer
}

func label(lb loadbalancers.LoadBalancer) string {
	if lb.Name == "" {
		return lb.ID
	}
	return fmt.Sprintf("%q (%s)", lb.Name, lb.ID)
}

func (b *Balancer) String() string { return label(b.lb) }

func parseAddr(text string) netip.Addr {
	addr, _ := podinfo.ParseAddr(text)
	return addr
}

// all reads every page. Octavia's link to the next page drops the query's
// filters, so callers must filter for themselves.
func all[T any](ctx context.Context, pager pagination.Pager, extract func(pagination.Page) ([]T, error)) ([]T, error) {
	var items []T
	err := pager.EachPage(ctx, func(_ context.Context, page pagination.Page) (bool, error) {
		more, err := extract(page)
		items = append(items, more...)
		return true, err
	})
	return items, describe(err)
}

// Find returns the project's load balancer that holds one of the addresses, as
// a VIP or through a floating IP. An ID, if given, chooses among several.
func (c *Cloud) Find(ctx context.Context, addrs []netip.Addr, id string) (*Balancer, error) {
	visible, err := all(ctx, loadbalancers.List(c.octavia, nil), loadbalancers.ExtractLoadBalancers)
	if err != nil {
		return nil, fmt.Errorf("listing load balancers: %w", err)
	}
	ports, err := c.floatingPorts(ctx, addrs)
	if err != nil {
		return nil, fmt.Errorf("listing floating IPs: %w", err)
	}
	var own, foreign []loadbalancers.LoadBalancer
	for _, lb := range visible {
		holds := slices.Contains(addrs, parseAddr(lb.VipAddress)) || slices.Contains(ports, lb.VipPortID) ||
			slices.ContainsFunc(lb.AdditionalVips, func(vip loadbalancers.AdditionalVip) bool { return slices.Contains(addrs, parseAddr(vip.IPAddress)) })
		switch {
		case !holds || id != "" && lb.ID != id:
		case lb.ProjectID == c.project.ID:
			own = append(own, lb)
		default:
			foreign = append(foreign, lb)
		}
	}
	address, project := addrs[0], cmp.Or(c.project.Name, c.project.ID)
	switch {
	case len(own) == 1:
		return &Balancer{c.octavia, own[0]}, nil
	case len(own) > 1:
		var labels []string
		for _, lb := range own {
			labels = append(labels, label(lb))
		}
		return nil, fmt.Errorf("several load balancers hold the API address %s: choose among %s with --load-balancer", address, strings.Join(labels, ", "))
	case len(foreign) > 0:
		return nil, fmt.Errorf("load balancer %s holds the API address %s, but it belongs to project %s, and you are logged in to %s",
			label(foreign[0]), address, foreign[0].ProjectID, project)
	case id != "":
		return nil, fmt.Errorf("project %s has no load balancer with the ID %q that holds the API address %s", project, id, address)
	}
	return nil, fmt.Errorf("no load balancer of project %s holds the API address %s: are these the credentials of this cluster's project?", project, address)
}

// floatingPorts returns the ports that floating IPs with the addresses lead to.
func (c *Cloud) floatingPorts(ctx context.Context, addrs []netip.Addr) ([]string, error) {
	neutron, err := openstack.NewNetworkV2(c.provider, c.endpoints)
	if _, absent := errors.AsType[*gophercloud.ErrEndpointNotFound](err); absent {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var ports []string
	for _, addr := range addrs {
		found, err := all(ctx, floatingips.List(neutron, floatingips.ListOpts{FloatingIP: addr.String()}), floatingips.ExtractFloatingIPs)
		if gophercloud.ResponseCodeIs(err, http.StatusNotFound) {
			return nil, nil // A cloud of provider networks has no floating IPs.
		} else if err != nil {
			return nil, err
		}
		for _, ip := range found {
			if ip.PortID != "" && parseAddr(ip.FloatingIP) == addr {
				ports = append(ports, ip.PortID)
			}
		}
	}
	return ports, nil
}
