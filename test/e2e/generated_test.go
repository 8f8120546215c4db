package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/test/cyclonus"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

func TestCyclonus(t *testing.T) {
	cases := cyclonus.Load(t)
	if len(cases) == 0 {
		return
	}
	r := newScene(t).replay()
	for _, c := range cases {
		for _, step := range c.Steps {
			for _, pod := range step.Cluster.Pods {
				holds := func(node *lab.Node) bool { return node.PodCIDR(lab.IPv4).Contains(scenario.Addresses(pod)[0]) }
				pod.Spec.NodeName = cluster.Nodes[slices.IndexFunc(cluster.Nodes, holds)].Name
			}
		}
	}

	first := cases[0].Steps[0]
	r.become(&reference.Cluster{Namespaces: first.Cluster.Namespaces, Pods: first.Cluster.Pods})
	var paths []lab.Probe
	for _, expected := range first.Expected {
		paths = append(paths, r.probe(expected.Flow, true))
	}
	cluster.MustExpect(t, paths...)

	verdicts := 0
	for _, c := range cases {
		for i, step := range c.Steps {
			r.become(step.Cluster)
			r.settle()
			var probes []lab.Probe
			for _, expected := range step.Expected {
				probes = append(probes, r.probe(expected.Flow, expected.Allowed))
			}
			if err := cluster.Expect(t.Context(), probes...); err != nil {
				t.Fatalf("%s (%s), step %d: %v\n%s", c.ID, c.Description, i+1, err, dump(step.Cluster.Policies))
			}
			verdicts += len(probes)
		}
	}
	t.Logf("%d cases, %d verdicts", len(cases), verdicts)
}

func dump(objects any) string {
	text, err := yaml.Marshal(objects)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

func TestRandomChangesAgreeWithTheReference(t *testing.T) {
	const rounds, eventsPerRound = 10, 4
	s := newScene(t)
	for seed, options := range []scenario.Options{{}, {GuardRails: true}, {GuardRails: true, Audit: true}} {
		options.Outside = lab.Addrs("198.51.100.7", "203.0.113.200", "2001:db8:1::7", "2001:db8:ffff::c8")
		for _, node := range cluster.Nodes {
			options.Nodes = append(options.Nodes, scenario.Node{
				Name:      node.Name,
				Addresses: []netip.Addr{node.Addr(lab.IPv4), node.Addr(lab.IPv6)},
				PodRanges: []netip.Prefix{node.PodCIDR(lab.IPv4), node.PodCIDR(lab.IPv6)},
			})
		}
		s.run(fmt.Sprint("seed ", seed), func(s *scene) {
			r, generator := s.replay(), scenario.New(uint64(seed), options)
			start := generator.Cluster()
			var plain []*corev1.Namespace
			for _, namespace := range start.Namespaces {
				namespace = namespace.DeepCopy()
				namespace.Annotations = nil
				plain = append(plain, namespace)
			}
			r.become(&reference.Cluster{Nodes: start.Nodes, Namespaces: plain, Pods: start.Pods})
			r.expectTheReference(generator.Addresses())

			r.become(start)
			r.expectTheReference(generator.Addresses())
			for range rounds {
				for range eventsPerRound {
					event := generator.Next()
					s.Log(event)
					r.apply(event)
				}
				r.expectTheReference(generator.Addresses())
			}
		})
	}
}

// expectTheReference probes between all addresses in use, with a pod at one end or both.
func (r *replay) expectTheReference(addresses []netip.Addr) {
	r.Helper()
	addresses = slices.DeleteFunc(addresses, func(address netip.Addr) bool { return r.endAt(address) == nil })
	var probes []lab.Probe
	for _, from := range addresses {
		for _, to := range addresses {
			if from == to || from.Is4() != to.Is4() || r.state.PodAt(from) == nil && r.state.PodAt(to) == nil {
				continue
			}
			for _, target := range scenario.Targets(scenario.Ports...) {
				flow := reference.Flow{From: from, To: to, Protocol: target.Protocol, Port: target.Port}
				if node, isNode := r.endAt(from).(*lab.Node); isNode {
					flow.OpenedByNode = node.Name
				}
				probes = append(probes, r.probe(flow, r.state.Judge(flow).Allowed()))
			}
		}
	}
	r.settle()
	if err := cluster.Expect(r.Context(), probes...); err != nil {
		r.Fatalf("%v\n%s", err, dump(r.state))
	}
}
