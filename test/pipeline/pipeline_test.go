// Package pipeline runs API objects through the controller's core, the agent's
// core and the BPF program, and compares the verdicts with the reference's. The
// program runs in the real kernel, but is attached to nothing.
package pipeline

import (
	"net/netip"
	"os"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/watch"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/digest"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

// here is the node whose agent is under test.
const here = "here"

func generate(seed uint64) *scenario.Generator {
	node := func(name, v4, v6, pods4, pods6 string) scenario.Node {
		return scenario.Node{
			Name:      name,
			Addresses: []netip.Addr{netip.MustParseAddr(v4), netip.MustParseAddr(v6)},
			PodRanges: []netip.Prefix{netip.MustParsePrefix(pods4), netip.MustParsePrefix(pods6)},
		}
	}
	return scenario.New(seed, scenario.Options{
		Nodes: []scenario.Node{
			node(here, "192.0.2.1", "fd00:1::1", "10.244.1.0/24", "fd00:244:1::/64"),
			node("there", "192.0.2.2", "fd00:1::2", "10.244.2.0/24", "fd00:244:2::/64"),
		},
		GuardRails: seed%4 != 0, Audit: seed%2 == 1, Skew: true,
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func loadKernel(t *testing.T) *datapath.Datapath {
	t.Helper()
	if os.Geteuid() != 0 && os.Getenv("CI") != "true" {
		t.Skip("loading BPF programs needs root")
	}
	kernel, err := datapath.Load()
	must(t, err)
	t.Cleanup(func() { must(t, kernel.Close()) })
	return kernel
}

// pipeline is a controller, the records, and one node's agent.
type pipeline struct {
	*testing.T
	now       time.Time
	resolver  *resolve.Resolver
	publisher *publish.Publisher
	store     publish.MemoryStore

	kernel   *datapath.Datapath
	options  compiler.Options
	gate     stream.Gate
	compiler *compiler.Compiler
	// locals are the node's pods, by UID.
	locals map[string]compiler.Local
}

// newPipeline returns one that has settled on a cluster.
func newPipeline(t *testing.T, kernel *datapath.Datapath, options compiler.Options, cluster *reference.Cluster) *pipeline {
	p := &pipeline{T: t, now: time.Unix(0, 0), kernel: kernel, options: options}
	p.startController(cluster)
	p.publish(nil)
	p.startAgent(cluster)
	return p
}

// startController has a new leader take over the records.
func (p *pipeline) startController(cluster *reference.Cluster) {
	p.resolver = resolve.New()
	for _, object := range scenario.Objects(cluster) {
		p.resolver.Apply(object)
	}
	// With small batches, a change spans several records.
	p.publisher = publish.New(p.resolver, publish.Options{ChunkSize: 2})
	p.publisher.Relist(p.now, p.store.List(), p.store.Version())
	p.publisher.Lead()
}

// startAgent compiles the stored records from nothing.
func (p *pipeline) startAgent(cluster *reference.Cluster) {
	p.gate, p.compiler, p.locals = stream.Gate{}, compiler.New(p.kernel, p.options), nil
	p.runPods(cluster, true)
	change := p.gate.Replace(p.store.List())
	if change == nil {
		p.Fatal("the records do not add up to the checkpoint")
	}
	must(p.T, p.compiler.Apply(change))
	p.commit()
}

func (p *pipeline) tellController(event scenario.Event) {
	if event.New == nil {
		p.resolver.Remove(event.Old)
	} else {
		p.resolver.Apply(event.New)
	}
}

// publish lets the controller write all that it wants to.
func (p *pipeline) publish(watcher func(publish.Event)) {
	p.now = p.store.Drain(p.publisher, p.now, watcher)
	must(p.T, p.publisher.Err())
}

// tellAgent reports whether a write got past the gate.
func (p *pipeline) tellAgent(event publish.Event) bool {
	if event.Type == watch.Deleted {
		p.gate.Delete(event.Record.Name)
		return false
	}
	change := p.gate.Put(event.Record)
	must(p.T, p.compiler.Apply(change))
	return change != nil
}

// runPods gives the agent a cluster's local pods. New ones wait in CNI until a
// call with start.
func (p *pipeline) runPods(cluster *reference.Cluster, start bool) {
	locals := map[string]compiler.Local{}
	for _, pod := range cluster.Pods {
		if key := string(pod.UID); isLocal(pod) && len(pod.Status.PodIPs) > 0 {
			locals[key] = compiler.Local{
				Namespace: pod.Namespace, Name: pod.Name, ID: digest.Pod(pod.UID), Labels: pod.Labels,
				Ports: podinfo.NamedPorts(pod), Addresses: scenario.Addresses(pod), Started: start || p.locals[key].Started,
			}
		}
	}
	for key := range p.locals {
		if _, stays := locals[key]; !stays {
			p.compiler.DeleteLocal(key)
		}
	}
	for key, local := range locals {
		p.compiler.SetLocal(key, local)
	}
	p.locals = locals
}

func isLocal(pod *corev1.Pod) bool {
	return pod != nil && pod.Spec.NodeName == here && reference.Live(pod)
}

func (p *pipeline) commit() {
	p.Helper()
	result, err := p.compiler.Commit()
	must(p.T, err)
	// There are no other agents to wait for.
	if result.Settle != nil {
		result.Settle()
		p.commit()
	}
}
