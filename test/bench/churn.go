package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

// cluster is a workload in a lab, whose generated pods come and go.
type cluster struct {
	*lab.Lab
	load   *workload.Cluster
	random *rand.Rand
	// pods speaks protobuf, as kubelet does.
	pods kubernetes.Interface
	// busy are the apps that events happen to: those that every shape publishes.
	busy []*workload.App
}

func (b *bench) startCluster(ctx context.Context, load *workload.Cluster, options lab.Options) (*cluster, error) {
	l, err := lab.Start(ctx, options)
	if err != nil {
		return nil, err
	}
	c := &cluster{Lab: l, load: load, random: rand.New(rand.NewPCG(b.seed, 1))}
	prod := map[string]bool{}
	for _, namespace := range load.Namespaces {
		prod[namespace.Name] = namespace.Labels["env"] == "prod"
	}
	c.busy = slices.DeleteFunc(slices.Clone(load.Apps), func(app *workload.App) bool { return !prod[app.Namespace] })
	config := *l.Config
	config.ContentType = "application/vnd.kubernetes.protobuf"
	if c.pods, err = kubernetes.NewForConfig(&config); err == nil {
		err = load.Load(ctx, l)
	}
	if err == nil {
		err = awaitIdle(ctx, l.APIServer, 200*time.Millisecond)
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return c, nil
}

func (c *cluster) anyApp() *workload.App { return c.busy[c.random.IntN(len(c.busy))] }

// arrival is the status write that gave a pod its address.
type arrival struct {
	address        string
	sent, answered time.Time
}

// startPod creates a pod, and reports its address after a pause.
func (c *cluster) startPod(ctx context.Context, pod *corev1.Pod, pause time.Duration) (a arrival, err error) {
	if pod, err = workload.CreatePod(ctx, c.pods, pod); err != nil {
		return a, err
	}
	if err := sleep(ctx, pause); err != nil {
		return a, err
	}
	a.address, a.sent = pod.Status.PodIP, time.Now()
	_, err = workload.ReportPod(ctx, c.pods, pod)
	a.answered = time.Now()
	return a, err
}

// replace starts a pod for each of some apps, at a rate, and then deletes one
// that the app began with. Pods of one app are not replaced together, which
// would let their writes merge.
func (c *cluster) replace(ctx context.Context, apps []*workload.App, pods, perSecond int) ([]arrival, error) {
	var victims []*workload.App
	for _, app := range apps {
		victims = append(victims, slices.Repeat([]*workload.App{app}, len(app.Pods))...)
	}
	c.random.Shuffle(len(victims), func(i, j int) { victims[i], victims[j] = victims[j], victims[i] })
	arrivals := make([]arrival, min(pods, len(victims)))
	err := paced(ctx, len(arrivals), perSecond, func(i int) func(context.Context) error {
		app := victims[i]
		at := c.random.IntN(len(app.Pods))
		old, next := app.Pods[at], c.load.NewPod(app)
		app.Pods = slices.Delete(app.Pods, at, at+1)
		return func(ctx context.Context) (err error) {
			if arrivals[i], err = c.startPod(ctx, next, 0); err != nil {
				return err
			}
			return c.pods.CoreV1().Pods(old.Namespace).Delete(ctx, old.Name, *metav1.NewDeleteOptions(0))
		}
	})
	return arrivals, err
}

// paced starts jobs on time, whether or not earlier ones are done. They are
// prepared one at a time, so that a seed decides them.
func paced(ctx context.Context, jobs, perSecond int, prepare func(int) func(context.Context) error) error {
	group, jobCtx := errgroup.WithContext(ctx)
	group.SetLimit(32)
	start := time.Now()
	for i := range jobs {
		job := prepare(i)
		if sleep(jobCtx, time.Until(start.Add(time.Duration(i)*time.Second/time.Duration(perSecond)))) != nil {
			break
		}
		group.Go(func() error { return job(jobCtx) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}
