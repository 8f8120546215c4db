// Package controller is picket-controller's shell: it feeds the cluster's
// objects to a resolver, and performs the writes that a publisher plans.
package controller

import (
	"context"
	"errors"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	componentconfig "k8s.io/component-base/config"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/apiclient"
	"picket.dev/picket/pkg/controller/election"
	"picket.dev/picket/pkg/controller/feed"
	"picket.dev/picket/pkg/controller/metrics"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/resolve"
)

const recordResource = "policyrecords"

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
	clients  *apiclient.Clients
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
	if c.clients, err = apiclient.New(config); err != nil {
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
	c.records = feed.New(c.hub, feed.From(c.clients.Picket, recordResource, "", ""), trimRecord, recordHandler(c.publisher))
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
	if c.hub.Wait(ctx, c.Ready); ctx.Err() != nil {
		return nil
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
	for leading := false; c.hub.Await(ctx, timer); {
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
		metrics.Observe(stats)
		feed.SetAlarm(timer, wake)
	}
	return nil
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
		tasks.Go(func() { c.perform(ctx, write) })
	}
	c.publisher.Advance(now)
	return time.Time{}
}

func (c *Controller) perform(ctx context.Context, write *publish.Write) {
	record := *write.Record
	record.SetGroupVersionKind(v1alpha1.SchemeGroupVersion.WithKind("PolicyRecord"))
	stored, err := apiclient.Write(ctx, c.clients.Picket, recordResource, write.Verb, &record)
	c.hub.Change(func() {
		c.writing--
		c.publisher.Done(time.Now(), write, stored, err)
	})
	if ctx.Err() != nil {
		return
	}
	spec := &record.Spec
	metrics.Wrote(string(spec.Type), write.Verb, klog.KObj(&record), ptr.Deref(spec.Triggered, metav1.MicroTime{}).Time, err)
	if err == nil && spec.Type == v1alpha1.RecordCheckpoint {
		klog.V(2).InfoS("Wrote the checkpoint", "term", spec.Term, "seq", spec.Seq)
	}
}

func trimRecord(record *v1alpha1.PolicyRecord) *v1alpha1.PolicyRecord {
	trimmed := *record
	trimmed.ManagedFields = nil
	return &trimmed
}

// recordHandler shows a publisher the watch of its own output.
func recordHandler(publisher *publish.Publisher) feed.Handler[*v1alpha1.PolicyRecord] {
	return feed.Handler[*v1alpha1.PolicyRecord]{
		Put: func(_ types.NamespacedName, record *v1alpha1.PolicyRecord) { publisher.Observe(time.Now(), record) },
		Delete: func(key types.NamespacedName, version string) {
			publisher.ObserveDeletion(time.Now(), key.Name, version)
		},
		Replace: func(_ []types.NamespacedName, records []*v1alpha1.PolicyRecord, version string) {
			publisher.Relist(time.Now(), records, version)
		},
	}
}
