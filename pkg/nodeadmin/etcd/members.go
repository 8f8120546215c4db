package etcd

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
)

// ID identifies a member. It is written in hexadecimal, as etcdctl writes it.
type ID uint64

func (id ID) String() string { return strconv.FormatUint(uint64(id), 16) }

// MarshalText keeps the ID whole for readers of JSON that round large numbers.
func (id ID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// Member is a member of etcd, as it was just seen.
type Member struct {
	ID ID `json:"id"`
	// Name is empty for one that has been added and has never started.
	Name       string   `json:"name"`
	PeerURLs   []string `json:"peerURLs"`
	ClientURLs []string `json:"clientURLs"`
	Learner    bool     `json:"learner"`
	Leader     bool     `json:"leader"`
	// Healthy means that it answered, and follows a leader or is one.
	Healthy bool `json:"healthy"`
	// Problem says why it is not healthy, or names an alarm that it reports.
	Problem string `json:"problem,omitempty"`
}

func (m Member) String() string { return cmp.Or(m.Name, m.ID.String()) }

// Members are all the members of a cluster, by name.
type Members []Member

// ErrNoMember means that no member has a name or an ID.
var ErrNoMember = errors.New("no such etcd member")

// Find returns the member with a name or an ID.
func (members Members) Find(name string) (Member, error) {
	found := members.where(func(m Member) bool { return m.String() == name || m.ID.String() == name })
	if len(found) == 0 {
		return Member{}, fmt.Errorf("%w: %q is not among %s", ErrNoMember, name, members)
	}
	if len(found) > 1 {
		return Member{}, fmt.Errorf("%d etcd members are named %q: give the ID of one", len(found), name)
	}
	return found[0], nil
}

// On returns the members that run on a node: those with its name, and those
// with no node's name that are at an address of its own.
func (members Members) On(name string, nodes nodeinfo.Nodes) Members {
	node := nodes.Find(name)
	return members.where(func(m Member) bool {
		if m.Name == name || node == nil || !m.at(nodeinfo.Addresses(node)) {
			return m.Name == name
		}
		return nodes.Find(m.Name) == nil && m.at(nodes.OwnAddresses(node))
	})
}

func (m Member) at(addrs []netip.Addr) bool {
	return slices.ContainsFunc(m.PeerURLs, func(peer string) bool {
		parsed, err := url.Parse(peer)
		if err != nil {
			return false
		}
		addr, _ := netip.ParseAddr(parsed.Hostname())
		return slices.Contains(addrs, addr)
	})
}

func (members Members) where(keep func(Member) bool) Members {
	return slices.DeleteFunc(slices.Clone(members), func(m Member) bool { return !keep(m) })
}

// Without returns the members that would remain.
func (members Members) Without(id ID) Members {
	return members.where(func(m Member) bool { return m.ID != id })
}

func (members Members) String() string {
	var names []string
	for _, m := range members {
		names = append(names, m.String())
	}
	return strings.Join(names, ", ")
}

// InitialCluster returns the members as etcd's --initial-cluster takes them.
func (members Members) InitialCluster() (string, error) {
	var peers []string
	for _, m := range members {
		if m.Name == "" {
			return "", fmt.Errorf("etcd member %s was added and has not started: let that node finish joining, or remove the member", m)
		}
		for _, peer := range m.PeerURLs {
			peers = append(peers, m.Name+"="+peer)
		}
	}
	return strings.Join(peers, ","), nil
}

// Votes counts the members that vote. Learners do not.
type Votes struct{ Healthy, Total int }

// Votes counts the voting members.
func (members Members) Votes() Votes {
	voters := members.where(func(m Member) bool { return !m.Learner })
	return Votes{Healthy: len(voters.where(func(m Member) bool { return m.Healthy })), Total: len(voters)}
}

// Quorum is the number of votes that a write needs.
func (v Votes) Quorum() int { return v.Total/2 + 1 }

// Spare is how many more members may fail. It is negative without a quorum.
func (v Votes) Spare() int { return v.Healthy - v.Quorum() }

func (v Votes) String() string {
	return fmt.Sprintf("%d of %d voting members healthy, %d needed", v.Healthy, v.Total, v.Quorum())
}

// CheckRemoval refuses a removal unless there is a quorum both before and after it.
func (members Members) CheckRemoval(member Member) error {
	before, after := members.Votes(), members.Without(member.ID).Votes()
	unhealthy := members.where(func(m Member) bool { return !m.Healthy && !m.Learner })
	switch {
	case after.Total == 0:
		return fmt.Errorf("refusing to remove %s: it is the last voting member of etcd", member)
	case before.Spare() < 0:
		return fmt.Errorf("refusing to remove %s: etcd has no quorum (%s), and a removal needs one", member, before)
	case after.Spare() < 0:
		return fmt.Errorf("refusing to remove %s: etcd would lose quorum (%s). Repair or remove %s first", member, after, unhealthy)
	}
	return nil
}
