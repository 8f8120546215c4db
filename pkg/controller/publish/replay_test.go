package publish_test

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"

	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/publish/publishtest"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/digest"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

var seeds = flag.Uint64("seeds", 40, "how many seeds the random tests try")

var everything = scenario.Options{GuardRails: true, Audit: true, Skew: true}

func objectsOf(cluster *reference.Cluster) (objects []runtime.Object) {
	for _, object := range scenario.Objects(cluster) {
		objects = append(objects, object)
	}
	return objects
}

func feed(resolver *resolve.Resolver, event scenario.Event) {
	if event.New == nil {
		resolver.Remove(event.Old)
	} else {
		resolver.Apply(event.New)
	}
}

// Each object's events keep their order, as on a watch. All else is free.
func TestTheOrderOfEventsDoesNotMatter(t *testing.T) {
	for seed := range *seeds {
		generator, random := scenario.New(seed, everything), rand.New(rand.NewPCG(seed, 1))
		histories := map[string][]scenario.Event{}
		for _, object := range scenario.Objects(generator.Cluster()) {
			histories[scenario.Key(object)] = []scenario.Event{{New: object}}
		}
		for range 80 {
			event := generator.Next()
			key := scenario.Key(event.Object())
			histories[key] = append(histories[key], event)
		}

		r := newRig(t, publish.Options{ChunkSize: 2})
		for len(histories) > 0 {
			key := slices.Sorted(maps.Keys(histories))[random.IntN(len(histories))]
			event := histories[key][0]
			switch random.IntN(5) {
			case 0: // duplicated
				feed(r.resolver, event)
				continue
			case 1: // squashed into the next
				if len(histories[key]) > 1 {
					break
				}
				fallthrough
			default:
				feed(r.resolver, event)
			}
			if histories[key] = histories[key][1:]; len(histories[key]) == 0 {
				delete(histories, key)
			}
			if random.IntN(4) == 0 {
				r.drain()
			}
		}
		r.drain()
		if err := publishtest.Diff(r.store.List(), publish.Snapshot(objectsOf(generator.Cluster()))); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

// TestAgentsOnlyEverSeeTrueStates runs controllers whose writes overlap, fail,
// and land unacknowledged, and checks an agent's view after every event.
func TestAgentsOnlyEverSeeTrueStates(t *testing.T) {
	for name, faults := range map[string]faults{
		"calm":           {},
		"failing writes": {failures: true},
		"takeovers":      {failures: true, takeovers: true},
		"meddling":       {failures: true, takeovers: true, meddling: true},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range *seeds {
				if err := newWorld(seed, faults).run(); err != nil {
					t.Fatalf("seed %d: %v", seed, err)
				}
			}
		})
	}
}

type faults struct{ failures, takeovers, meddling bool }

type world struct {
	faults
	random    *rand.Rand
	generator *scenario.Generator
	now       time.Time
	store     publish.MemoryStore
	// leaders are oldest first. All but the last have lost the lease unawares.
	leaders []*leader
	agent   agent
	err     error
}

type leader struct {
	resolver  *resolve.Resolver
	publisher *publish.Publisher
	unseen    []publish.Event
	sent      []*publish.Write
	answers   []func()
}

func newWorld(seed uint64, faults faults) *world {
	w := &world{faults: faults, random: rand.New(rand.NewPCG(seed, 2)), generator: scenario.New(seed, everything), now: epoch}
	w.agent = agent{records: stream.Change{}, labels: map[v1alpha1.PodID][]labels.Set{}, lost: sets.New[holding](), shown: sets.New[holding]()}
	w.agent.learn(w.generator.Cluster())
	w.elect()
	return w
}

func (w *world) elect() {
	l := &leader{resolver: resolve.New()}
	for _, object := range objectsOf(w.generator.Cluster()) {
		l.resolver.Apply(object)
	}
	l.publisher = publish.New(l.resolver, publish.Options{ChunkSize: 1 + w.random.IntN(4), BatchPeriod: time.Second})
	l.publisher.Relist(w.now, w.store.List(), w.store.Version())
	l.publisher.Lead()
	w.leaders = append(w.leaders, l)
}

