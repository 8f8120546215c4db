package octavia

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/listeners"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/monitors"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/pools"
)

// Frontend is a port of the load balancer, and the nodes that should be behind it.
type Frontend struct {
	// Name is given to the listener, pool and monitor, if they have to be made.
	Name           string
	Port, NodePort int
	Nodes          []Backend
	// SubnetID is that of new members. The default is their pool's, or else the VIP's.
	SubnetID string
}

// Backend is a node with its addresses, best first.
type Backend struct {
	Name  string
	Addrs []netip.Addr
}

// Serve is the goal that each frontend leads to its nodes and no others.
func Serve(frontends ...Frontend) Goal {
	return func(s *state) (changes []change, err error) {
		users := map[string]int{}
		for _, f := range frontends {
			if pool := s.pool(f.Port); pool != nil {
				if other, shared := users[pool.ID]; shared {
					return nil, fmt.Errorf("ports %d and %d share %s, and need different members", other, f.Port, poolName(pool))
				}
				users[pool.ID] = f.Port
			}
			more, refusal := f.plan(s)
			if changes = append(changes, more...); refusal != nil {
				err = errors.Join(err, fmt.Errorf("port %d: %w", f.Port, refusal))
			}
		}
		return changes, err
	}
}

func (f Frontend) plan(s *state) (changes []change, err error) {
	listener, pool := s.listener(f.Port), s.pool(f.Port)
	if listener != nil && listener.Protocol == string(listeners.ProtocolTerminatedHTTPS) && (pool == nil || !pool.TLSEnabled) {
		return nil, errors.New("left alone, because its listener ends TLS and the nodes expect it")
	}
	add := func(what string, apply func(context.Context, *gophercloud.ServiceClient) error) {
		changes = append(changes, change{fmt.Sprintf("port %d: %s", f.Port, what), apply})
	}
	if listener == nil {
		add("create listener "+f.Name, func(ctx context.Context, client *gophercloud.ServiceClient) error {
			return listeners.Create(ctx, client, listeners.CreateOpts{
				LoadbalancerID: s.ID, Name: f.Name, Protocol: listeners.ProtocolTCP, ProtocolPort: f.Port,
			}).Err
		})
	}
	if pool == nil {
		pool = &pools.Pool{Name: f.Name}
		add("create pool "+f.Name, func(ctx context.Context, client *gophercloud.ServiceClient) error {
			options := pools.CreateOpts{ListenerID: listener.ID, Name: f.Name, Protocol: pools.Protocol(listener.Protocol), LBMethod: pools.LBMethodRoundRobin}
			if s.Provider == "ovn" {
				options.LBMethod = pools.LBMethodSourceIpPort // It has no other.
			}
			return pools.Create(ctx, client, options).Err
		})
	}
	if pool.Name == f.Name && pool.MonitorID == "" {
		add("create health monitor "+f.Name, func(ctx context.Context, client *gophercloud.ServiceClient) error {
			return monitors.Create(ctx, client, monitors.CreateOpts{
				PoolID: pool.ID, Name: f.Name, Type: monitors.TypeTCP, Delay: 5, Timeout: 3, MaxRetries: 1, MaxRetriesDown: 3,
			}).Err
		})
	}
	members := f.members(pool.Members, parseAddr(s.VipAddress))
	if len(members) == 0 || empties(pool.Members, members) {
		return nil, errors.New("left alone, because no Ready node would be serving it")
	}
	if difference := differ(pool.Members, members); difference != "" {
		add(difference, replaceMembers(pool.ID, members))
	} else if i := slices.IndexFunc(members, func(m pools.Member) bool { return m.ProvisioningStatus == "ERROR" }); i >= 0 {
		err = fmt.Errorf("member %s is in state ERROR: delete it, and run this again", memberName(members[i]))
	}
	return changes, err
}

// members returns what a pool should hold. A member that stays keeps its settings.
func (f Frontend) members(current []pools.Member, vip netip.Addr) []pools.Member {
	byAddr := map[netip.Addr]pools.Member{}
	subnets := map[string]bool{}
	for _, m := range current {
		if _, seen := byAddr[parseAddr(m.Address)]; !seen || m.ProtocolPort == f.NodePort {
			byAddr[parseAddr(m.Address)] = m
		}
		subnets[m.SubnetID] = true
	}
	subnet := f.SubnetID
	if subnet == "" && len(subnets) == 1 {
		subnet = current[0].SubnetID
	}
	var members []pools.Member
	taken := map[netip.Addr]bool{}
	for _, node := range f.Nodes {
		// A node with several networks stays on the one that the pool already uses.
		i := slices.IndexFunc(node.Addrs, func(addr netip.Addr) bool { return byAddr[addr].Address != "" })
		if i < 0 {
			i = slices.IndexFunc(node.Addrs, func(addr netip.Addr) bool { return addr.Is4() == vip.Is4() })
		}
		if i < 0 || taken[node.Addrs[i]] {
			continue
		}
		addr := node.Addrs[i]
		member, ok := byAddr[addr]
		if !ok {
			member = pools.Member{Name: node.Name, Address: addr.String(), SubnetID: subnet, Weight: 1, AdminStateUp: true}
		}
		member.ProtocolPort, taken[addr] = f.NodePort, true
		members = append(members, member)
	}
	return members
}

