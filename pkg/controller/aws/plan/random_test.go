package plan_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	networkingv1 "k8s.io/api/networking/v1"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/controller/aws/plan"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

// allows is an agent's reading of the objects, for one end of a flow.
func allows(objects []*awsv1alpha1.PolicyEndpoint, direction networkingv1.PolicyType, subject, peer netip.Addr, to scenario.Target) bool {
	parents := map[awsv1alpha1.PolicyRef]bool{}
	for _, object := range objects {
		if slices.ContainsFunc(object.Spec.PodSelectorEndpoints, func(t awsv1alpha1.Target) bool { return t.PodIP == subject.String() }) {
			parents[object.Spec.PolicyRef] = true
		}
	}
	isolated := false
	for _, object := range objects {
		if !parents[object.Spec.PolicyRef] {
			continue
		}
		entries := object.Spec.Ingress
		if direction == networkingv1.PolicyTypeEgress {
			entries = object.Spec.Egress
		}
		isolated = isolated || len(entries) > 0 || slices.Contains(object.Spec.PodIsolation, direction)
		for _, entry := range entries {
			covers := entry.CIDR == peer.String() || strings.Contains(entry.CIDR, "/") && netip.MustParsePrefix(entry.CIDR).Contains(peer)
			if covers && (len(entry.Ports) == 0 || slices.ContainsFunc(entry.Ports, func(p awsv1alpha1.Port) bool {
				return p.Protocol == to.Protocol && (p.Port == 0 || p.Port <= to.Port && to.Port <= max(p.Port, p.EndPort))
			})) {
				return true
			}
		}
	}
	return !isolated
}

// The objects never allow more than the reference, nor less unless a loss was
// reported, and a planner that starts afresh finds nothing to write.
func TestRandomChanges(t *testing.T) {
	for seed := range uint64(25) {
		generator, random := scenario.New(seed, scenario.Options{}), rand.New(rand.NewPCG(seed, 1))
		addrs, targets := generator.Addresses(), scenario.Targets(scenario.Ports...)
		anyAddr := func() netip.Addr { return addrs[random.IntN(len(addrs))] }
		r := newRig(t, plan.Options{ChunkSize: 1 + random.IntN(8)})
		for _, object := range scenario.Objects(generator.Cluster()) {
			r.apply(object)
		}
		for step := range 60 {
			if event := generator.Next(); event.New == nil {
				r.remove(event.Old)
			} else {
				r.apply(event.New)
			}
			if n := random.IntN(9); n < 3 {
				r.service(fmt.Sprint("s", n), fmt.Sprint("10.96.0.", n), portMap{80: 81, 443: 80}, anyAddr().String(), anyAddr().String())
			}
			if random.IntN(3) == 0 {
				continue
			}
			r.sync()
			objects, cluster := r.objects(), generator.Cluster()
			exact := !slices.ContainsFunc(r.lost, func(loss string) bool { return strings.Contains(loss, "named port") })
			for range 100 {
				from, to, target := anyAddr(), anyAddr(), targets[random.IntN(len(targets))]
				flow := reference.Flow{From: from, To: to, Protocol: target.Protocol, Port: target.Port}
				want := cluster.Judge(flow)
				if from.Is4() != to.Is4() || want.Egress.Reason == reference.Itself {
					continue
				}
				egress := allows(objects, networkingv1.PolicyTypeEgress, from, to, target)
				ingress := allows(objects, networkingv1.PolicyTypeIngress, to, from, target)
				if egress != want.Egress.Allowed || ingress != want.Ingress.Allowed && (ingress || exact) {
					t.Fatalf("seed %d, step %d: %v has egress %v and ingress %v, want %v", seed, step, flow, egress, ingress, want)
				}
			}
			if step%10 == 9 {
				r.now = r.now.Add(time.Minute)
				r.sync()
				r.restart()
				r.expectWrites()
			}
		}
	}
}
