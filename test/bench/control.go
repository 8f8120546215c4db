package main

import (
	"context"
	"fmt"
	"slices"
	"syscall"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

const (
	// longQuiet outlasts a batch period of one second, and shortQuiet only a burst of writes.
	longQuiet  = 1200 * time.Millisecond
	shortQuiet = 150 * time.Millisecond
	// restPerWrite lets a limit of 20 writes a second recover between events.
	restPerWrite = 50 * time.Millisecond
	longestRest  = 5 * time.Second
	replaceRate  = 20
)

// controller is an engine's control plane.
type controller struct {
	name     string
	resource schema.GroupVersionResource
	// start starts the first replica, or a standby.
	start func(l *lab.Lab, standby bool) (*lab.Daemon, error)
	// prepare, if set, readies the cluster before the first start.
	prepare step
}

func (b *bench) picketController() controller {
	return controller{name: "Picket", resource: policyRecords, start: func(l *lab.Lab, _ bool) (*lab.Daemon, error) {
		return l.StartController(b.daemonOptions("--leader-elect=true"))
	}}
}

func (b *bench) peerController() controller {
	resource, _ := parseResource(b.records) // checked with the flags
	return controller{name: b.controller.name, resource: resource, start: func(l *lab.Lab, standby bool) (*lab.Daemon, error) {
		host := l.Control
		if standby {
			host = l.Outside.Host // where its ports are free
		}
		p, err := host.Start("peer-controller", "env", b.controller.arguments()...)
		return &lab.Daemon{Process: p}, err
	}}
}

// trial puts one controller through events, on a cluster of its own.
type trial struct {
	*cluster
	bench   *bench
	shape   workload.Shape
	engine  controller
	leader  *lab.Daemon
	watch   *recorder
	figures []figure
}

type step func(*trial, context.Context) error

func (b *bench) try(ctx context.Context, engine controller, shape workload.Shape, load *workload.Cluster, steps ...step) ([]figure, error) {
	b.say("%s, on %s: %d pods, %d policies", engine.name, shape, len(load.Pods), len(load.Policies))
	c, err := b.startCluster(ctx, load, lab.Options{})
	if err != nil {
		return nil, err
	}
	defer c.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	t := &trial{cluster: c, bench: b, shape: shape, engine: engine}
	steps = append([]step{(*trial).coldStart}, steps...)
	if engine.prepare != nil {
		steps = append([]step{engine.prepare}, steps...)
	}
	for _, step := range steps {
		if err := step(t, ctx); err != nil {
			return nil, fmt.Errorf("%s: %w", engine.name, err)
		}
	}
	return t.figures, t.watch.broken()
}

func controlRow(shape workload.Shape) func(*bench, context.Context) ([]figure, error) {
	return func(b *bench, ctx context.Context) ([]figure, error) {
		try := func(engine controller) ([]figure, error) {
			return b.try(ctx, engine, shape, workload.New(shape, b.size, b.seed),
				(*trial).newPods, (*trial).replaceScraper, (*trial).relabel, (*trial).churn, (*trial).handOver)
		}
		figures, err := try(b.picketController())
		if err == nil && b.controller.given() {
			var others []figure
			others, err = try(b.peerController())
			figures = pair(figures, b.controller.name, others)
		}
		return prefixed(string(shape), figures), err
	}
}

// shapes compares Picket with itself: on other clusters, and on Tenants.
func (b *bench) shapes(ctx context.Context) (all []figure, err error) {
	try := func(shape workload.Shape, size workload.Size) ([]figure, error) {
		load := workload.New(shape, size, b.seed)
		load.Services = nil // slow to create, and Picket reads none
		return b.try(ctx, b.picketController(), shape, load, (*trial).newPods)
	}
	usual, err := try(workload.Tenants, b.size)
	if err != nil {
		return nil, err
	}
	for _, shape := range []workload.Shape{workload.Huge, workload.Unique, workload.Unindexed, workload.Blocks, workload.Tenants} {
		name, size := string(shape), b.size
		if shape == workload.Tenants {
			name, size.Namespaces, size.Nodes = fmt.Sprint("tenants × ", b.growth), size.Namespaces*b.growth, size.Nodes*b.growth
		}
		figures, err := try(shape, size)
		if err != nil {
			return nil, err
		}
		for _, f := range prefixed(name, pair(figures, "Picket on tenants", usual)) {
			f.Charted = false // the chart is of rivals
			all = append(all, f)
		}
	}
	return all, nil
}

func (t *trial) report(figures ...figure) { t.figures = append(t.figures, figures...) }

// reportWrites reports what each node received since a mark, for each of some events.
func (t *trial) reportWrites(name string, mark, events int, charted bool) {
	writes := t.watch.since(mark)
	sent := measured(name+", sent to each node", "kB", writes.kilobytes()/float64(events))
	sent.Charted = charted
	t.report(measured(name, "writes", float64(len(writes))/float64(events)), sent)
}

// settle returns once the leader has neither written nor worked for a while.
func (t *trial) settle(ctx context.Context, quiet time.Duration) error {
	for {
		mark := t.watch.mark()
		if err := awaitIdle(ctx, t.leader.Process, quiet); err != nil || t.watch.mark() == mark {
			return err
		}
	}
}

// rest follows the writes since a mark with a pause in proportion.
func (t *trial) rest(ctx context.Context, mark int) error {
	writes := t.watch.since(mark)
	if len(writes) == 0 {
		return nil
	}
	return sleep(ctx, time.Until(writes[len(writes)-1].at.Add(min(time.Duration(len(writes))*restPerWrite, longestRest))))
}

func (t *trial) awaitPublished(ctx context.Context, mark int, address string) error {
	return await(ctx, t.leader.Process, address+" is published", 50*time.Millisecond, func() bool {
		fresh := t.watch.since(mark)
		mark += len(fresh)
		return !fresh.first(address).IsZero()
	})
}

func (t *trial) coldStart(ctx context.Context) (err error) {
	start := time.Now()
	if t.leader, err = t.engine.start(t.Lab, false); err != nil {
		return err
	}
	go t.bench.profile(ctx, t.leader, "controller-start-"+string(t.shape), "profile?seconds=5")
	if t.watch, err = record(ctx, t.Lab, t.engine.resource); err != nil {
		return fmt.Errorf("%w\n%s", err, t.LogTails())
	}
	err = await(ctx, t.leader.Process, "every policy is published", 100*time.Millisecond, func() bool { return t.watch.mark() >= len(t.load.Policies) })
	if err != nil {
		return err
	}
	if err := t.settle(ctx, longQuiet); err != nil {
		return err
	}
	memory, err := memoryOf(t.leader.Process)
	if err != nil {
		return err
	}
	writes := t.watch.since(0)
	t.report(
		measured("cold start", "s", writes[len(writes)-1].at.Sub(start).Seconds()).charted(),
		measured("cold start, CPU", "s", cpuTime(t.leader.Process).Seconds()),
		inMiB("cold start, peak RSS", memory.VmHWM),
	)
	t.reportWrites("cold start", 0, 1, false)
	t.bench.profile(ctx, t.leader, "controller-heap-"+string(t.shape), "heap?gc=1")
	return t.rest(ctx, 0)
}

func (t *trial) newPods(ctx context.Context) error {
	first, cpu := t.watch.mark(), cpuTime(t.leader.Process)
	var arrivals []arrival
	for range t.bench.samples {
		mark := t.watch.mark()
		// The pause keeps the work of the pod's creation out of the timing.
		a, err := t.startPod(ctx, t.load.NewPod(t.anyApp()), 20*time.Millisecond)
		if err != nil {
			return err
		}
		arrivals = append(arrivals, a)
		if err := t.awaitPublished(ctx, mark, a.address); err != nil {
			return err
		}
		if err := t.settle(ctx, shortQuiet); err != nil {
			return err
		}
		if err := t.rest(ctx, mark); err != nil {
			return err
		}
	}
	if err := t.settle(ctx, longQuiet); err != nil {
		return err
	}
	cpu = cpuTime(t.leader.Process) - cpu
	var delays, totals []time.Duration
	for _, a := range arrivals {
		published, err := t.watch.since(first).last(a.address)
		if err != nil {
			return err
		}
		delays, totals = append(delays, published.Sub(a.answered)), append(totals, published.Sub(a.sent))
	}
	t.reportWrites("new pod", first, len(arrivals), true)
	t.report(
		inMillis("new pod, CPU", cpu/time.Duration(len(arrivals))),
		inMillis("new pod until published, p50", median(delays)).charted(),
		inMillis("the same with the status write, p50", median(totals)),
	)
	return nil
}

func (t *trial) replaceScraper(ctx context.Context) error {
	mark := t.watch.mark()
	if _, err := t.replace(ctx, []*workload.App{t.load.Scraper}, 1, 1); err != nil {
		return err
	}
	if err := t.settle(ctx, longQuiet); err != nil {
		return err
	}
	t.reportWrites("monitoring pod replaced", mark, 1, false)
	return t.rest(ctx, mark)
}

// relabel takes a label from the namespace that most policies select, and gives it back.
func (t *trial) relabel(ctx context.Context) error {
	namespace, key, value := workload.Monitoring, workload.PurposeLabel, workload.Monitoring
	if t.shape == workload.Wide {
		namespace, key, value = t.anyApp().Namespace, "env", "prod"
	}
	first := t.watch.mark()
	for _, value := range []string{"other", value} {
		mark, patch := t.watch.mark(), fmt.Appendf(nil, `{"metadata":{"labels":{%q:%q}}}`, key, value)
		if _, err := t.Client.CoreV1().Namespaces().Patch(ctx, namespace, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
			return err
		}
		if err := await(ctx, t.leader.Process, "the label is published", 50*time.Millisecond, func() bool { return t.watch.mark() > mark }); err != nil {
			return err
		}
		if err := t.settle(ctx, longQuiet); err != nil {
			return err
		}
		if err := t.rest(ctx, mark); err != nil {
			return err
		}
	}
	t.reportWrites("namespace relabelled", first, 2, false)
	return nil
}

func (t *trial) churn(ctx context.Context) error {
	mark := t.watch.mark()
	arrivals, err := t.replace(ctx, t.busy, t.bench.replaced, replaceRate)
	if err != nil {
		return err
	}
	if err := t.settle(ctx, longQuiet); err != nil {
		return err
	}
	var delays []time.Duration
	for _, a := range arrivals {
		if err := t.awaitPublished(ctx, mark, a.address); err != nil {
			return err
		}
		delays = append(delays, t.watch.since(mark).first(a.address).Sub(a.answered))
	}
	name := fmt.Sprintf("%d pods replaced", len(arrivals))
	t.reportWrites(name, mark, 1, false)
	t.report(inMillis(name+", p99 delay", percentile(delays, 0.99)).charted(), inMillis(name+", longest delay", slices.Max(delays)))
	return nil
}

// handOver ends the leader while a warm standby waits, and starts a pod.
func (t *trial) handOver(ctx context.Context) error {
	standby, err := t.engine.start(t.Lab, true)
	if err != nil {
		return err
	}
	if err := awaitIdle(ctx, standby.Process, longQuiet); err != nil {
		return err
	}
	mark, start := t.watch.mark(), time.Now()
	if err := t.leader.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	// Otherwise the old leader might still publish the pod.
	if err := await(ctx, standby.Process, "the leader has ended", time.Millisecond, func() bool { return !t.leader.Running() }); err != nil {
		return err
	}
	t.leader = standby
	a, err := t.startPod(ctx, t.load.NewPod(t.anyApp()), 0)
	if err != nil {
		return err
	}
	if err := t.awaitPublished(ctx, mark, a.address); err != nil {
		return err
	}
	t.report(inMillis("leader hand-over", t.watch.since(mark).first(a.address).Sub(start)).charted())
	return nil
}
