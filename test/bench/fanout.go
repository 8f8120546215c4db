package main

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

// fanout changes 100 pods a second, half of them starting and half ending,
// first with no agents and then with many. The controller's write budget
// follows the number of nodes, so the cluster has as many PolicyNodes as
// the projection has nodes.
func (b *bench) fanout(ctx context.Context) ([]figure, error) {
	size := b.size
	size.Nodes = max(size.Nodes, b.agents)
	load := workload.New(workload.Tenants, size, b.seed)
	load.Services = nil
	return b.try(ctx, b.picketController(), workload.Tenants, load, (*trial).fanOut)
}

// serverLoad is what a spell of churn cost, each second.
type serverLoad struct{ changes, writes, kilobytes, cores float64 }

func (t *trial) fanOut(ctx context.Context) error {
	var reports []runtime.Object
	for i := range t.bench.largeNodes {
		reports = append(reports, &v1alpha1.PolicyNode{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("worker-", i), UID: uuid.NewUUID()}})
	}
	if err := t.Restore(ctx, reports); err != nil {
		return err
	}
	if err := t.settle(ctx, longQuiet); err != nil {
		return err
	}
	alone, err := t.loadServer(ctx)
	if err != nil {
		return err
	}
	agents := make([]agentWatches, t.bench.agents)
	for i := range agents {
		if err := agents[i].start(ctx, t.Lab, t.load.Nodes[i].Name); err != nil {
			return err
		}
	}
	if err := awaitIdle(ctx, t.APIServer, shortQuiet); err != nil {
		return err
	}
	mark := t.watch.mark()
	watched, err := t.loadServer(ctx)
	if err != nil {
		return err
	}
	sent, served := t.watch.since(mark).kilobytes(), 0
	for i := range agents {
		// Its count may include a bookmark or two.
		if float64(agents[i].received.Load()+1)/1000 >= sent {
			served++
		}
	}
	nodes, perAgent := float64(t.bench.largeNodes), (watched.cores-alone.cores)/float64(len(agents))
	projected := fmt.Sprintf("projected to %.0f nodes", nodes)
	t.figures = []figure{
		measured("received every write", "agents", float64(served)),
		measured("pod changes", "a second", watched.changes),
		measured("record writes", "a second", watched.writes),
		measured("sent to each agent", "kB/s", watched.kilobytes),
		measured("API server's CPU", "cores", watched.cores).against("no agents", alone.cores),
		measured("API server's CPU for one write to one agent", "µs", 1e6*perAgent/watched.writes),
		measured(projected+", sent", "MB/s", nodes*watched.kilobytes/1000),
		measured(projected+", CPU", "cores", nodes*perAgent),
	}
	return nil
}

func (t *trial) loadServer(ctx context.Context) (serverLoad, error) {
	mark, cpu, start := t.watch.mark(), cpuTime(t.APIServer), time.Now()
	arrivals, err := t.replace(ctx, t.load.Apps, max(1, int(t.bench.duration.Seconds()*changeRate/2)), changeRate/2)
	if err != nil {
		return serverLoad{}, err
	}
	// Writes that trail the churn are part of its cost.
	seconds := time.Since(start).Seconds()
	for _, a := range arrivals[max(0, len(arrivals)-3):] {
		if err := t.awaitPublished(ctx, mark, a.address); err != nil {
			return serverLoad{}, err
		}
	}
	err = t.settle(ctx, longQuiet)
	writes := t.watch.since(mark)
	return serverLoad{
		changes: 2 * float64(len(arrivals)) / seconds, writes: float64(len(writes)) / seconds,
		kilobytes: writes.kilobytes() / seconds, cores: (cpuTime(t.APIServer) - cpu).Seconds() / seconds,
	}, err
}

// agentWatches are an agent as the API server sees it: one connection, with
// watches of all records, of the node's pods and of its PolicyNode.
type agentWatches struct{ received atomic.Int64 }

func (a *agentWatches) Write(data []byte) (int, error) {
	a.received.Add(int64(len(data)))
	return len(data), nil
}

func (a *agentWatches) start(ctx context.Context, l *lab.Lab, node string) error {
	// A config with a dialler of its own gets a connection of its own.
	client, err := kubernetes.NewForConfig(rest.CopyConfig(l.Config))
	if err != nil {
		return err
	}
	const picket = "/apis/picket.dev/v1alpha1/"
	for _, w := range []struct {
		path, fields, accept string
		to                   io.Writer
	}{
		{picket + "policyrecords", "", "application/json", a},
		{picket + "policynodes", metav1.ObjectNameField + "=" + node, "application/json", io.Discard},
		{"/api/v1/pods", "spec.nodeName=" + node, "application/vnd.kubernetes.protobuf", io.Discard},
	} {
		stream, err := client.RESTClient().Get().AbsPath(w.path).SetHeader("Accept", w.accept).Param("fieldSelector", w.fields).
			Param("watch", "true").Param("sendInitialEvents", "false").Param("resourceVersionMatch", "NotOlderThan").Stream(ctx)
		if err != nil {
			return err
		}
		go func() {
			defer stream.Close()
			_, _ = io.Copy(w.to, stream) // an early end shows in the count
		}()
	}
	return nil
}
