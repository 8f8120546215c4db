package octavia

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/listeners"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/loadbalancers"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/pools"
)

func addrs(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

func TestGoals(t *testing.T) {
	serve := func(nodes ...Backend) Goal {
		return Serve(Frontend{Name: "new", Port: 443, NodePort: 1, Nodes: nodes})
	}
	a, b := Backend{"a", addrs("10.0.0.1")}, Backend{"b", addrs("10.0.0.2")}
	for name, c := range map[string]struct {
		edit func(*state)
		goal Goal
		want string
	}{
		"in step":                     {goal: serve(b, a), want: "[] <nil>"},
		"a node stays on its network": {goal: serve(a, Backend{"b", addrs("192.168.0.2", "10.0.0.2")}), want: "[] <nil>"},
		"two nodes with one address":  {goal: serve(a, b, Backend{"heir", b.Addrs}), want: "[] <nil>"},
		"the VIP's family":            {goal: serve(a, b, Backend{"c", addrs("fd00::3", "10.0.0.3")}), want: "[port 443: add c (10.0.0.3:1)] <nil>"},
		"no node":                     {goal: serve(), want: "[] port 443: left alone"},
		"no node in the VIP's family": {goal: serve(Backend{"c", addrs("fd00::3")}), want: "[] port 443: left alone"},
		"another spelling": {
			func(s *state) { s.pools[0].Members[1].Address = "FD00:0::2" }, serve(a, Backend{"b", addrs("fd00::2")}), "[] <nil>"},
		"only a disabled member would stay": {
			func(s *state) { s.pools[0].Members[0].AdminStateUp = false }, serve(a), "[] port 443: left alone"},
		"a failed member": {
			func(s *state) { s.pools[0].Members[0].ProvisioningStatus = "ERROR" }, serve(a, b), "10.0.0.1:1 is in state ERROR"},
		"a listener that ends TLS": {
			func(s *state) { s.listeners[0].Protocol = "TERMINATED_HTTPS" }, serve(a), "[] port 443: left alone, because its listener ends TLS"},
		"a UDP listener on the port": {
			func(s *state) { s.listeners[0].Protocol = "UDP" }, serve(a), "[port 443: create listener new"},
		"a run that stopped before the monitor": {
			func(s *state) { s.pools[0].Name = "new" }, serve(a, b), "[port 443: create health monitor new] <nil>"},
		"two ports on one pool": {
			func(s *state) {
				s.listeners = append(s.listeners, listeners.Listener{ProtocolPort: 80, DefaultPoolID: "p"})
			},
			Serve(Frontend{Port: 80, Nodes: []Backend{a}}, Frontend{Port: 443, Nodes: []Backend{b}}), "[] ports 80 and 443 share pool p"},

		"exclude a member":   {goal: Exclude(a.Addrs), want: "[pool p: remove 10.0.0.1:1] <nil>"},
		"exclude a stranger": {goal: Exclude(addrs("10.0.0.9")), want: "[] <nil>"},
		"exclude the last that has a weight": {
			func(s *state) { s.pools[0].Members[1].Weight = 0 }, Exclude(a.Addrs), "[] the node is the last that serves pool p"},
	} {
		s := &state{
			LoadBalancer: loadbalancers.LoadBalancer{VipAddress: "10.0.0.100"},
			listeners:    []listeners.Listener{{Protocol: "TCP", ProtocolPort: 443, DefaultPoolID: "p"}},
			pools: []pools.Pool{{ID: "p", Members: []pools.Member{
				{Address: "10.0.0.1", ProtocolPort: 1, AdminStateUp: true, Weight: 1},
				{Address: "10.0.0.2", ProtocolPort: 1, AdminStateUp: true, Weight: 1},
			}}},
		}
		if c.edit != nil {
			c.edit(s)
		}
		changes, err := c.goal(s)
		var summaries []string
		for _, change := range changes {
			summaries = append(summaries, change.summary)
		}
		if got := fmt.Sprint(summaries, " ", err); !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
