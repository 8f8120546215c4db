package faults

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
	"picket.dev/picket/test/stage"
)

var (
	soakLength = flag.Duration("soak", 12*time.Second, "how long TestSoak runs; from a minute on it restarts the API server too")
	soakSeed   = flag.Uint64("soak-seed", 1, "the seed of TestSoak's changes and faults")
	soakPause  = flag.Duration("soak-pause", 0, "the rest after each of TestSoak's changes")
)

// The soak has four laps, each of which fills the cluster and ends with it
// empty. A restart would hide a leak, so node-1's agent is never a victim, and
// neither is the controller after the first lap.
func TestSoak(t *testing.T) {
	const laps = 4
	s := newScene(t)
	converge := s.convergence()
	var first []usage
	for lap := range uint64(laps) {
		s.run(fmt.Sprint("lap ", lap+1), func(s scene) {
			usable := slices.DeleteFunc(slices.Clone(faults), func(f fault) bool {
				return f.endsController && lap > 0 || f.restartsAPI && *soakLength < time.Minute
			})
			s.soak(*soakSeed*laps+lap, usable, time.Now().Add(*soakLength/laps), converge)
		})
		if s.Failed() {
			return
		}
		converge()
		for _, node := range s.Lab.Nodes {
			s.expectPods(node, 1)
			// A sentinel and a beacon on each node, with two addresses each.
			s.expectMetric(node.Agent, "picket_agent_addresses", 8)
		}
		now := s.usage()
		if lap == 0 {
			first = now
		}
		s.Logf("after lap %d: %v", lap+1, now)
	}
	s.eventually(func(context.Context) error {
		for i, u := range s.usage() {
			if u.value > first[i].value+u.slack {
				return fmt.Errorf("%v has grown from %v", u, first[i].value)
			}
		}
		return nil
	})
}

func (s scene) soak(seed uint64, faults []fault, end time.Time, converge func()) {
	generator := scenario.New(seed, s.ScenarioOptions(scenario.Options{GuardRails: true, Audit: true}))
	dice := rand.New(rand.NewPCG(seed, 1))
	// The first fault is none. The others take turns.
	order := dice.Perm(len(faults) - 1)
	r := s.Replay()
	r.Become(generator.Cluster())
	converge()
	r.ExpectTheReference(r.FlowsAmong(generator.Addresses()))

	changes, struck := 0, 0
	for ; struck == 0 || time.Now().Before(end); changes++ {
		event, fault := generator.Next(), faults[0]
		if changes%3 == 2 {
			fault = faults[1+order[struck%len(order)]]
			struck++
		}
		s.Logf("%s, during %s", event, fault.name)
		steady := steadyProbes(r, r.FlowsAmong(generator.Addresses()), event)
		dice.Shuffle(len(steady), func(i, j int) { steady[i], steady[j] = steady[j], steady[i] })
		s.Throughout(steady[:min(len(steady), 64)], func() {
			edit := func() { r.Apply(event) }
			if _, ofPod := event.Object().(*corev1.Pod); ofPod && fault.stopsAgents {
				edit()
				edit = func() {}
			}
			fault.inject(s, s.Lab.Nodes[1:], edit)
			converge()
			job, err := s.Lab.Nodes[0].StartPod(s.Context(), lab.PodSpec{Namespace: "jobs", Name: fmt.Sprintf("job-%d-%d", seed, changes)})
			s.Must(err)
			s.Must(job.Remove(s.Context()))
		})
		r.ExpectTheReference(r.FlowsAmong(generator.Addresses()))
		time.Sleep(*soakPause)
	}
	s.Logf("%d changes, %d faults", changes, struck)
}

// steadyProbes returns the flows whose verdict an event may not touch even for an instant.
func steadyProbes(r *stage.Replay, flows []reference.Flow, event scenario.Event) (probes []lab.Probe) {
	states := []*reference.Cluster{r.State, scenario.Apply(r.State, event)}
	if event.Old != nil && event.New != nil && event.Old.GetUID() != event.New.GetUID() {
		states = append(states, scenario.Apply(r.State, scenario.Event{Old: event.Old}))
	}
	changesHands := func(address netip.Addr) bool {
		before := r.State.PodAt(address)
		return slices.ContainsFunc(states, func(state *reference.Cluster) bool {
			pod := state.PodAt(address)
			return (pod == nil) != (before == nil) || pod != nil && pod.UID != before.UID
		})
	}
	for _, flow := range flows {
		if changesHands(flow.From) || changesHands(flow.To) {
			continue
		}
		allowed, egressDenied, ingressDenied := true, true, true
		for _, state := range states {
			verdict := state.Judge(flow)
			allowed = allowed && verdict.Allowed()
			egressDenied, ingressDenied = egressDenied && !verdict.Egress.Allowed, ingressDenied && !verdict.Ingress.Allowed
		}
		if allowed || egressDenied || ingressDenied {
			probes = append(probes, r.Probe(flow, allowed))
		}
	}
	return probes
}

// usage is how much of something is in use, and how much more is still noise.
type usage struct {
	name         string
	value, slack float64
}

func (u usage) String() string { return fmt.Sprintf("%s=%.0f", u.name, u.value) }

func (s scene) usage() []usage {
	node := s.Lab.Nodes[0]
	all := []usage{
		{"pins", float64(len(s.files(node, "/sys/fs/bpf/picket/*"))), 0},
		{"addresses", s.metric(node.Agent, "picket_agent_addresses"), 0},
		{"rules", s.metric(node.Agent, "picket_agent_rules"), 0},
		{"table-bytes", s.metric(node.Agent, "picket_agent_table_bytes"), 256 << 10},
	}
	for i, daemon := range s.daemons()[:2] {
		name := [...]string{"controller", "agent"}[i]
		// The second collection frees what pools held during the first.
		for range 2 {
			_, err := daemon.Get(s.Context(), "/debug/pprof/heap?gc=1")
			s.Must(err)
		}
		all = append(all,
			usage{name + "-heap", s.metric(daemon, "go_memstats_heap_alloc_bytes"), 1 << 20},
			usage{name + "-goroutines", s.metric(daemon, "go_goroutines"), 4},
			usage{name + "-descriptors", s.metric(daemon, "process_open_fds"), 2})
	}
	return all
}
