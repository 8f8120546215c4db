// Package aws is picket-controller's shell for AWS's format: it stands in for
// AWS's controller, and writes the PolicyEndpoints that AWS's agent reads.
package aws

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/controller"
	"picket.dev/picket/pkg/controller/apiclient"
	"picket.dev/picket/pkg/controller/aws/plan"
	"picket.dev/picket/pkg/controller/election"
	"picket.dev/picket/pkg/controller/feed"
	"picket.dev/picket/pkg/controller/metrics"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/resolve"
)

const (
	// LeaseName is that of AWS's controller, so that the two never write at once.
	LeaseName = "amazon-network-policy-controller-k8s"
	// ReasonLost is the reason of the Event on a policy that the format cannot express.
	ReasonLost = "LostInAWSFormat"

	// DefaultPodUpdateQPS is the limit that AWS's controller has. Every node is sent every write.
	DefaultPodUpdateQPS = 20
	podUpdateBurst      = 50

	switchName, switchKey = "amazon-vpc-cni", "enable-network-policy-controller"
)

// Options are the controller's settings.
type Options struct {
	controller.Options
	// Namespace is the only one whose objects are read, or empty for all.
	Namespace string
	// CheckSwitch makes the controller work only while the VPC CNI's ConfigMap says so.
	CheckSwitch bool
	// TrustAnnotation takes a pod's address from the VPC CNI's annotation until its status has one.
	TrustAnnotation bool
	// PodUpdateQPS is how many policies a second may be rewritten for peers and Services that come and go.
	PodUpdateQPS float64
}

// Controller publishes PolicyEndpoints while it leads. The format has no place
// for a predecessor's progress, so it lists only once it leads, and is never stale.
type Controller struct {
	options  Options
	clients  *apiclient.Clients
	election *election.Election
	policies workqueue.TypedRateLimitingInterface[plan.Key]
	// batched holds the policies that wait for the budget before they join those.
	batched workqueue.TypedRateLimitingInterface[plan.Key]
	// finalized holds the NetworkPolicies that have AWS's finalizer.
	finalized workqueue.TypedRateLimitingInterface[types.NamespacedName]
	// unread holds the PolicyEndpoints that somebody else has written.
	unread workqueue.TypedRateLimitingInterface[types.NamespacedName]

	// hub guards all that follows.
	hub      *feed.Hub
	resolver *resolve.Resolver
	planner  *plan.Planner
	// awaited are the feeds that must have listed for the controller to be ready.
	awaited []*feed.Feed
	// holders has the index of AWS's finalizer in each of those policies.
	holders map[types.NamespacedName]int
	// reading is the PolicyEndpoint that is being fetched.
	reading types.NamespacedName
}

// newQueue gives metrics, and the timer behind them, only to a queue with a name.
func newQueue[T comparable](name string) workqueue.TypedRateLimitingInterface[T] {
	retries := workqueue.NewTypedItemExponentialFailureRateLimiter[T](20*time.Millisecond, 5*time.Second)
	return workqueue.NewTypedRateLimitingQueueWithConfig(retries, workqueue.TypedRateLimitingQueueConfig[T]{Name: name})
}

// New returns a controller that has made no request yet.
func New(config *rest.Config, options Options) (*Controller, error) {
	c := &Controller{
		options: options, policies: newQueue[plan.Key]("policies"), batched: newQueue[plan.Key](""),
		finalized: newQueue[types.NamespacedName](""), unread: newQueue[types.NamespacedName](""),
		hub: feed.NewHub(), resolver: resolve.New(), holders: map[types.NamespacedName]int{},
	}
	c.planner = plan.New(c.resolver, plan.Options{ChunkSize: options.ChunkSize, BatchPeriod: options.BatchPeriod})
	var clientsErr, electionErr error
	c.clients, clientsErr = apiclient.New(config)
	c.election, electionErr = election.New(config, options.Election)
	return c, errors.Join(clientsErr, electionErr)
}

// Ready returns nil unless the controller is waiting for a list.
func (c *Controller) Ready() (err error) {
	c.hub.Lock()
	defer c.hub.Unlock()
	for _, f := range c.awaited {
		err = errors.Join(err, f.Synced())
	}
	return err
}

// follow starts feeds, and waits until they have listed or the context ends.
func (c *Controller) follow(ctx context.Context, feeds ...*feed.Feed) {
	c.hub.Change(func() { c.awaited = append(c.awaited, feeds...) })
	for _, f := range feeds {
		go f.Run(ctx)
	}
	c.hub.Wait(ctx, c.Ready)
}

