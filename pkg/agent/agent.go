// Package agent is the node agent's shell. It feeds the controller's records and
// the node's pods to the compiler, and keeps the result attached to the kernel.
package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime/debug"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/conntrack"
	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/agent/flows"
	"picket.dev/picket/pkg/agent/hostnet"
	"picket.dev/picket/pkg/agent/nodereport"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cniapi"
	picketclient "picket.dev/picket/pkg/generated/clientset/versioned/typed/picket/v1alpha1"
)

// Options are an agent's settings.
type Options struct {
	NodeName string
	// Namespace is the one that Picket is installed in.
	Namespace string
	// Audit takes every policy out of enforcement on this node.
	Audit bool
	// Exempt lists the pods that may send from any address.
	Exempt []Exemption
	// Source delivers the records. Nil means the controller's PolicyRecords.
	Source Source
	// SubjectLabels is set for a source that names its subjects and publishes no
	// pods. It returns the labels that stand in for a pod's own.
	SubjectLabels func(podName string) labels.Set
}

// Agent enforces policy on one node.
type Agent struct {
	options  Options
	logger   klog.Logger
	core     corev1client.CoreV1Interface
	leases   rest.Interface
	reporter *nodereport.Reporter
	purger   *conntrack.Purger
	events   record.EventRecorder
	datapath *datapath.Datapath
	flows    *flows.Recorder
	// nudges asks for upkeep before the next tick.
	nudges chan struct{}
	// These belong to upkeep.
	surveyDue, pardonDue time.Time

	mu sync.Mutex
	// changed is signalled whenever something that others wait for may be so.
	changed  *sync.Cond
	compiler *compiler.Compiler
	// pods is nil until it has been listed.
	pods       map[types.NamespacedName]*pod
	interfaces map[cniapi.Interface]*podInterface
	owners     map[netip.Addr]*podInterface
	// checkpoint is the last that the source matched, and inForce the last that
	// the kernel has.
	checkpoint, inForce *v1alpha1.CheckpointRef
	// frozenSince is zero while the source follows the controller.
	frozenSince time.Time
	// compiling is true once the tables can be complete, and links is set once
	// they are attached.
	compiling bool
	links     *datapath.Links

	commitErr, upkeepErr error
	// upkeepFine is when upkeep last met no error, and keptUp whether it has run.
	upkeepFine time.Time
	keptUp     bool
	repairs    int
	gaps       []hostnet.Gap
	faults     []compiler.Fault
	conditions []metav1.Condition
}

// New returns an Agent that has not touched the node yet.
func New(ctx context.Context, config *rest.Config, options Options) (*Agent, error) {
	if options.NodeName == "" {
		return nil, errors.New("--node-name is required")
	}
	picket, err := picketclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.ContentType = runtime.ContentTypeProtobuf
	core, err := corev1client.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	coordination, err := coordinationclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	if options.Source == nil {
		options.Source = policyRecords(picket)
	}
	a := &Agent{
		options: options, logger: klog.FromContext(ctx), core: core, leases: coordination.RESTClient(),
		purger: conntrack.NewPurger(), nudges: make(chan struct{}, 1),
		interfaces: map[cniapi.Interface]*podInterface{}, owners: map[netip.Addr]*podInterface{},
	}
	a.changed = sync.NewCond(&a.mu)
	a.reporter = nodereport.New(options.NodeName, picket, core.Nodes(), a.status)
	return a, nil
}

// Run enforces until the context ends, and leaves the last verdicts in force.
func (a *Agent) Run(ctx context.Context) error {
	lock, err := lockNode()
	if err != nil {
		return err
	}
	defer lock.Close()
	keeper, err := conntrack.NewKeeper()
	if err != nil {
		return err
	}
	defer keeper.Close()
	if a.datapath, err = datapath.Load(); err != nil {
		return err
	}
	defer a.datapath.Close()
	// Early, so that on a first install open connections are known by the time
	// that they are judged.
	if _, err := keeper.Ensure(); err != nil {
		return err
	}
	a.compiler = compiler.New(a.datapath, compiler.Options{Audit: a.options.Audit})
	a.flows = flows.NewRecorder(a.options.NodeName, a.datapath, a.inspect, os.Stdout)
	if err := a.restore(); err != nil {
		return err
	}
	listener, err := cniapi.Listen(cniapi.DefaultSocket)
	if err != nil {
		return err
	}

	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	defer broadcaster.Shutdown()
	broadcaster.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: a.core.Events("")})
	a.events = broadcaster.NewRecorder(runtime.NewScheme(), corev1.EventSource{Component: "picket-agent", Host: a.options.NodeName})
	a.registerMetrics()

	group, ctx := errgroup.WithContext(ctx)
	start := func(task func(context.Context)) {
		group.Go(func() error { task(ctx); return nil })
	}
	start(a.purger.Run)
	start(a.followPods)
	start(func(ctx context.Context) { a.options.Source(ctx, a.apply) })
	start(func(ctx context.Context) {
		// Sooner, a report would withdraw the claims of the pods that are starting.
		if a.await(ctx, func() bool { return a.pods != nil }) {
			a.reporter.Run(ctx)
		}
	})
	group.Go(func() error { return cniapi.Serve(ctx, listener, a) })
	start(a.explain)
	group.Go(func() error {
		if !a.await(ctx, func() bool { return a.pods != nil && a.checkpoint != nil }) {
			return nil
		}
		if err := a.takeOver(); err != nil {
			return err
		}
		// The kernel's type information and the first lists are garbage by now.
		debug.FreeOSMemory()
		a.keepUp(ctx, keeper)
		return nil
	})
	err = group.Wait()
	// A timer may yet commit, and the tables are about to be unmapped.
	a.mu.Lock()
	a.compiling = false
	a.mu.Unlock()
	if a.links != nil {
		a.links.Close()
	}
	return err
}

