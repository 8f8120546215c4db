package scenario_test

import (
	"reflect"
	"testing"

	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

var everything = scenario.Options{GuardRails: true, Audit: true, Skew: true}

func TestASeedFixesTheScenario(t *testing.T) {
	first, second := scenario.New(1, everything), scenario.New(1, everything)
	for range 300 {
		if a, b := first.Next(), second.Next(); !reflect.DeepEqual(a, b) {
			t.Fatalf("one seed gave both %s and %s", a, b)
		}
	}
}

// A generator whose verdicts were nearly all alike would let every test that uses it pass.
func TestVerdictsAreMixed(t *testing.T) {
	var total, allowed, changedByAudit int
	reasons := map[reference.Reason]int{}
	for seed := range uint64(30) {
		generator := scenario.New(seed, everything)
		for range seed * 3 {
			generator.Next()
		}
		cluster := generator.Cluster()
		for _, pod := range cluster.Pods {
			for _, from := range scenario.Addresses(pod) {
				for _, to := range generator.Addresses() {
					if from.Is4() != to.Is4() || cluster.PodAt(from) != pod || cluster.PodAt(to) == nil {
						continue
					}
					for _, target := range scenario.Targets(scenario.Ports...) {
						flow := reference.Flow{From: from, To: to, Protocol: target.Protocol, Port: target.Port}
						verdict := cluster.Judge(flow)
						total++
						reasons[verdict.Egress.Reason]++
						reasons[verdict.Ingress.Reason]++
						if verdict.Allowed() {
							allowed++
						}
						if verdict.Allowed() != cluster.JudgeWithAudit(flow).Allowed() {
							changedByAudit++
						}
					}
				}
			}
		}
	}
	t.Logf("%d flows, %d allowed, %d changed by audit; %v", total, allowed, changedByAudit, reasons)
	if allowed < total/4 || allowed > total*3/4 || changedByAudit < total/50 {
		t.Error("the verdicts are too much alike")
	}
	for _, reason := range []reference.Reason{reference.AdminRule, reference.NamespaceRule, reference.Isolated, reference.BaselineRule, reference.Unrestricted} {
		if reasons[reason] < total/50 {
			t.Errorf("%q is too rare", reason)
		}
	}
}

func TestNoAddressHasTwoLivePods(t *testing.T) {
	generator := scenario.New(2, everything)
	for range 2000 {
		event := generator.Next()
		for _, pod := range generator.Cluster().Pods {
			for _, address := range scenario.Addresses(pod) {
				if reference.Live(pod) && generator.Cluster().PodAt(address) != pod {
					t.Fatalf("after %s, %s is not %s's alone", event, address, pod.Name)
				}
			}
		}
	}
}
