package stage

import (
	"context"
	"slices"
	"time"

	"picket.dev/picket/test/cyclonus"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

// Cyclonus runs Cyclonus cases with real packets. Once the nodes have a
// step's policies, its verdicts get some time to come right. The run ends
// when misses have used up lab.Timeout.
func (s *Scene) Cyclonus(cases []cyclonus.Case, patience time.Duration) {
	if len(cases) == 0 {
		return
	}
	for _, c := range cases {
		for _, step := range c.Steps {
			for _, pod := range step.Cluster.Pods {
				holds := func(node *lab.Node) bool { return node.PodCIDR(lab.IPv4).Contains(scenario.Addresses(pod)[0]) }
				pod.Spec.NodeName = s.Lab.Nodes[slices.IndexFunc(s.Lab.Nodes, holds)].Name
			}
		}
	}

	r, first := s.Replay(), cases[0].Steps[0]
	r.Become(&reference.Cluster{Namespaces: first.Cluster.Namespaces, Pods: first.Cluster.Pods})
	var paths []lab.Probe
	for _, expected := range first.Expected {
		paths = append(paths, r.Probe(expected.Flow, true))
	}
	s.Lab.MustExpect(s, paths...)

	passed, verdicts := 0, 0
	defer func() { s.Logf("%d of %d cases passed, with %d verdicts", passed, len(cases), verdicts) }()
next:
	for number, c := range cases {
		if time.Duration(number-passed)*patience >= lab.Timeout {
			return
		}
		for i, step := range c.Steps {
			r.Become(step.Cluster)
			r.Settle()
			var probes []lab.Probe
			for _, expected := range step.Expected {
				probes = append(probes, r.Probe(expected.Flow, expected.Allowed))
			}
			ctx, cancel := context.WithTimeout(s.Context(), patience)
			err := s.Lab.Expect(ctx, probes...)
			if cancel(); err != nil {
				s.Errorf("%s (%s), step %d: %v\n%s", c.ID, c.Description, i+1, err, Dump(step.Cluster.Policies))
				continue next
			}
			verdicts += len(probes)
		}
		passed++
	}
}
