// Package etcd lists and removes the members of a cluster's etcd, and never at
// the cost of its quorum.
package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// callTimeout is how long a member has to answer.
	callTimeout = 3 * time.Second
	// settleTimeout covers an election, and the five seconds for which etcd wants
	// its members to have been connected before it lets one go.
	settleTimeout = 30 * time.Second
)

// transport is a way to reach etcd.
type transport interface {
	// list returns the members, and endpoints that may reach them besides their own.
	list(ctx context.Context) (members []*pb.Member, endpoints []string, err error)
	// statuses returns the answer of each endpoint that gives one.
	statuses(ctx context.Context, endpoints []string) (map[string]*pb.StatusResponse, error)
	remove(ctx context.Context, endpoint string, id ID) error
}

// Cluster is an etcd cluster. It holds no connection.
type Cluster struct{ transport transport }

// Members returns the members, each asked for its own health.
func (c *Cluster) Members(ctx context.Context) (Members, error) {
	members, _, err := c.survey(ctx)
	return members, err
}

// survey also returns the endpoint at which each member answered.
func (c *Cluster) survey(ctx context.Context) (Members, map[ID]string, error) {
	listed, endpoints, err := c.transport.list(ctx)
	if err != nil {
		return nil, nil, fmt.Errorf("listing etcd's members: %w", err)
	}
	for _, m := range listed {
		endpoints = slices.Concat(endpoints, m.ClientURLs)
	}
	slices.Sort(endpoints)
	statuses, err := c.transport.statuses(ctx, slices.Compact(endpoints))
	if err != nil {
		return nil, nil, fmt.Errorf("asking etcd's members for their health: %w", err)
	}
	// An answer counts for the member that gave it: several may advertise localhost.
	reached := map[ID]string{}
	for endpoint, status := range statuses {
		reached[ID(status.GetHeader().GetMemberId())] = endpoint
	}
	var members Members
	for _, m := range listed {
		member := Member{ID: ID(m.ID), Name: m.Name, PeerURLs: m.PeerURLs, ClientURLs: m.ClientURLs, Learner: m.IsLearner}
		switch status := statuses[reached[member.ID]]; {
		case m.Name == "":
			member.Problem = "has never started"
		case status == nil:
			member.Problem = "does not answer"
		case status.Leader == 0:
			member.Problem = "has no leader"
		default:
			member.Healthy, member.Leader, member.Problem = true, status.Leader == m.ID, strings.Join(status.Errors, "; ")
		}
		members = append(members, member)
	}
	slices.SortFunc(members, func(a, b Member) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID)) })
	return members, reached, nil
}

// Remove removes a member, and returns the rest once they have a quorum. It
// checks the quorum afresh before each attempt. An absent member is no error.
func (c *Cluster) Remove(ctx context.Context, member Member) (remaining Members, err error) {
	var last error
	asked := false
	err = wait.PollUntilContextTimeout(ctx, 500*time.Millisecond, settleTimeout, true, func(ctx context.Context) (bool, error) {
		members, reached, err := c.survey(ctx)
		if err == nil {
			if remaining = members.Without(member.ID); len(remaining) == len(members) {
				last = fmt.Errorf("%s is gone, but there are %s", member, remaining.Votes())
				return remaining.Votes().Spare() >= 0, nil
			}
			err = members.CheckRemoval(member)
		}
		if err != nil {
			if last = err; asked {
				return false, nil // The removal may have set off an election.
			}
			return false, err
		}
		// The member that leaves may stop before it answers, so ask one that stays.
		stays := remaining.where(func(m Member) bool { return m.Healthy && !m.Learner })[0]
		asked, last = true, c.transport.remove(ctx, reached[stays.ID], member.ID)
		if last != nil && strings.Contains(last.Error(), rpctypes.ErrPermissionDenied.Error()) {
			return false, last
		}
		return false, nil
	})
	if wait.Interrupted(err) && last != nil && !errors.Is(err, last) {
		err = fmt.Errorf("gave up on removing etcd member %s: %w", member, last)
	}
	return remaining, err
}
