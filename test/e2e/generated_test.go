package e2e

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/test/cyclonus"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
	"picket.dev/picket/test/stage"
)

func TestCyclonus(t *testing.T) {
	cases := cyclonus.Load(t)
	if len(cases) == 0 {
		return
	}
	r := newScene(t).Replay()
	for _, c := range cases {
		for _, step := range c.Steps {
			for _, pod := range step.Cluster.Pods {
				holds := func(node *lab.Node) bool { return node.PodCIDR(lab.IPv4).Contains(scenario.Addresses(pod)[0]) }
				pod.Spec.NodeName = cluster.Nodes[slices.IndexFunc(cluster.Nodes, holds)].Name
			}
		}
	}

	first := cases[0].Steps[0]
	r.Become(&reference.Cluster{Namespaces: first.Cluster.Namespaces, Pods: first.Cluster.Pods})
	var paths []lab.Probe
	for _, expected := range first.Expected {
		paths = append(paths, r.Probe(expected.Flow, true))
	}
	cluster.MustExpect(t, paths...)

	verdicts := 0
	for _, c := range cases {
		for i, step := range c.Steps {
			r.Become(step.Cluster)
			r.Settle()
			var probes []lab.Probe
			for _, expected := range step.Expected {
				probes = append(probes, r.Probe(expected.Flow, expected.Allowed))
			}
			if err := cluster.Expect(t.Context(), probes...); err != nil {
				t.Fatalf("%s (%s), step %d: %v\n%s", c.ID, c.Description, i+1, err, stage.Dump(step.Cluster.Policies))
			}
			verdicts += len(probes)
		}
	}
	t.Logf("%d cases, %d verdicts", len(cases), verdicts)
}

func TestRandomChangesAgreeWithTheReference(t *testing.T) {
	const rounds, eventsPerRound = 10, 4
	s := newScene(t)
	for seed, options := range []scenario.Options{{}, {GuardRails: true}, {GuardRails: true, Audit: true}} {
		s.run(fmt.Sprint("seed ", seed), func(s *scene) {
			r, generator := s.Replay(), scenario.New(uint64(seed), s.ScenarioOptions(options))
			start := generator.Cluster()
			var plain []*corev1.Namespace
			for _, namespace := range start.Namespaces {
				namespace = namespace.DeepCopy()
				namespace.Annotations = nil
				plain = append(plain, namespace)
			}
			r.Become(&reference.Cluster{Nodes: start.Nodes, Namespaces: plain, Pods: start.Pods})
			r.ExpectTheReference(r.FlowsAmong(generator.Addresses()))

			r.Become(start)
			r.ExpectTheReference(r.FlowsAmong(generator.Addresses()))
			for range rounds {
				for range eventsPerRound {
					event := generator.Next()
					s.Log(event)
					r.Apply(event)
				}
				r.ExpectTheReference(r.FlowsAmong(generator.Addresses()))
			}
		})
	}
}
