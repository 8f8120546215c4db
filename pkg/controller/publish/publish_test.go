package publish_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/publish/publishtest"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/translate"
)

const commit = "update checkpoint"

var usual = publish.Options{BatchPeriod: time.Second}

// town has web in shop, and db in vault. A policy admits web.
func town() []runtime.Object {
	return []runtime.Object{
		namespace("shop", "a"), namespace("vault", "a"),
		pod("shop", "web", "web", 1), pod("vault", "db", "db", 2), admit("p", "web", 1),
	}
}

func TestAnEmptyClusterGetsACheckpoint(t *testing.T) {
	r := &rig{TB: t, store: &publish.MemoryStore{}, now: epoch}
	r.successor(usual).expect("create checkpoint", commit)
	if spec := r.record("checkpoint").Spec; spec.Term != 1 || spec.Seq != 1 || spec.Checkpoint.Digest != "0000000000000000" {
		t.Errorf("the checkpoint is %+v", spec)
	}
}

func TestPodChurn(t *testing.T) {
	r := newRig(t, usual, town()...)
	for i := range 50 {
		r.apply(admit(fmt.Sprint("more-", i), "web", 1))
	}
	r.drain()

	second := pod("shop", "web-2", "web", 3)
	r.apply(second).expect("update pods.shop.0")

	busy := second.DeepCopy()
	busy.Annotations, busy.Labels["unused"], busy.Status.Phase, busy.DeletionTimestamp = map[string]string{"a": "b"}, "x", corev1.PodRunning, &metav1.Time{}
	r.apply(busy).expect()
	r.after(time.Minute).expect()

	r.apply(pod("shop", "web-2", "other", 3)).expect("update pods.shop.0")

	// A removal waits for company, which it may or may not get.
	r.remove(second).expect()
	r.apply(pod("shop", "web-3", "web", 4)).expect("update pods.shop.0")
	r.after(time.Second).expect()
	r.remove(pod("shop", "web-3", "", 0)).expect()
	r.after(time.Second).expect("update pods.shop.0")
}

func TestAReusedAddressIsWithdrawnFirstAndAtOnce(t *testing.T) {
	r := newRig(t, usual, town()...)
	r.remove(pod("vault", "db", "", 0)).expect()
	r.apply(pod("shop", "heir", "web", 2)).expect("update pods.vault.0", "update pods.shop.0")
}

func TestRounds(t *testing.T) {
	r := newRig(t, usual, town()...)
	r.apply(admit("q", "web", 1)).expect("create np.shop.q", commit)
	if policy, checkpoint := r.record("np.shop.q").Spec, r.record("checkpoint").Spec; policy.Seq != checkpoint.Seq || policy.Triggered == nil || policy.Summary == "" {
		t.Errorf("checkpoint %d commits %+v", checkpoint.Seq, policy)
	}
	r.remove(admit("q", "", 0)).expect("delete np.shop.q", commit)

	r.apply(admit("p", "db", 2)).expect("update pods.vault.0", "update np.shop.p", commit)
	r.after(time.Second).expect("update pods.shop.0")

	r.apply(namespace("vault", "b")).expect("update ns.vault", commit)
	r.after(time.Second).expect("update pods.vault.0")
	r.apply(namespace("vault", "a")).expect("update pods.vault.0", "update ns.vault", commit)

	audited := admit("p", "db", 2)
	audited.Annotations = map[string]string{translate.ModeAnnotation: translate.ModeAudit}
	r.apply(audited).expect("update np.shop.p", commit)

	isolated := namespace("vault", "a")
	isolated.Annotations = map[string]string{translate.IsolationAnnotation: "yes"}
	r.apply(isolated).expect("create isolation.vault", commit)
}

func TestANewPodIsNotQueuedBehindARound(t *testing.T) {
	r := newRig(t, usual, town()...)
	for i := range 3 {
		r.apply(namespace(fmt.Sprint("n", i), "a"), pod(fmt.Sprint("n", i), fmt.Sprint("x", i), "x", 10+i))
	}
	r.drain()
	r.apply(admit("q", "x", 1)).step()
	r.apply(pod("vault", "late", "db", 3)).expect("update pods.vault.0", "update pods.n1.0", "update pods.n2.0", "create np.shop.q", commit)
}