// takeOver fills the tables with every pod, and only then attaches them.
func (a *Agent) takeOver() error {
	if err := a.adopt(); err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.compiling = true
	if err := a.commitPods(); err != nil {
		return err
	}
	links, err := a.datapath.Attach(datapath.PinDir)
	if err != nil {
		return err
	}
	a.links = links
	a.logger.Info("Enforcing", "interfaces", len(a.interfaces), "checkpoint", a.inForce.Seq, "audit", a.options.Audit)
	return nil
}

// Ready says what keeps the agent from serving new pods, if anything.
func (a *Agent) Ready() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.waitingFor()
}

// WaitReady reports whether the agent became ready before the context ended.
func (a *Agent) WaitReady(ctx context.Context) bool {
	return a.await(ctx, func() bool { return a.waitingFor() == nil })
}

func (a *Agent) waitingFor() error {
	switch {
	case a.pods == nil:
		return errors.New("waiting for the API server to list the node's pods")
	case a.checkpoint == nil && a.options.SubjectLabels != nil:
		return errors.New("waiting for the API server to list the PolicyEndpoints")
	case a.checkpoint == nil:
		return errors.New("waiting for a checkpoint from picket-controller")
	case a.links == nil || !a.keptUp:
		return errors.New("attaching the programs")
	}
	return nil
}

// await reports whether a condition, which is tested under the lock, came true
// before the context ended.
func (a *Agent) await(ctx context.Context, condition func() bool) bool {
	defer context.AfterFunc(ctx, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.changed.Broadcast()
	})()
	a.mu.Lock()
	defer a.mu.Unlock()
	for !condition() {
		if ctx.Err() != nil {
			return false
		}
		a.changed.Wait()
	}
	return true
}

// commit puts all changes in force. After a failure, upkeep tries again.
func (a *Agent) commit() error {
	defer a.changed.Broadcast()
	if !a.compiling {
		return nil
	}
	result, err := a.compiler.Commit()
	a.followHandovers(result)
	if result.Settle != nil {
		a.settleLater(result.Settle)
	}
	if a.commitErr = nil; err != nil {
		a.commitErr = fmt.Errorf("loading the tables: %w", err)
		a.logger.Error(err, "Could not load the tables: the last verdicts hold")
		return a.commitErr
	}
	if result.Switched {
		a.logger.V(2).Info("Switched rules", "checkpoint", a.checkpoint.Seq, "rules", a.compiler.Stats().Rules, "rebuilt", result.Rebuilt)
	}
	if a.inForce == nil || *a.inForce != *a.checkpoint {
		a.inForce = a.checkpoint
		if a.keptUp {
			a.announce() // so that no report has the checkpoint without its faults
		}
		a.reporter.Within(a.reportDelay(result.Switched))
	}
	return nil
}

// settleLater gives other nodes time to read a batch that this one has just
// read. The watch reaches them at about the same moment, and less evenly in a
// large cluster.
func (a *Agent) settleLater(settle func()) {
	time.AfterFunc(300*time.Millisecond+time.Duration(a.compiler.Stats().Addresses)*10*time.Microsecond, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		settle()
		_ = a.commit() // upkeep tries again
	})
}

// followHandovers keeps other nodes' pods from inheriting connections, and from
// taking local pods' addresses. A local address is purged when its pod is added.
func (a *Agent) followHandovers(result compiler.Result) {
	for _, gone := range result.Withdrawn {
		if owner := a.owners[gone.Addr]; owner == nil {
			a.purger.Withdrawn(gone.Addr, gone.Pod)
		} else if owner.podID() != gone.Pod {
			owner.disputed = true
		}
	}
	for _, next := range result.Published {
		a.purger.Published(next.Addr, next.Pod)
		if owner := a.owners[next.Addr]; owner != nil && owner.podID() != next.Pod {
			owner.disputed = true
			a.reporter.Within(0)
			// The local pod may be gone, with its DEL missed.
			a.nudge()
		}
	}
}
