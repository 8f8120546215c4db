// Package controller is picket-controller's shell: it feeds the cluster's
// objects to a resolver, and performs the writes that a publisher plans.
package controller

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	componentconfig "k8s.io/component-base/config"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/election"
	"picket.dev/picket/pkg/controller/feed"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/resolve"
)

// Options are the controller's settings.
type Options struct {
	// ChunkSize is the most pods in a batch.
	ChunkSize int
	// BatchPeriod is the longest that a pod's change waits for company.
	BatchPeriod time.Duration
	// Writers is the most writes in flight.
	Writers  int
	Election componentconfig.LeaderElectionConfiguration
}

// Controller publishes PolicyRecords while it leads, and keeps warm until then.
type Controller struct {
	options  Options
	clients  *clients
	election *election.Election
	reporter *reporter

	// hub guards all that follows.
	hub       *feed.Hub
	sources   *sources
	records   *feed.Feed
	publisher *publish.Publisher
	writing   int
}

// New returns a controller that has made no request yet.
func New(config *rest.Config, options Options) (*Controller, error) {
	c := &Controller{options: options, hub: feed.NewHub()}
	var err error
	if c.clients, err = newClients(config); err != nil {
		return nil, err
	}
	if c.election, err = election.New(config, options.Election); err != nil {
		return nil, err
	}
	resolver := resolve.New()
	c.reporter = newReporter(c.hub, c.clients)
	c.sources = newSources(c.hub, c.clients, resolver, c.reporter)
	c.publisher = publish.New(resolver, publish.Options{
		ChunkSize: options.ChunkSize, BatchPeriod: options.BatchPeriod, Sources: c.sources, Report: c.reporter.report,
	})
	c.records = feed.New(c.hub, feed.From(c.clients.picket, "policyrecords", "", ""), trimRecord, recordHandler{c.publisher})
	return c, nil
}

// Ready returns nil once everything has been listed, on a standby too.
func (c *Controller) Ready() error {
	c.hub.Lock()
	defer c.hub.Unlock()
	return errors.Join(c.records.Synced(), c.sources.synced())
}

// Run works until the context ends, or until another controller takes over.
func (c *Controller) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c.sources.start(ctx)
	go c.records.Run(ctx)
	for c.Ready() != nil {
		select {
		case <-ctx.Done():
			return nil
		case <-c.hub.Changed():
		}
	}
	klog.InfoS("Caches are warm")
	return c.election.Run(ctx, c.lead)
}

func (c *Controller) lead(ctx context.Context) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	tasks.Go(func() { c.reporter.run(ctx) })
	c.hub.Change(c.publisher.Lead)

	timer := time.NewTimer(0)
	for leading := false; ; {
		select {
		case <-ctx.Done():
			return nil
		case <-c.hub.Changed():
		case <-timer.C:
		}
		c.hub.Lock()
		wake := c.dispatch(ctx, &tasks)
		stats, err := c.publisher.Stats(), c.publisher.Err()
		c.hub.Unlock()
		if err != nil {
			return err
		}
		if stats.Leading && !leading {
			leading = true
			klog.InfoS("Leading", "term", stats.Term)
		}
		observeStats(stats)
		if timer.Stop(); !wake.IsZero() {
			timer.Reset(time.Until(wake))
		}
	}
}

// dispatch starts as many writes as it may, and returns when to try again if
// nothing happens.
func (c *Controller) dispatch(ctx context.Context, tasks *sync.WaitGroup) time.Time {
	now := time.Now()
	c.publisher.SetWatchers(c.sources.agents())
	for ; c.writing < c.options.Writers; c.writing++ {
		write := c.publisher.Next(now)
		if write == nil {
			return c.publisher.Wake()
		}
		tasks.Go(func() {
			result, err := c.clients.perform(ctx, write)
			c.hub.Change(func() {
				c.writing--
				c.publisher.Done(time.Now(), write, result, err)
			})
			if ctx.Err() == nil {
				observeWrite(write, err)
			}
		})
	}
	c.publisher.Advance(now)
	return time.Time{}
}

func trimRecord(record *v1alpha1.PolicyRecord) *v1alpha1.PolicyRecord {
	trimmed := *record
	trimmed.ManagedFields = nil
	return &trimmed
}

// recordHandler shows a publisher the watch of its own output.
type recordHandler struct{ publisher *publish.Publisher }

func (h recordHandler) Put(item feed.Item[*v1alpha1.PolicyRecord]) {
	h.publisher.Observe(time.Now(), item.Facts)
}

func (h recordHandler) Delete(key types.NamespacedName, resourceVersion string) {
	h.publisher.ObserveDeletion(time.Now(), key.Name, resourceVersion)
}

func (h recordHandler) Replace(items []feed.Item[*v1alpha1.PolicyRecord], resourceVersion string) {
	records := make([]*v1alpha1.PolicyRecord, len(items))
	for i, item := range items {
		records[i] = item.Facts
	}
	h.publisher.Relist(time.Now(), records, resourceVersion)
}