func (w *world) run() error {
	for step := 0; step < 1500 && w.err == nil; step++ {
		switch l, roll := w.leaders[len(w.leaders)-1], w.random.IntN(1000); {
		case roll < 50:
			event := w.generator.Next()
			w.agent.learn(w.generator.Cluster())
			for _, l := range w.leaders {
				feed(l.resolver, event)
			}
		case roll < 53 && w.takeovers:
			// The old leader is killed, and what it has sent may still land.
			for len(l.sent) > 0 && w.random.IntN(2) == 0 {
				w.land(l)
			}
			w.leaders = nil
			w.elect()
		case roll >= 53 && roll < 58 && w.meddling:
			w.meddle()
		case roll >= 58 && roll < 60 && w.failures:
			l.unseen = nil
			l.publisher.Relist(w.now, w.store.List(), w.store.Version())
		case roll < 100:
			w.now = w.now.Add(time.Duration(w.random.IntN(600)) * time.Millisecond)
		default:
			w.work(w.leaders[w.random.IntN(len(w.leaders))])
		}
	}
	w.faults = faults{}
	for l, steps := w.leaders[len(w.leaders)-1], 0; w.err == nil; steps++ {
		if steps > 100_000 {
			return errors.New("the writes never end")
		}
		if w.work(l); len(l.unseen)+len(l.sent)+len(l.answers) > 0 || w.send(l) {
			continue
		}
		wake := l.publisher.Wake()
		if wake.IsZero() {
			break
		}
		w.now = wake
	}
	if w.err == nil && !w.agent.gate.Following() {
		return errors.New("the agent stays frozen")
	}
	return errors.Join(w.err, publishtest.Diff(slices.Collect(maps.Values(w.agent.records)), publish.Snapshot(objectsOf(w.generator.Cluster()))))
}

func takeAny[T any](random *rand.Rand, list *[]T) T {
	at := random.IntN(len(*list))
	item := (*list)[at]
	*list = slices.Delete(*list, at, at+1)
	return item
}

// work takes one step of a leader's.
func (w *world) work(l *leader) {
	switch roll := w.random.IntN(4); {
	case roll == 0 && len(l.unseen) > 0:
		l.unseen[0].ShowTo(l.publisher, w.now)
		l.unseen = l.unseen[1:]
	case roll == 1 && len(l.sent) > 0:
		w.land(l)
	case roll == 2 && len(l.answers) > 0:
		takeAny(w.random, &l.answers)()
	case len(l.sent) < 4:
		w.send(l)
	}
	w.err = errors.Join(w.err, l.publisher.Err())
}

func (w *world) send(l *leader) bool {
	write := l.publisher.Next(w.now)
	if write != nil {
		l.sent = append(l.sent, write)
	}
	return write != nil
}

func (w *world) land(l *leader) {
	write, result, err := takeAny(w.random, &l.sent), metav1.ObjectMeta{}, errors.New("timeout")
	if !w.failures || w.random.IntN(15) > 0 {
		result, err = w.apply(write.Verb, write.Record)
	}
	if w.failures && w.random.IntN(15) == 0 {
		result, err = metav1.ObjectMeta{}, errors.New("the answer was lost")
	}
	l.answers = append(l.answers, func() { l.publisher.Done(w.now, write, result, err) })
}

func (w *world) apply(verb publish.Verb, record *v1alpha1.PolicyRecord) (metav1.ObjectMeta, error) {
	event, err := w.store.Apply(verb, record)
	if err != nil {
		return metav1.ObjectMeta{}, err
	}
	for _, l := range w.leaders {
		l.unseen = append(l.unseen, event)
	}
	if err := w.agent.see(event); err != nil && w.err == nil {
		w.err = fmt.Errorf("after the %s of %s: %w", verb, record.Name, err)
	}
	return event.Record.ObjectMeta, nil
}