func TestBatchesComeAndGo(t *testing.T) {
	r := newRig(t, publish.Options{ChunkSize: 1}, town()...)
	r.apply(pod("shop", "a", "web", 3)).expect("create pods.shop.1", commit)
	r.apply(pod("shop", "b", "web", 4)).expect("create pods.shop.2", commit)
	r.remove(pod("shop", "a", "", 0)).remove(pod("shop", "b", "", 0)).expect("update pods.shop.1", "update pods.shop.2")
	r.after(time.Minute).expect("delete pods.shop.2", commit)
	r.apply(pod("shop", "c", "web", 5)).expect("update pods.shop.1")

	r.remove(namespace("vault", "")).expect()
	r.remove(pod("vault", "db", "", 0)).expect("update pods.vault.0", "delete pods.vault.0", "delete ns.vault", commit)
}

// serverBytes is what the API server adds to a record: its kind, a real UID and a timestamp.
const serverBytes = 250

func TestAFullBatchIsUnder4kB(t *testing.T) {
	r := newRig(t, usual, town()...)
	for i := range 200 {
		p := pod("shop", fmt.Sprintf("checkout-frontend-7d9f8b6c54-%05d", i), "web", 10+i)
		p.Status.PodIPs = []corev1.PodIP{{IP: fmt.Sprintf("2001:db8:1234:5678::%x", 0x1000+i)}}
		r.apply(p).drain()
	}
	for _, record := range r.store.List() {
		if encoded, _ := json.Marshal(record); len(encoded)+serverBytes > 4000 {
			t.Errorf("%s has %d bytes", record.Name, len(encoded))
		}
	}
}

func TestTheWriteBudgetShrinksAsAgentsMultiply(t *testing.T) {
	writes := func(agents int) (count int) {
		r := newRig(t, usual, town()...)
		r.publisher.SetWatchers(agents)
		for i := range 500 {
			r.after(2 * time.Millisecond).apply(pod("shop", fmt.Sprint("p", i), "web", 10+i))
			for action, ok := r.step(); ok; action, ok = r.step() {
				if action != commit {
					count++
				}
			}
		}
		return count
	}
	if few, many := writes(10), writes(5000); few != 500 || many > 50 {
		t.Errorf("500 pods in a second took %d writes for 10 agents and %d for 5,000", few, many)
	}
}

func TestScatteredChurnStaysUnderTheCeiling(t *testing.T) {
	const agents, spaces, seconds = 500_000, 100, 10
	r := newRig(t, usual, town()...)
	for i := range spaces {
		r.apply(namespace(fmt.Sprint("n", i), "a"), pod(fmt.Sprint("n", i), fmt.Sprint("first", i), "x", 10+i))
	}
	r.drain()
	r.publisher.SetWatchers(agents)
	r.remove(pod("vault", "db", "", 0))
	writes := 0
	for i := range 2 * seconds * spaces {
		if i%2 == 0 {
			r.apply(pod(fmt.Sprint("n", i/2%spaces), fmt.Sprint("p", i), "x", 1000+i))
		}
		r.after(time.Second / (2 * spaces))
		for _, ok := r.step(); ok; _, ok = r.step() {
			writes++
		}
	}
	// No write is under 500 bytes, and the bucket starts with a second's worth.
	if most := (seconds+1)*publish.WatchCeiling/(500*agents) + 1; writes > most || writes < most/3 {
		t.Errorf("%d writes, where the ceiling allows %d", writes, most)
	}
	if pods := r.record("pods.vault.0").Spec.Endpoints; len(pods) > 0 {
		t.Errorf("new pods have kept a deleted one listed: %v", pods)
	}
	if r.drain(); r.publisher.Stats().Backlog > 0 {
		t.Errorf("%d records still wait", r.publisher.Stats().Backlog)
	}
}

func TestRepair(t *testing.T) {
	r := newRig(t, usual, town()...)
	r.meddle(publish.Delete, r.record("np.shop.p")).expect("create np.shop.p", commit)
	r.meddle(publish.Delete, r.record("pods.shop.0")).expect("create pods.shop.0", commit)
	r.meddle(publish.Delete, r.record("checkpoint")).expect("create checkpoint")

	edited := r.record("pods.shop.0")
	edited.Spec.Endpoints[0].Pods[0].IPs = []string{"192.0.2.1"}
	r.meddle(publish.Update, edited).expect("update pods.shop.0", commit)

	stray := r.record("np.shop.p")
	stray.Name, stray.Finalizers = "stray", []string{"example.com/hold"}
	r.meddle(publish.Create, stray).expect("update stray", "delete stray", commit)

	if err := publishtest.Diff(r.store.List(), publish.Snapshot(town())); err != nil {
		t.Error(err)
	}
}

