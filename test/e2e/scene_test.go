package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/stage"
)

// scene carries the helpers that only these tests need.
type scene struct{ *stage.Scene }

type flows = stage.Flows

const denyAll = stage.DenyAll

func newScene(t *testing.T) *scene {
	t.Helper()
	s := &scene{shared.Scene(t)}
	cluster = s.Lab
	return s
}

func (s *scene) run(name string, test func(*scene)) {
	s.Run(name, func(t *testing.T) { test(&scene{s.Within(t)}) })
}

func withPort(name string, protocol lab.Protocol, port int32) func(*lab.PodSpec) {
	return func(spec *lab.PodSpec) {
		spec.Ports = append(spec.Ports, corev1.ContainerPort{Name: name, Protocol: protocol, ContainerPort: port})
	}
}

// behaviour is a set of policies, by key and spec, and what they must do.
type behaviour struct {
	name            string
	policies        map[string]string
	allowed, denied flows
}

func (s *scene) table(behaviours ...behaviour) {
	for _, b := range behaviours {
		s.run(b.name, func(s *scene) {
			s.ExpectOpen(b.allowed, b.denied)
			for key, spec := range b.policies {
				s.Policy(key, spec)
			}
			s.Expect(b.allowed, b.denied)
		})
	}
}