// meddle deletes one record or all of them, or adds a stray one.
func (w *world) meddle() {
	records := w.store.List()
	switch roll := w.random.IntN(4); {
	case roll == 0 || len(records) == 0:
		stray := &v1alpha1.PolicyRecord{ObjectMeta: metav1.ObjectMeta{Name: "stray"}, Spec: v1alpha1.RecordSpec{Type: v1alpha1.RecordNamespace, Namespace: "stray"}}
		_, _ = w.apply(publish.Create, stray) // it may be there still
		return
	case roll > 1:
		records = []*v1alpha1.PolicyRecord{takeAny(w.random, &records)}
	}
	for len(records) > 0 {
		_, _ = w.apply(publish.Delete, takeAny(w.random, &records))
	}
}

type holding struct {
	pod  v1alpha1.PodID
	addr string
}

// agent is a node's view, and the truth to hold it against.
type agent struct {
	gate    stream.Gate
	records stream.Change
	shown   sets.Set[holding]

	// labels are all that each pod has had, and lost the addresses that a pod
	// has at some time ceased to own.
	labels     map[v1alpha1.PodID][]labels.Set
	held, lost sets.Set[holding]
}

func (a *agent) learn(cluster *reference.Cluster) {
	held := sets.New[holding]()
	for _, pod := range cluster.Pods {
		id := digest.Pod(pod.UID)
		if !slices.ContainsFunc(a.labels[id], func(known labels.Set) bool { return maps.Equal(known, pod.Labels) }) {
			a.labels[id] = append(a.labels[id], pod.Labels)
		}
		for _, ip := range pod.Status.PodIPs {
			if cluster.PodAt(netip.MustParseAddr(ip.IP)) == pod {
				held.Insert(holding{id, ip.IP})
			}
		}
	}
	a.held, a.lost = held, a.lost.Union(a.held.Difference(held))
}

func (a *agent) see(event publish.Event) error {
	if event.Type == watch.Deleted {
		a.gate.Delete(event.Record.Name)
		return nil
	}
	change := a.gate.Put(event.Record)
	if len(change) == 0 {
		return nil
	}
	maps.Copy(a.records, change)
	maps.DeleteFunc(a.records, func(_ string, record *v1alpha1.PolicyRecord) bool { return record == nil })
	return a.check()
}

func (a *agent) check() error {
	var peers []v1alpha1.PodPeer
	namespaces := map[string]labels.Set{}
	for _, record := range a.records {
		if policy := record.Spec.Policy; policy != nil {
			for _, list := range []*v1alpha1.RuleList{policy.Ingress, policy.Egress} {
				for i := 0; list != nil && i < len(list.Rules); i++ {
					peers = append(peers, list.Rules[i].Pods...)
				}
			}
		} else if record.Spec.Type == v1alpha1.RecordNamespace {
			namespaces[record.Spec.Namespace] = record.Spec.NamespaceLabels
		}
	}
	shown, addrs := sets.New[holding](), sets.New[string]()
	for _, record := range a.records {
		namespace, known := namespaces[record.Spec.Namespace]
		for _, group := range record.Spec.Endpoints {
			for _, pod := range group.Pods {
				for _, ip := range pod.IPs {
					if addrs.Has(ip) {
						return fmt.Errorf("%s has two owners", ip)
					}
					if addrs.Insert(ip); known {
						shown.Insert(holding{pod.ID, ip})
					}
				}
				fits := func(version labels.Set) bool {
					return !slices.ContainsFunc(peers, func(peer v1alpha1.PodPeer) bool {
						return peer.Set != "" && (peer.Namespace == "" || peer.Namespace == namespace[corev1.LabelMetadataName]) &&
							matches(peer.NamespaceSelector, namespace) && matches(peer.PodSelector, version) != slices.Contains(group.Sets, peer.Set)
					})
				}
				if known && !slices.ContainsFunc(a.labels[pod.ID], fits) {
					return fmt.Errorf("pod %s in %s has sets that fit none of its labels under the policies in force", pod.Name, record.Name)
				}
			}
		}
	}
	if vanished := a.shown.Difference(shown).Difference(a.lost); len(vanished) > 0 {
		return fmt.Errorf("live pods have vanished: %v", vanished)
	}
	a.shown = shown
	return nil
}

func matches(selector *metav1.LabelSelector, set labels.Set) bool {
	compiled, err := metav1.LabelSelectorAsSelector(selector)
	return selector == nil || err == nil && compiled.Matches(set)
}
