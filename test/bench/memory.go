package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

func (b *bench) memory(ctx context.Context) (all []figure, err error) {
	large := b.size
	large.Namespaces = max(1, b.largePods/(large.Apps*large.Replicas))
	for _, size := range []workload.Size{b.size, large} {
		figures, err := b.weighAgent(ctx, workload.New(workload.Tenants, size, b.seed))
		if err != nil {
			return nil, err
		}
		all = append(all, figures...)
	}
	return all, nil
}

// weighAgent runs an agent on a cluster's records. Only its own pods are in the
// API server, which would need many gigabytes for the rest.
func (b *bench) weighAgent(ctx context.Context, load *workload.Cluster) ([]figure, error) {
	name := fmt.Sprintf("%d pods and %d local", len(load.Pods), b.localPods)
	b.say("%s", name)
	l, err := lab.Start(ctx, lab.Options{Nodes: make([]lab.NodeOptions, 1)})
	if err != nil {
		return nil, err
	}
	defer l.Close()
	node, objects := l.Nodes[0], load.Objects()
	random, addr := rand.New(rand.NewPCG(b.seed, 1)), node.PodCIDR(lab.IPv4).Addr().Next()
	var locals []*lab.Pod
	for i := range b.localPods {
		addr = addr.Next()
		spec := specOf(load.NewPod(load.Apps[random.IntN(len(load.Apps))]), fmt.Sprint("local-", i))
		spec.Addrs = []netip.Addr{addr}
		pod := node.NewPod(spec)
		if err := pod.Create(ctx); err != nil {
			return nil, err
		}
		locals, objects = append(locals, pod), append(objects, running(pod.Object, addr))
	}
	var records []runtime.Object
	var batches []string
	for _, record := range publish.Snapshot(objects) {
		records = append(records, record)
		if len(record.Spec.Endpoints) > 0 && record.Spec.Namespace == load.Apps[0].Namespace {
			batches = append(batches, record.Name)
		}
	}
	if err := l.Restore(ctx, records); err != nil {
		return nil, err
	}

	start := time.Now()
	if err := b.startAgent(ctx, node); err != nil {
		return nil, err
	}
	ready, cpu := time.Since(start), cpuTime(node.Agent.Process)
	go b.profile(ctx, node.Agent, fmt.Sprint("agent-pods-", len(load.Pods)), "profile?seconds=10")
	for _, pod := range locals {
		if err := pod.Start(ctx); err != nil {
			return nil, err
		}
	}
	if err := awaitIdle(ctx, node.Agent.Process, longQuiet); err != nil {
		return nil, err
	}
	started, moves := cpuTime(node.Agent.Process), movesPerSample*b.samples
	for i := range moves {
		if err := movePeer(ctx, l, batches[i%len(batches)], load.NewPod(load.Apps[0]).Status.PodIP); err != nil {
			return nil, err
		}
	}
	if err := awaitIdle(ctx, node.Agent.Process, shortQuiet); err != nil {
		return nil, err
	}
	moved := cpuTime(node.Agent.Process)
	addresses, err := node.Agent.Metric(ctx, "picket_agent_addresses")
	if err != nil {
		return nil, err
	}
	maps, resident, err := mapBytes(ctx, node.Agent)
	if err != nil {
		return nil, err
	}
	memory, err := memoryOf(node.Agent.Process)
	b.profile(ctx, node.Agent, fmt.Sprint("agent-heap-", len(load.Pods)), "heap?gc=1")
	return prefixed(name, []figure{
		measured("known to the agent", "addresses", addresses),
		inMiB("RSS and maps", memory.VmRSS+maps-resident),
		inMiB("of that, maps", maps),
		inMiB("of that, the program's file", memory.RssFile-min(resident, memory.RssFile)),
		inMiB("peak RSS", memory.VmHWM),
		measured("start until ready", "s", ready.Seconds()),
		measured("start until ready, CPU", "s", cpu.Seconds()),
		inMillis("a local pod's start, CPU", (started-cpu)/time.Duration(len(locals))),
		inMillis("another node's pod's change, CPU", (moved-started)/time.Duration(moves)),
	}), err
}

// movesPerSample makes the changes many enough to include garbage collections.
const movesPerSample = 100

// movePeer gives a batch's first pod another address, as the controller would.
func movePeer(ctx context.Context, l *lab.Lab, batch, address string) error {
	patch := fmt.Appendf(nil, `[{"op":"replace","path":"/spec/endpoints/0/pods/0/ips/0","value":%q}]`, address)
	_, err := l.Picket.PicketV1alpha1().PolicyRecords().Patch(ctx, batch, types.JSONPatchType, patch, metav1.PatchOptions{})
	return err
}

func running(pod *corev1.Pod, addr netip.Addr) *corev1.Pod {
	pod = pod.DeepCopy()
	pod.Status = corev1.PodStatus{Phase: corev1.PodRunning, PodIP: addr.String(), PodIPs: []corev1.PodIP{{IP: addr.String()}}}
	return pod
}

var (
	mapSize     = regexp.MustCompile(`(?ms)^map_type:.*^memlock:\s+(\d+)`)
	mapResident = regexp.MustCompile(`(?ms)bpf-map$.*?^Rss:\s+(\d+) kB`)
)

// mapBytes adds up the maps that the agent has open, and its tables, which it
// only has mapped. It also returns how much of that its RSS includes.
func mapBytes(ctx context.Context, agent *lab.Daemon) (all, resident uint64, err error) {
	tables, err := agent.Metric(ctx, "picket_agent_table_bytes")
	proc := fmt.Sprint("/proc/", agent.Pid())
	return uint64(tables) + sumIn(proc+"/fdinfo/*", mapSize), sumIn(proc+"/smaps", mapResident) << 10, err
}

// sumIn adds up the numbers that an expression finds in some files.
func sumIn(pattern string, number *regexp.Regexp) (sum uint64) {
	files, _ := filepath.Glob(pattern)
	for _, file := range files {
		text, _ := os.ReadFile(file) // a descriptor that has been closed is no map
		for _, match := range number.FindAllSubmatch(text, -1) {
			value, _ := strconv.ParseUint(string(match[1]), 10, 64) // it is all digits
			sum += value
		}
	}
	return sum
}
