package publish_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/resolve"
)

var epoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// rig is a leader with a store of its own.
type rig struct {
	testing.TB
	store     *publish.MemoryStore
	resolver  *resolve.Resolver
	publisher *publish.Publisher
	now       time.Time
	outcomes  []publish.Outcome
	// refuse, if set, may fail a write.
	refuse func(*publish.Write) error
}

func newRig(tb testing.TB, options publish.Options, objects ...runtime.Object) *rig {
	r := (&rig{TB: tb, store: &publish.MemoryStore{}, now: epoch}).successor(options, objects...)
	r.drain()
	return r
}

// successor returns another leader on the same store, which has not written yet.
func (r *rig) successor(options publish.Options, objects ...runtime.Object) *rig {
	next := &rig{TB: r.TB, store: r.store, resolver: resolve.New(), now: r.now}
	options.Report = func(outcome publish.Outcome) { next.outcomes = append(next.outcomes, outcome) }
	next.publisher = publish.New(next.resolver, options)
	next.publisher.Relist(r.now, r.store.List(), r.store.Version())
	next.publisher.Lead()
	return next.apply(objects...)
}

func (r *rig) apply(objects ...runtime.Object) *rig {
	for _, object := range objects {
		r.resolver.Apply(object)
	}
	return r
}

func (r *rig) remove(object runtime.Object) *rig {
	r.resolver.Remove(object)
	return r
}

func (r *rig) after(wait time.Duration) *rig {
	r.now = r.now.Add(wait)
	return r
}

func (r *rig) drain() { r.now = r.store.Drain(r.publisher, r.now, nil) }

// step performs the next write that is due, and describes it.
func (r *rig) step() (string, bool) {
	write := r.publisher.Next(r.now)
	if write == nil {
		return "", false
	}
	var event publish.Event
	var err error
	if r.refuse != nil {
		err = r.refuse(write)
	}
	if err == nil {
		event, err = r.store.Apply(write.Verb, write.Record)
	}
	if err != nil {
		r.publisher.Done(r.now, write, metav1.ObjectMeta{}, err)
		return fmt.Sprint("failed ", write.Verb, " ", write.Record.Name), true
	}
	r.publisher.Done(r.now, write, event.Record.ObjectMeta, nil)
	event.ShowTo(r.publisher, r.now)
	return fmt.Sprint(write.Verb, " ", write.Record.Name), true
}

// expect performs all that is due now, and demands exactly these writes.
func (r *rig) expect(want ...string) {
	r.Helper()
	var got []string
	for action, ok := r.step(); ok; action, ok = r.step() {
		got = append(got, action)
	}
	if !slices.Equal(got, want) {
		r.Fatalf("wrote %q, want %q", got, want)
	}
}

// meddle is somebody else's write.
func (r *rig) meddle(verb publish.Verb, record *v1alpha1.PolicyRecord) *rig {
	r.Helper()
	event, err := r.store.Apply(verb, record)
	if err != nil {
		r.Fatal(err)
	}
	event.ShowTo(r.publisher, r.now)
	return r
}

func (r *rig) record(name string) *v1alpha1.PolicyRecord {
	r.Helper()
	for _, record := range r.store.List() {
		if record.Name == name {
			return record.DeepCopy()
		}
	}
	r.Fatalf("there is no record %s", name)
	return nil
}

func namespace(name, team string) *corev1.Namespace {
	return &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"team": team}}}
}

func pod(namespace, name, app string, host int) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(name), Labels: map[string]string{"app": app}},
		Spec:       corev1.PodSpec{NodeName: "node"},
		Status:     corev1.PodStatus{PodIP: fmt.Sprintf("10.0.%d.%d", host/256, host%256)},
	}
}

func selector(key, value string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{key: value}}
}

// admit returns a policy that lets an app of team a's namespaces into shop.
func admit(name, app string, generation int64) *networkingv1.NetworkPolicy {
	return &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(name), Generation: generation},
		Spec: networkingv1.NetworkPolicySpec{Ingress: []networkingv1.NetworkPolicyIngressRule{{
			From: []networkingv1.NetworkPolicyPeer{{NamespaceSelector: selector("team", "a"), PodSelector: selector("app", app)}},
		}}},
	}
}