func TestTakeover(t *testing.T) {
	old := newRig(t, usual, town()...)
	before := old.record("checkpoint").Spec
	r := old.successor(usual, town()...)
	r.expect(commit)
	r.after(time.Minute).expect()
	after := r.record("checkpoint")
	if after.Spec.Term != before.Term+1 || after.Spec.Seq != before.Seq || *after.Spec.Checkpoint != *before.Checkpoint {
		t.Errorf("the checkpoint went from %+v to %+v", before, after.Spec)
	}

	// The old leader can commit nothing, and stops when it learns why.
	old.apply(admit("q", "web", 1)).expect("create np.shop.q", "failed "+commit)
	old.publisher.Observe(old.now, after)
	if old.after(time.Minute).expect(); !errors.Is(old.publisher.Err(), publish.ErrDeposed) {
		t.Errorf("the old leader's error is %v", old.publisher.Err())
	}
	r.publisher.Observe(r.now, r.record("np.shop.q"))
	r.expect("delete np.shop.q", commit)
}

// podWatch is sources that have reached a position.
type podWatch struct{ position uint64 }

func (w *podWatch) Positions() map[string]string {
	return map[string]string{publish.PodsResource: fmt.Sprint(w.position)}
}
func (w *podWatch) Reached(marks map[string]uint64) bool {
	return marks[publish.PodsResource] <= w.position
}
func (w *podWatch) Complete() bool { return true }

func TestAStaleSuccessorWaits(t *testing.T) {
	newest, lagging := pod("shop", "new", "web", 3), &podWatch{1}
	old := newRig(t, publish.Options{Sources: &podWatch{2}}, append(town(), newest)...)
	r := old.successor(publish.Options{Sources: lagging}, town()...)
	r.expect(commit)
	r.after(time.Minute).expect()
	lagging.position = 2
	r.apply(newest).expect()
	if !r.publisher.Stats().Leading {
		t.Error("the successor has caught up, and does not lead")
	}
}

func oversized(name string, generation int64) *networkingv1.NetworkPolicy {
	policy := admit(name, "web", generation)
	for i := range 50_000 {
		block := &networkingv1.IPBlock{CIDR: fmt.Sprintf("172.16.%d.%d/32", i/256, i%256)}
		policy.Spec.Ingress[0].From = append(policy.Spec.Ingress[0].From, networkingv1.NetworkPolicyPeer{IPBlock: block})
	}
	return policy
}

func TestAPolicyThatCannotBePublished(t *testing.T) {
	r := newRig(t, usual, town()...)
	r.outcomes = nil
	r.apply(oversized("p", 2), oversized("q", 1), admit("r", "web", 1)).expect("create np.shop.q", "create np.shop.r", commit)
	if kept := r.record("np.shop.p").Spec.Policy; kept.Source.Generation != 1 || len(kept.Ingress.Rules) != 1 {
		t.Errorf("the last version became %+v", kept)
	}
	if stub := r.record("np.shop.q").Spec.Policy; stub.Ingress == nil || len(stub.Ingress.Rules) != 0 || !strings.Contains(stub.Fault, "limit") {
		t.Errorf("the stub is %+v", stub)
	}
	for _, outcome := range r.outcomes {
		if sound := outcome.Source.Name == "r"; outcome.Published != sound || (outcome.Fault == "") != sound {
			t.Errorf("the outcome is %+v", outcome)
		}
	}
	if faulty := r.publisher.Stats().Faulty; faulty != 2 || len(r.outcomes) != 3 {
		t.Errorf("%d policies are faulty, with %d outcomes", faulty, len(r.outcomes))
	}
}

// The API server stores a Namespace whose record would be too large for it.
func TestANamespaceWithTooManyLabelsHoldsUpNoOther(t *testing.T) {
	objects := append(town(), namespace("hoard", "a"), pod("hoard", "old", "web", 900))
	r := newRig(t, usual, objects...)
	r.refuse = func(write *publish.Write) error {
		if encoded, _ := json.Marshal(write.Record); len(encoded) > 1536<<10 {
			return errors.New("etcdserver: request is too large")
		}
		return nil
	}
	hoard := namespace("hoard", "a")
	for i := range 22_000 {
		hoard.Labels[fmt.Sprint("k", i)] = strings.Repeat("v", 63)
	}
	r.outcomes = nil
	late := pod("hoard", "new", "web", 901)
	r.apply(hoard, admit("q", "web", 1)).expect("create np.shop.q", "delete ns.hoard", commit)
	r.apply(late).expect()
	if !slices.ContainsFunc(r.outcomes, func(o publish.Outcome) bool { return o.Source.Name == "hoard" && strings.Contains(o.Fault, "labels") }) {
		t.Errorf("the outcomes are %+v", r.outcomes)
	}
	if faulty := r.publisher.Stats().Faulty; faulty != 1 {
		t.Errorf("%d faults are counted", faulty)
	}

	r.apply(namespace("hoard", "a")).drain()
	if err := publishtest.Diff(r.store.List(), publish.Snapshot(append(objects, late, admit("q", "web", 1)))); err != nil || r.publisher.Stats().Faulty != 0 {
		t.Errorf("with few labels again: %v, %+v", err, r.publisher.Stats())
	}
}

