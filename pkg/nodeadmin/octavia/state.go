package octavia

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/listeners"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/loadbalancers"
	"github.com/gophercloud/gophercloud/v2/openstack/loadbalancer/v2/pools"
	"k8s.io/apimachinery/pkg/util/wait"
)

// state is a load balancer at rest.
type state struct {
	loadbalancers.LoadBalancer
	listeners []listeners.Listener
	// pools have their members in full.
	pools []pools.Pool
}

// listener returns the listener on a TCP port, or nil.
func (s *state) listener(port int) *listeners.Listener {
	for i, l := range s.listeners {
		if l.ProtocolPort == port && l.Protocol != string(listeners.ProtocolUDP) && l.Protocol != string(listeners.ProtocolSCTP) {
			return &s.listeners[i]
		}
	}
	return nil
}

// pool returns the default pool of the listener on a TCP port, or nil.
func (s *state) pool(port int) *pools.Pool {
	if listener := s.listener(port); listener != nil {
		for i := range s.pools {
			if s.pools[i].ID == listener.DefaultPoolID {
				return &s.pools[i]
			}
		}
	}
	return nil
}

// awaitRest waits out the pending states, in which Octavia refuses every change.
func (b *Balancer) awaitRest(ctx context.Context) (lb *loadbalancers.LoadBalancer, err error) {
	status := ""
	backoff := wait.Backoff{Duration: 100 * time.Millisecond, Factor: 1.3, Cap: 2 * time.Second, Steps: 100}
	err = backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		if lb, err = loadbalancers.Get(ctx, b.client, b.lb.ID).Extract(); err != nil {
			return false, describe(err)
		}
		status = lb.ProvisioningStatus
		return !strings.HasPrefix(status, "PENDING_"), nil
	})
	switch {
	case err != nil && ctx.Err() != nil && status != "":
		return nil, fmt.Errorf("gave up waiting for load balancer %s, which is still %s", b, status)
	case err != nil:
		return nil, fmt.Errorf("reading load balancer %s: %w", b, err)
	case status != "ACTIVE":
		return nil, fmt.Errorf("load balancer %s is in state %s, where Octavia takes no changes", b, status)
	}
	return lb, nil
}

func (b *Balancer) read(ctx context.Context) (*state, error) {
	lb, err := b.awaitRest(ctx)
	if err != nil {
		return nil, err
	}
	s := &state{LoadBalancer: *lb}
	if s.listeners, err = all(ctx, listeners.List(b.client, listeners.ListOpts{LoadbalancerID: lb.ID}), listeners.ExtractListeners); err != nil {
		return nil, fmt.Errorf("listing listeners: %w", err)
	}
	s.listeners = slices.DeleteFunc(s.listeners, func(l listeners.Listener) bool {
		return !slices.Contains(l.Loadbalancers, listeners.LoadBalancerID{ID: lb.ID})
	})
	if s.pools, err = all(ctx, pools.List(b.client, pools.ListOpts{LoadbalancerID: lb.ID}), pools.ExtractPools); err != nil {
		return nil, fmt.Errorf("listing pools: %w", err)
	}
	s.pools = slices.DeleteFunc(s.pools, func(p pools.Pool) bool { return !slices.Contains(p.Loadbalancers, pools.LoadBalancerID{ID: lb.ID}) })
	for i := range s.pools {
		pool := &s.pools[i]
		if pool.Members, err = all(ctx, pools.ListMembers(b.client, pool.ID, nil), pools.ExtractMembers); err != nil {
			return nil, fmt.Errorf("listing the members of %s: %w", poolName(pool), err)
		}
	}
	return s, nil
}

// A change is one write to Octavia.
type change struct {
	summary string
	// apply may be called only on the first of a plan: later ones need its result.
	apply func(context.Context, *gophercloud.ServiceClient) error
}

// A Goal plans the changes that a load balancer needs. It may return some with
// an error about others that it refuses to make.
type Goal func(*state) ([]change, error)

// Plan describes the changes that Reach would make.
func (b *Balancer) Plan(ctx context.Context, goal Goal) ([]string, error) {
	s, err := b.read(ctx)
	if err != nil {
		return nil, err
	}
	changes, err := goal(s)
	var summaries []string
	for _, c := range changes {
		summaries = append(summaries, c.summary)
	}
	return summaries, err
}

// maxConflicts tells other clients that get in first, each of which is waited
// out, from a pool or listener that is stuck.
const maxConflicts = 20

// Reach makes changes until the goal wants no more, and reports each. It reads
// the load balancer before every one, so it never repeats a stale write.
func (b *Balancer) Reach(ctx context.Context, goal Goal, report func(summary string)) error {
	made, conflicts := map[string]bool{}, 0
	for {
		s, err := b.read(ctx)
		if err != nil {
			return err
		}
		changes, err := goal(s)
		if len(changes) == 0 {
			return err
		}
		next := changes[0]
		if made[next.summary] {
			return fmt.Errorf("%s: Octavia accepted this, but it did not take effect", next.summary)
		}
		err = next.apply(ctx, b.client)
		if conflicts++; gophercloud.ResponseCodeIs(err, http.StatusConflict) && conflicts < maxConflicts {
			select {
			case <-time.After(500 * time.Millisecond):
				continue
			case <-ctx.Done():
			}
		}
		if err != nil {
			return fmt.Errorf("%s: %w", next.summary, describe(err))
		}
		made[next.summary], conflicts = true, 0
		report(next.summary)
	}
}
