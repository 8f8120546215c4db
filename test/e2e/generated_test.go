package e2e

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/test/cyclonus"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

func TestCyclonus(t *testing.T) { newScene(t).Cyclonus(cyclonus.Load(t), lab.Timeout) }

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
