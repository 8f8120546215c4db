package pipeline

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

var seeds = flag.Uint64("seeds", 48, "how many random clusters each test tries")

func eachSeed(t *testing.T, test func(t *testing.T, kernel *datapath.Datapath, seed uint64)) {
	t.Parallel()
	kernel := loadKernel(t)
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { test(t, kernel, seed) })
	}
}

// takeSteps returns events in steps: one pod event, or a run of others. Each must
// take effect as a whole.
func takeSteps(generator *scenario.Generator, random *rand.Rand) (steps [][]scenario.Event) {
	aboutPod := func(event scenario.Event) bool {
		_, is := event.Object().(*corev1.Pod)
		return is
	}
	for range 40 {
		event, last := generator.Next(), len(steps)-1
		if last >= 0 && !aboutPod(event) && !aboutPod(steps[last][0]) && random.IntN(3) > 0 {
			steps[last] = append(steps[last], event)
		} else {
			steps = append(steps, []scenario.Event{event})
		}
	}
	return steps
}

// sameOwner is false for an address that a local pod takes or leaves, or that
// goes from pod to pod. Nothing sends from it until it has settled.
func sameOwner(before, after *reference.Cluster, address netip.Addr) bool {
	old, current := before.PodAt(address), after.PodAt(address)
	if old != nil && current != nil {
		return old.UID == current.UID
	}
	return !isLocal(old) && !isLocal(current)
}

// steady returns a check of the answers that are the same before and after.
func (p *pipeline) steady(before, after *reference.Cluster, questions []question) func() error {
	questions = slices.DeleteFunc(slices.Clone(questions), func(q question) bool {
		return !sameOwner(before, after, q.From) || !sameOwner(before, after, q.To)
	})
	answers := make([][2]answer, len(questions))
	for i, q := range questions {
		answers[i] = [2]answer{p.want(before, q), p.want(after, q)}
	}
	return func() error {
		for i, q := range questions {
			verdict, err := p.judge(q)
			if err != nil {
				return err
			}
			got, old, current := q.answerIn(verdict), answers[i][0], answers[i][1]
			if got.Allowed != old.Allowed && got.Allowed != current.Allowed ||
				got.AllowedInAudit != old.AllowedInAudit && got.AllowedInAudit != current.AllowedInAudit {
				return fmt.Errorf("%v: got %+v, between %+v and %+v", q, got, old, current)
			}
		}
		return nil
	}
}

func TestEveryWriteLeavesTrueVerdicts(t *testing.T) {
	eachSeed(t, func(t *testing.T, kernel *datapath.Datapath, seed uint64) {
		generator, random := generate(seed), rand.New(rand.NewPCG(seed, 1))
		cluster := generator.Cluster()
		p := newPipeline(t, kernel, compiler.Options{Audit: seed%8 == 7}, cluster)
		p.expect(cluster, questions(random, cluster, generator.Addresses(), 4), "at the start")

		for i, events := range takeSteps(generator, random) {
			before, when := cluster, fmt.Sprint("step ", i, " ", events)
			for _, event := range events {
				cluster = scenario.Apply(cluster, event)
				p.tellController(event)
			}
			if random.IntN(10) == 0 {
				when += " under a new leader"
				p.startController(cluster)
			}
			asked := questions(random, cluster, generator.Addresses(), 1)
			steady := p.steady(before, cluster, asked)
			commit := func(cause string) {
				p.commit()
				if err := steady(); err != nil {
					t.Fatalf("%s, after %s: %v\n%s", when, cause, err, dump(cluster))
				}
			}

			p.runPods(cluster, false)
			commit("the node's own pods changed")
			p.publish(func(write publish.Event) {
				if p.tellAgent(write) {
					commit(fmt.Sprint(write.Type, " ", write.Record.Name))
				}
			})
			p.runPods(cluster, true)
			p.commit()
			p.expect(cluster, asked, when)
		}
	})
}

// shuffle keeps only the order of each object's own events, and drops some that
// a later one supersedes, as an informer may.
func shuffle(random *rand.Rand, events []scenario.Event) []scenario.Event {
	queues := map[string][]scenario.Event{}
	for _, event := range events {
		key := scenario.Key(event.Object())
		queues[key] = append(queues[key], event)
	}
	var shuffled []scenario.Event
	for _, i := range random.Perm(len(events)) {
		key := scenario.Key(events[i].Object())
		event := queues[key][0]
		if queues[key] = queues[key][1:]; len(queues[key]) == 0 || random.IntN(4) > 0 {
			shuffled = append(shuffled, event)
		}
	}
	return shuffled
}

func TestOrderAndBatchingDoNotMatter(t *testing.T) {
	eachSeed(t, func(t *testing.T, kernel *datapath.Datapath, seed uint64) {
		generator, random := generate(1000+seed), rand.New(rand.NewPCG(seed, 2))
		states, events := []*reference.Cluster{generator.Cluster()}, []scenario.Event(nil)
		for range 60 {
			events, states = append(events, generator.Next()), append(states, generator.Cluster())
		}
		final := generator.Cluster()
		asked := questions(random, final, generator.Addresses(), 6)

		var p *pipeline
		// One in so many events is followed by writes, and writes by a commit.
		for _, spacing := range []int{1, 4, 30} {
			p = newPipeline(t, kernel, compiler.Options{}, states[0])
			sometimes := func() bool { return random.IntN(spacing) == 0 }
			watcher := func(write publish.Event) {
				if p.tellAgent(write) && sometimes() {
					p.commit()
				}
			}
			for i, event := range shuffle(random, events) {
				// The node's own pods keep their true order, ahead of the records or behind.
				p.runPods(states[i], true)
				p.tellController(event)
				switch {
				case random.IntN(20) == 0:
					p.publish(nil)
					must(t, p.compiler.Apply(p.gate.Replace(p.store.List())))
				case sometimes():
					p.publish(watcher)
				}
			}
			p.runPods(final, true)
			p.publish(watcher)
			p.commit()
			p.expect(final, asked, fmt.Sprint("shuffled, with a spacing of ", spacing))
		}
		p.startAgent(final)
		p.expect(final, asked, "after a restart")
	})
}
