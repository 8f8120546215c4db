package publish_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	goruntime "runtime"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/test/workload"
)

// manyNamespaces has 25,000 namespaces, 100,000 pods and 75,000 policies.
func manyNamespaces() *workload.Cluster {
	c := workload.Empty(1000, 1)
	for i := range 25_000 {
		name := fmt.Sprint("n", i)
		c.AddNamespace(name, map[string]string{"team": name})
		c.AddApp(name, "a", 2, nil)
		c.AddApp(name, "b", 2, nil)
		c.AddPolicy(name, "deny", nil).Spec.PolicyTypes = nil
		for _, app := range []string{"a", "b"} {
			peer := workload.Peer{PodSelector: workload.Select("app", app)}
			c.AddPolicy(name, app, peer.PodSelector).From(nil, peer).To(nil, peer)
		}
	}
	return c
}

// samePods has 10,000 policies that each select the same 10,000 pods.
func samePods() *workload.Cluster {
	c := workload.Empty(100, 1)
	c.AddNamespace("n", map[string]string{})
	c.AddApp("n", "a", 10_000, nil)
	for i := range 10_000 {
		peer := workload.Peer{PodSelector: workload.Select("app", "a")}
		c.AddPolicy("n", fmt.Sprint("p", i), peer.PodSelector).From(nil, peer)
	}
	return c
}

func liveHeap() float64 {
	var stats goruntime.MemStats
	goruntime.GC()
	goruntime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc) / 1e6
}

// BenchmarkResolver goes from API objects to committed records, in memory. Its
// heap is all that stays once the objects are dropped, the records included.
func BenchmarkResolver(b *testing.B) {
	run := func(name string, generate func() *workload.Cluster) {
		b.Run(name, func(b *testing.B) {
			for range b.N {
				b.StopTimer()
				before, objects := liveHeap(), generate().Objects()
				goruntime.GC()
				b.StartTimer()
				r := newRig(b, usual, objects...)
				b.StopTimer()
				r.outcomes = nil
				b.ReportMetric(liveHeap()-before, "heap-MB")
				b.ReportMetric(float64(r.publisher.Stats().Pods), "pods")
				b.ReportMetric(float64(r.publisher.Stats().Policies), "policies")
			}
		})
	}
	run("many-namespaces", manyNamespaces)
	run("same-pods", samePods)
	for _, shape := range workload.Shapes {
		run(string(shape), func() *workload.Cluster { return workload.New(shape, scaled(10), 2) })
	}
}

func scaled(factor int) workload.Size {
	size := workload.Standard
	size.Namespaces, size.Nodes = size.Namespaces*factor, size.Nodes*factor
	return size
}

// BenchmarkEvent makes a change and undoes it, on a cluster and on one of ten times the size.
func BenchmarkEvent(b *testing.B) {
	for _, shape := range workload.Shapes {
		for _, factor := range []int{1, 10} {
			b.Run(fmt.Sprintf("%s/%dx", shape, factor), func(b *testing.B) {
				c := workload.New(shape, scaled(factor), 3)
				r, app := newRig(b, publish.Options{}, c.Objects()...), c.Apps[len(c.Apps)/2]
				peer := workload.Peer{PodSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": app.Name, "new": "set"}}}
				for name, object := range map[string]runtime.Object{
					"pod":    c.NewPod(app),
					"policy": c.AddPolicy(app.Namespace, "new", nil).From(workload.Ports(corev1.ProtocolTCP, 80, 80), peer).NetworkPolicy,
				} {
					b.Run(name, func(b *testing.B) {
						for b.Loop() {
							r.apply(object).drain()
							r.remove(object).drain()
							r.outcomes = nil
						}
					})
				}
			})
		}
	}
}

// BenchmarkChurn replaces pods of 150,000 for 5,000 agents, on a simulated clock
// and with instant writes. A replacement is two changes.
func BenchmarkChurn(b *testing.B) {
	const agents, seconds = 5000, 30
	for _, churn := range []struct {
		name                   string
		apps, perSecond, chunk int
	}{
		{"ten-rollouts", 10, 100, 0}, {"scattered", 15_000, 100, 0}, {"scattered-chunk-8", 15_000, 100, 8}, {"storm", 15_000, 1000, 0},
	} {
		b.Run(churn.name, func(b *testing.B) {
			c, random := workload.New(workload.Tenants, scaled(30), 4), rand.New(rand.NewPCG(4, 0))
			r := newRig(b, publish.Options{ChunkSize: churn.chunk, BatchPeriod: publish.DefaultBatchPeriod}, c.Objects()...)
			r.publisher.SetWatchers(agents)
			var writes, bytes float64
			var longest time.Duration
			r.refuse = func(write *publish.Write) error {
				encoded, err := json.Marshal(write.Record)
				writes, bytes = writes+1, bytes+float64(len(encoded)+serverBytes)
				longest = max(longest, r.now.Sub(write.Record.Spec.Triggered.Time))
				return err
			}
			for range b.N * seconds * churn.perSecond / 2 {
				app := c.Apps[random.IntN(churn.apps)*(len(c.Apps)/churn.apps)]
				old := app.Pods[0]
				app.Pods = append(app.Pods[1:], c.NewPod(app))
				r.apply(app.Pods[len(app.Pods)-1]).remove(old).after(2 * time.Second / time.Duration(churn.perSecond))
				for more := true; more; {
					_, more = r.step()
				}
			}
			elapsed := float64(b.N * seconds)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(writes/elapsed, "writes/s")
			b.ReportMetric(bytes*agents/elapsed/1e6, "MB/s")
			b.ReportMetric(longest.Seconds(), "longest-wait-s")
		})
	}
}