// Run works until the context ends, the lease is lost, or the switch is turned off.
func (c *Controller) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if c.options.CheckSwitch {
		c.awaitSwitch(ctx, stop)
	}
	if ctx.Err() != nil {
		return nil
	}
	return c.election.Run(ctx, c.lead)
}

// awaitSwitch waits until the switch is on, and has stop called when it goes off again.
func (c *Controller) awaitSwitch(ctx context.Context, stop func()) {
	on := make(chan struct{})
	wasOn := false
	c.follow(ctx, feed.New(c.hub, feed.From(c.clients.Core, "configmaps", metav1.NamespaceSystem, "metadata.name="+switchName),
		func(config *corev1.ConfigMap) bool { return config.Data[switchKey] == "true" },
		feed.ByKey(func(_ types.NamespacedName, isOn bool) {
			switch {
			case isOn && !wasOn:
				wasOn = true
				close(on)
			case wasOn && !isOn:
				klog.InfoS("Switched off", "configMap", switchName, "key", switchKey)
				stop()
			}
		})))
	klog.InfoS(`Working only while the switch is "true"`, "configMap", klog.KRef(metav1.NamespaceSystem, switchName), "key", switchKey)
	select {
	case <-on:
	case <-ctx.Done():
	}
}

func (c *Controller) lead(ctx context.Context) error {
	c.follow(ctx, c.sourceFeeds()...)
	if c.followObjects(ctx); ctx.Err() != nil {
		return nil
	}
	klog.InfoS("Leading", "format", "aws")
	if c.options.Namespace == "" {
		go c.clusterPolicyFeed().Run(ctx)
	}
	var workers sync.WaitGroup
	defer workers.Wait()
	defer c.policies.ShutDown()
	defer c.batched.ShutDown()
	defer c.finalized.ShutDown()
	defer c.unread.ShutDown()
	for range c.options.Writers {
		workers.Go(func() { work(ctx, c.policies, c.sync) })
	}
	workers.Go(func() { c.pace(ctx) })
	workers.Go(func() { work(ctx, c.finalized, c.release) })
	workers.Go(func() { work(ctx, c.unread, c.read) })

	for timer := time.NewTimer(0); c.hub.Await(ctx, timer); {
		c.hub.Lock()
		due, wake, policies := c.planner.Due(time.Now()), c.planner.Wake(), c.planner.Policies()
		c.hub.Unlock()
		for key, turn := range due {
			if turn.Paced {
				c.batched.AddAfter(key, turn.Wait)
			} else {
				c.policies.AddAfter(key, turn.Wait)
			}
		}
		metrics.Observe(publish.Stats{Leading: true, Policies: policies, Backlog: c.policies.Len() + c.batched.Len()})
		feed.SetAlarm(timer, wake)
	}
	return nil
}

// pace passes batched policies on as the budget allows. Those that wait gather more changes.
func (c *Controller) pace(ctx context.Context) {
	budget := rate.NewLimiter(rate.Limit(c.options.PodUpdateQPS), podUpdateBurst)
	for budget.Wait(ctx) == nil {
		key, stopped := c.batched.Get()
		if stopped {
			return
		}
		c.batched.Done(key)
		c.policies.Add(key)
	}
}

// work never gives up on a key. A failure has been logged where it happened.
func work[T comparable](ctx context.Context, queue workqueue.TypedRateLimitingInterface[T], sync func(context.Context, T) error) {
	for {
		key, stopped := queue.Get()
		if stopped || ctx.Err() != nil {
			return
		}
		if sync(ctx, key) != nil {
			queue.AddRateLimited(key)
		} else {
			queue.Forget(key)
		}
		queue.Done(key)
	}
}

func (c *Controller) sync(ctx context.Context, key plan.Key) error {
	c.hub.Lock()
	todo := c.planner.Plan(time.Now(), key)
	c.hub.Unlock()
	if todo.Lost != "" {
		c.clients.Warn(todo.Source, ReasonLost, todo.Lost)
	}
	for _, write := range todo.Writes {
		c.hub.Lock()
		c.planner.Begin(write)
		c.hub.Unlock()
		object := write.Object()
		stored, err := apiclient.Write(ctx, c.clients.AWS, awsv1alpha1.Plural, write.Verb, object)
		c.hub.Change(func() { c.planner.Done(write, stored.ResourceVersion, err) })
		if ctx.Err() == nil {
			metrics.Wrote(object.Kind, write.Verb, klog.KObj(object), write.Triggered, err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