// Exclude is the goal that no pool has a member at any of the addresses.
func Exclude(addrs []netip.Addr) Goal {
	return func(s *state) (changes []change, err error) {
		for _, pool := range s.pools {
			rest := slices.DeleteFunc(slices.Clone(pool.Members), func(m pools.Member) bool { return slices.Contains(addrs, parseAddr(m.Address)) })
			if len(rest) == len(pool.Members) {
				continue
			}
			if len(rest) == 0 || empties(pool.Members, rest) {
				return nil, fmt.Errorf("the node is the last that serves %s: add another first", poolName(&pool))
			}
			changes = append(changes, change{poolName(&pool) + ": " + differ(pool.Members, rest), replaceMembers(pool.ID, rest)})
		}
		return changes, nil
	}
}

// CheckOwner refuses a load balancer whose API pool holds only strangers. Private
// addresses repeat from network to network, so it may be another cluster's.
func CheckOwner(apiPort int, nodes []netip.Addr, goal Goal) Goal {
	return func(s *state) ([]change, error) {
		known := func(m pools.Member) bool { return slices.Contains(nodes, parseAddr(m.Address)) }
		if pool := s.pool(apiPort); pool != nil && len(pool.Members) > 0 && !slices.ContainsFunc(pool.Members, known) {
			return nil, fmt.Errorf("no member behind port %d of load balancer %s is a node of this cluster. If it is the right one, say so with --load-balancer=%s",
				apiPort, label(s.LoadBalancer), s.ID)
		}
		return goal(s)
	}
}

// empties reports whether a change leaves only members that get no traffic.
func empties(before, after []pools.Member) bool {
	serves := func(m pools.Member) bool { return m.AdminStateUp && m.Weight > 0 }
	return slices.ContainsFunc(before, serves) && !slices.ContainsFunc(after, serves)
}

// differ describes a change of members, or returns "" if there is none.
func differ(before, after []pools.Member) string {
	var parts []string
	note := func(verb string, members, others []pools.Member) {
		known := map[netip.AddrPort]bool{}
		for _, m := range others {
			known[memberAddr(m)] = true
		}
		var names []string
		for _, m := range members {
			if !known[memberAddr(m)] {
				names = append(names, memberName(m))
			}
		}
		if slices.Sort(names); len(names) > 0 {
			parts = append(parts, verb+" "+strings.Join(names, ", "))
		}
	}
	note("add", after, before)
	note("remove", before, after)
	return strings.Join(parts, "; ")
}

// replaceMembers is one request. Octavia resets each setting that it leaves out.
func replaceMembers(poolID string, members []pools.Member) func(context.Context, *gophercloud.ServiceClient) error {
	return func(ctx context.Context, client *gophercloud.ServiceClient) error {
		var batch []pools.BatchUpdateMemberOpts
		for _, m := range members {
			batch = append(batch, pools.BatchUpdateMemberOpts{
				Address: m.Address, ProtocolPort: m.ProtocolPort, Name: &m.Name, Tags: m.Tags,
				Weight: &m.Weight, AdminStateUp: &m.AdminStateUp, Backup: &m.Backup,
				SubnetID: ifSet(m.SubnetID), MonitorAddress: ifSet(m.MonitorAddress), MonitorPort: ifSet(m.MonitorPort),
			})
		}
		return pools.BatchUpdateMembers(ctx, client, poolID, batch).Err
	}
}

func ifSet[T comparable](value T) *T {
	if value == *new(T) {
		return nil
	}
	return &value
}

func memberAddr(m pools.Member) netip.AddrPort {
	return netip.AddrPortFrom(parseAddr(m.Address), uint16(m.ProtocolPort))
}

func memberName(m pools.Member) string {
	if m.Name == "" {
		return memberAddr(m).String()
	}
	return fmt.Sprintf("%s (%s)", m.Name, memberAddr(m))
}

func poolName(pool *pools.Pool) string { return "pool " + cmp.Or(pool.Name, pool.ID) }
