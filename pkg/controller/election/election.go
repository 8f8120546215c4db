// Package election is client-go's leader election with a quick hand-over: a
// leader that stops releases the lease, and standbys watch for that.
package election

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	componentconfig "k8s.io/component-base/config"
	"k8s.io/utils/ptr"

	"picket.dev/picket/pkg/controller/feed"
)

// ErrLost is Run's error when the lease could not be renewed.
var ErrLost = errors.New("lost the leader lease")

// Election is one process's candidacy.
type Election struct {
	// elector is nil when there is no election.
	elector *leaderelection.LeaderElector
	elected chan context.Context
	hub     *feed.Hub
	lease   *feed.Feed
	// free is the watch's last word. wasHeld means that the watch or an attempt has
	// met a holder since the last fresh attempt. A lease that is free from the
	// start is taken by the first attempt, which must not be cut short.
	free, wasHeld bool
}

// New checks the settings and returns an election that has not started.
func New(config *rest.Config, settings componentconfig.LeaderElectionConfiguration) (*Election, error) {
	if !settings.LeaderElect {
		return &Election{}, nil
	}
	config = rest.CopyConfig(config)
	client, err := coordinationclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	host, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	e := &Election{elected: make(chan context.Context, 1), hub: feed.NewHub()}
	e.lease = feed.New(e.hub, feed.From(client.RESTClient(), "leases", settings.ResourceNamespace, "metadata.name="+settings.ResourceName),
		func(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") },
		feed.ByKey(func(_ types.NamespacedName, holder string) {
			e.free, e.wasHeld = holder == "", e.wasHeld || holder != ""
		}))

	// One hung request must not use up the whole time for renewal.
	config.Timeout = settings.RenewDeadline.Duration / 2
	if client, err = coordinationclient.NewForConfig(config); err != nil {
		return nil, err
	}
	e.elector, err = leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Name: settings.ResourceName,
		Lock: &resourcelock.LeaseLock{
			LeaseMeta:  metav1.ObjectMeta{Namespace: settings.ResourceNamespace, Name: settings.ResourceName},
			Client:     client,
			LockConfig: resourcelock.ResourceLockConfig{Identity: host + "_" + string(uuid.NewUUID())},
		},
		LeaseDuration:   settings.LeaseDuration.Duration,
		RenewDeadline:   settings.RenewDeadline.Duration,
		RetryPeriod:     settings.RetryPeriod.Duration,
		ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(term context.Context) { e.elected <- term },
			OnStoppedLeading: func() {},
			// That holder may let go before the watch has listed the lease.
			OnNewLeader: func(holder string) { e.hub.Change(func() { e.wasHeld = e.wasHeld || holder != "" }) },
		},
	})
	if err != nil {
		return nil, fmt.Errorf("leader election: %w", err)
	}
	return e, nil
}

// Run waits for the lease, and calls lead with a context that ends when ctx
// does or the lease is lost. It releases the lease only after lead has returned.
func (e *Election) Run(ctx context.Context, lead func(context.Context) error) error {
	if e.elector == nil {
		return lead(ctx)
	}
	term, resign := e.campaign(ctx)
	defer resign()
	if term == nil {
		return nil
	}
	leading, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(term, stop)()
	if err := lead(leading); err != nil || term.Err() == nil {
		return err
	}
	return ErrLost
}

// campaign returns the context of a term, or nil if ctx ends first.
func (e *Election) campaign(ctx context.Context) (term context.Context, resign func()) {
	standby, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	go e.lease.Run(standby)

	resign = e.stand(ctx)
	for {
		select {
		case <-ctx.Done():
			return nil, resign
		case term := <-e.elected:
			if term.Err() == nil { // or else it is that of an abandoned attempt
				return term, resign
			}
		case <-e.hub.Changed():
			e.hub.Lock()
			vacated := e.free && e.wasHeld
			e.wasHeld = e.wasHeld && !vacated
			e.hub.Unlock()
			// An elector only polls, but it tries at once when it starts.
			if vacated && !e.elector.IsLeader() {
				resign()
				resign = e.stand(ctx)
			}
		}
	}
}

func (e *Election) stand(ctx context.Context) (resign func()) {
	attempt, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() { e.elector.Run(attempt) })
	return func() {
		cancel()
		running.Wait()
	}
}
