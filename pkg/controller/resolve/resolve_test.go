package resolve

import (
	"net/netip"
	"reflect"
	"slices"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/translate"
	"picket.dev/picket/test/scenario"
)

func TestAnAddressHasOneOwner(t *testing.T) {
	addr := netip.MustParseAddr("10.0.0.1")
	shows := []netip.Addr{addr}
	claim := func(uid types.UID, ip string) []v1alpha1.AddressClaim {
		return []v1alpha1.AddressClaim{{UID: uid, IPs: []string{ip}}}
	}
	for name, test := range map[string]struct {
		winner, loser PodFacts
		claims        []v1alpha1.AddressClaim
	}{
		"a claim": {
			winner: PodFacts{UID: "a", Node: "n", Terminating: true}, loser: PodFacts{UID: "b", Created: 1, StatusAddrs: shows},
			claims: claim("a", "10.0.0.1"),
		},
		"no claim from another node": {
			winner: PodFacts{UID: "a", StatusAddrs: shows}, loser: PodFacts{UID: "b", Node: "other", Created: 1},
			claims: claim("b", "10.0.0.1"),
		},
		"a claim of another address": {
			winner: PodFacts{UID: "a", StatusAddrs: shows}, loser: PodFacts{UID: "b", Node: "n", Created: 1, StatusAddrs: shows},
			claims: claim("b", "10.0.0.2"),
		},
		"not terminating": {winner: PodFacts{UID: "a", StatusAddrs: shows}, loser: PodFacts{UID: "b", Created: 1, Terminating: true, StatusAddrs: shows}},
		"created later":   {winner: PodFacts{UID: "a", Created: 1, StatusAddrs: shows}, loser: PodFacts{UID: "b", StatusAddrs: shows}},
		"the UID":         {winner: PodFacts{UID: "b", StatusAddrs: shows}, loser: PodFacts{UID: "a", StatusAddrs: shows}},
	} {
		for _, order := range []string{"wlc", "wcl", "lwc", "lcw", "cwl", "clw"} {
			r := New()
			for _, step := range order {
				switch step {
				case 'w':
					r.SetPod("ns", "winner", &test.winner)
				case 'l':
					r.SetPod("ns", "loser", &test.loser)
				default:
					r.SetClaims("n", test.claims)
				}
			}
			if !slices.Contains(r.Pod("ns", "winner").Addrs, addr) || slices.Contains(r.Pod("ns", "loser").Addrs, addr) {
				t.Errorf("%s, in the order %s: the owner is %+v", name, order, r.Owner(addr))
			}
		}
	}
}

func TestNothingIsLeftOfAnEmptiedCluster(t *testing.T) {
	generator, r := scenario.New(1, scenario.Options{GuardRails: true}), New()
	held := []*v1alpha1.Policy{}
	objects := scenario.Objects(generator.Cluster())
	for _, object := range objects {
		r.Apply(object)
	}
	r.Track()
	for _, name := range r.TakeNamespaces() {
		labels, _ := r.NamespaceLabels(name)
		r.SetViews(name, labels)
	}
	for _, key := range r.TakePolicies() {
		held = append(held, r.Policy(key))
		r.Hold(r.Policy(key))
	}
	if !slices.ContainsFunc(r.TakePods(), func(pod *Pod) bool { return len(r.Sets(pod)) > 0 }) {
		t.Fatal("no pod is in a set")
	}

	for _, object := range objects {
		r.Remove(object)
	}
	for _, policy := range held {
		r.Release(policy)
	}
	for _, name := range r.TakeNamespaces() {
		r.SetViews(name)
	}
	r.TakePods()
	r.TakePolicies()
	for field, value := range reflect.ValueOf(r).Elem().Fields() {
		if value.Kind() == reflect.Map && value.Len() > 0 {
			t.Errorf("%s has %d entries", field.Name, value.Len())
		}
	}
}

func TestAForgedSetIsNotSound(t *testing.T) {
	selection := v1alpha1.PodSelection{Namespace: "a", PodSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "web"}}}
	peers := []v1alpha1.PodPeer{{PodSelection: selection, Set: translate.SetOf(selection)}}
	policy := &v1alpha1.Policy{Ingress: &v1alpha1.RuleList{Rules: []v1alpha1.Rule{{Pods: peers}}}}
	if !Sound(policy) {
		t.Error("a true set is not sound")
	}
	if peers[0].Namespace = "b"; Sound(policy) {
		t.Error("another selection with the same ID is sound")
	}
}