func TestOneTenantCannotCrowdOutOtherPods(t *testing.T) {
	r := newRig(t, usual, town()...)
	greedy := func(n int) *networkingv1.NetworkPolicy {
		policy := admit(fmt.Sprint("greedy-", n), "web", 1)
		for i := range resolve.MaxSets/4 - 1 {
			policy.Spec.Ingress[0].From = append(policy.Spec.Ingress[0].From, networkingv1.NetworkPolicyPeer{
				NamespaceSelector: &metav1.LabelSelector{},
				PodSelector: &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{
					{Key: fmt.Sprint("k", n, "-", i), Operator: metav1.LabelSelectorOpDoesNotExist},
				}},
			})
		}
		return policy
	}
	for n := range 5 {
		r.apply(greedy(n)).drain()
	}
	if stats, fault := r.publisher.Stats(), r.record("np.shop.greedy-4").Spec.Policy.Fault; stats.Faulty != 1 || stats.Omitted != 0 || fault == "" {
		t.Fatalf("the stats are %+v, and the last policy's fault is %q", stats, fault)
	}
	r.remove(greedy(0)).drain()
	if r.after(time.Minute).drain(); r.publisher.Stats().Faulty != 0 {
		t.Error("the policy stays out although there is room")
	}
}

func TestABatchThatOutgrowsARecordIsSplit(t *testing.T) {
	r := newRig(t, usual, town()...)
	var pods []runtime.Object
	for i := range 3 {
		p := pod("shop", fmt.Sprint("big-", i), "web", 10+i)
		r.apply(p).drain()
		p = p.DeepCopy()
		p.Spec.Containers = []corev1.Container{{}}
		for port := range int32(10_000) {
			p.Spec.Containers[0].Ports = append(p.Spec.Containers[0].Ports, corev1.ContainerPort{Name: fmt.Sprint("p", i, port), ContainerPort: port + 1})
		}
		pods = append(pods, p)
	}
	r.apply(pods...).expect("create pods.shop.1", "create pods.shop.2", "create pods.shop.3", "update pods.shop.0", commit)
	if err := publishtest.Diff(r.store.List(), publish.Snapshot(append(town(), pods...))); err != nil {
		t.Errorf("%.500v", err)
	}
}

func TestARefusedPolicyIsOfferedAgain(t *testing.T) {
	r := newRig(t, usual, town()...)
	r.refuse = func(write *publish.Write) error {
		if policy := write.Record.Spec.Policy; policy != nil && policy.Fault == "" {
			return apierrors.NewBadRequest("no")
		}
		return nil
	}
	r.apply(admit("q", "web", 1)).expect("failed create np.shop.q", "create np.shop.q", commit)
	r.refuse = nil
	r.after(time.Minute).expect("update np.shop.q", commit)
	if faulty := r.publisher.Stats().Faulty; faulty != 0 {
		t.Errorf("%d policies are still faulty", faulty)
	}
}

func TestPolicyNamesAreValidAndDistinct(t *testing.T) {
	long := strings.Repeat("a.", 126)
	names := map[string]bool{}
	for _, key := range []resolve.PolicyKey{
		{Kind: translate.KindNetworkPolicy, Namespace: "a", Name: "b"},
		{Kind: translate.KindClusterNetworkPolicy, Name: "a.b"},
		{Kind: translate.KindNetworkPolicy, Namespace: "a", Name: long + "x"},
		{Kind: translate.KindNetworkPolicy, Namespace: "a", Name: long + "y"},
		{Kind: translate.KindNetworkPolicy, Namespace: "ab", Name: long + "y"},
	} {
		name := publish.PolicyName(key)
		if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 || names[name] || name == v1alpha1.CheckpointName {
			t.Errorf("%v is named %s: %v", key, name, problems)
		}
		names[name] = true
	}
}
