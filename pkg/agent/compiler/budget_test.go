package compiler

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"testing"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

const smallBudget = 100_000

// manyPorts writes a policy with one rule for so many even TCP ports, from 2.
func (n *node) manyPorts(key string, action v1alpha1.Action, count int32) {
	spec := n.parse(key, ingress("allPeers: true, action: "+string(action)))
	rule := &spec.Policy.Ingress.Rules[0]
	for i := range count {
		rule.Ports = append(rule.Ports, v1alpha1.Port{Protocol: "TCP", First: 2 + 2*i, Last: 2 + 2*i})
	}
	n.put(key, spec)
}

func TestAPolicyOverTheBudgetIsCutAndNamed(t *testing.T) {
	n := newKernelNode(t, Options{Budget: smallBudget})
	n.policy("shop/small", ingress("action: Accept, allPeers: true, ports: [{protocol: TCP, first: 81, last: 81}]"))
	n.manyPorts("vault/large", v1alpha1.ActionAccept, 4000)
	n.manyPorts("shop/huge", v1alpha1.ActionAccept, 7000)
	n.commit()
	if faults := n.Faults(); n.faulty() != "shop/huge" || !errors.Is(faults[0].Err, ErrTooLarge) || n.Stats().Pressure > 1 {
		t.Fatalf("the faults are %v, and the pressure %v", faults, n.Stats().Pressure)
	}
	n.allows("192.0.2.1 10.0.1.1 81", "192.0.2.1 10.0.1.2 8000")
	n.denies("192.0.2.1 10.0.1.1 80", "192.0.2.1 10.0.1.1 83", "192.0.2.1 10.0.1.2 8002")

	n.manyPorts("shop/huge", v1alpha1.ActionAccept, 100)
	if n.commit(); n.faulty() != "" {
		t.Errorf("after the policy shrank the faults are %v", n.Faults())
	}
	n.allows("192.0.2.1 10.0.1.1 80")
}

func TestACutPolicyComesBackWhenThereIsRoom(t *testing.T) {
	n := newKernelNode(t, Options{Budget: smallBudget})
	n.manyPorts("shop/larger", v1alpha1.ActionAccept, 4000)
	n.manyPorts("vault/large", v1alpha1.ActionAccept, 3000)
	n.commit()
	n.denies("192.0.2.1 10.0.1.1")
	n.remove("vault/large")
	n.commit()
	n.allows("192.0.2.1 10.0.1.1")
}

func TestAClusterPolicyOverTheBudgetStillDenies(t *testing.T) {
	n := newKernelNode(t, Options{Budget: smallBudget})
	n.policy("shop/http", ingress(acceptHTTP))
	n.manyPorts("rail", v1alpha1.ActionDeny, 7000)
	n.commitCuts("rail")
	n.denies("192.0.2.1 10.0.1.1", "192.0.2.1 10.0.1.2 14000")
}

// Each of the tenant's blocks makes a row, which repeats the others' rules.
func TestATenantCannotGetAnothersPolicyCut(t *testing.T) {
	n := newKernelNode(t, Options{Budget: smallBudget})
	const everyone = "blocks: [{cidr: 0.0.0.0/0}], ports: [{protocol: TCP, first: %d, last: %[1]d}], action: "
	var denials, admissions, hosts []string
	for i := range 20 {
		denials = append(denials, fmt.Sprintf(everyone+"Deny", 1000+i))
		admissions = append(admissions, fmt.Sprintf(everyone+"Accept", 80+i))
	}
	for i, addr := 0, netip.MustParseAddr("172.16.0.0"); i < 400; i, addr = i+1, addr.Next() {
		hosts = append(hosts, fmt.Sprintf("action: Accept, allPorts: true, blocks: [{cidr: %s/32}]", addr))
	}
	n.policy("rail", ingress(denials...))
	n.policy("vault/neighbour", ingress(admissions...))
	n.policy("shop/hosts", ingress(hosts...))
	n.commitCuts("shop/hosts")
	n.allows("192.0.2.1 10.0.1.2")
}

func TestManySmallPoliciesAreCutInTheirOwnNamespace(t *testing.T) {
	n := newKernelNode(t, Options{Budget: smallBudget})
	n.manyPorts("vault/largest", v1alpha1.ActionAccept, 500)
	for i := range 1000 {
		n.manyPorts(fmt.Sprint("shop/small-", i), v1alpha1.ActionAccept, 50)
	}
	n.commit()
	if cut := n.faulty(); strings.Contains(cut, "vault") || len(n.Faults()) < 875 {
		t.Errorf("%d policies were cut: %.200s", len(n.Faults()), cut)
	}
	n.allows("192.0.2.1 10.0.1.2 1000")
	n.denies("192.0.2.1 10.0.1.1 81")
}

func TestPeersThatArriveLaterCountAgainstTheBudget(t *testing.T) {
	n := newKernelNode(t, Options{Budget: smallBudget})
	var rules []string
	for i := range 300 {
		rules = append(rules, fmt.Sprintf("action: Accept, pods: [{podSelector: {}, set: s%d}], %s", i, repeated(30)))
	}
	n.policy("shop/classes", ingress(rules...))
	for i := 0; n.faulty() == ""; i++ {
		address := fmt.Sprintf("10.1.%d.%d", i/200, i%200)
		n.batch(fmt.Sprint("shop.", i), fmt.Sprintf("pod-%d=%s,s%d", i, address, i))
		n.commit()
		if n.expect(n.faulty() == "", address+" 10.0.1.1"); i == len(rules) {
			t.Fatalf("nothing was cut at a pressure of %v", n.Stats().Pressure)
		}
	}
}

// These peers match no pod, so they take time and no room.
func TestMatchingNamespacesCountsAgainstTheBudget(t *testing.T) {
	for name, set := range map[string]string{"whole namespaces": "", "sets": ", podSelector: {}, set: s"} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, heap{}, Options{Budget: smallBudget})
			var peers []string
			for i := range 400 {
				n.labels(fmt.Sprint("team-", i), "")
				peers = append(peers, fmt.Sprintf("{namespaceSelector: {matchLabels: {k%d: v}}%s}", i, set))
			}
			n.policy("vault/modest", ingress("action: Accept, allPorts: true, pods: ["+peers[0]+"]"))
			n.policy("shop/picky", ingress("action: Accept, allPorts: true, pods: ["+strings.Join(peers, ",")+"]"))
			n.commitCuts("shop/picky")
		})
	}
}

// A policy may repeat a name, and each of a pod's containers may give it a number.
func TestRepeatedPortNamesDoNotMultiply(t *testing.T) {
	const count = 1000
	n := newKernelNode(t, Options{Budget: smallBudget})
	web := localPod("shop", "web", "10.0.1.1")
	for i := range int32(count) {
		web.Ports = append(web.Ports, v1alpha1.NamedPort{Name: "http", Protocol: "TCP", Port: 2 + 2*i})
	}
	n.SetLocal("web", web)
	n.policy("shop/named", ingress("action: Accept, allPeers: true, ports: ["+strings.Repeat("{name: http},", count)+"]"))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	n.commit()
	runtime.ReadMemStats(&after)
	if spent := after.TotalAlloc - before.TotalAlloc; spent > 8<<20 {
		t.Errorf("the commit allocated %d MiB", spent>>20)
	}
	n.allows("192.0.2.1 10.0.1.1 80")
	n.denies("192.0.2.1 10.0.1.1 81")
}

func TestAnAuditedPolicyIsCutBeforeAnEnforcedOne(t *testing.T) {
	n := newKernelNode(t, Options{Budget: smallBudget})
	n.manyPorts("rail", v1alpha1.ActionDeny, 4000)
	for i := range 3 {
		n.policy(fmt.Sprint("trial-", i), "audit: true, egress: {rules: [{action: Deny, allPeers: true, ports: ["+
			strings.Repeat("{protocol: UDP, first: 1, last: 1},", 2400)+"]}]}")
	}
	n.commitCuts("trial-0 trial-1 trial-2")
	n.allows("192.0.2.1 10.0.1.1 81")
}

// crowd starts so many pods in shop, each with its own number for the port http.
func (n *node) crowd(count int) {
	for i := range count {
		pod := localPod("shop", fmt.Sprint("pod-", i), fmt.Sprint("10.0.2.", i))
		pod.Ports = []v1alpha1.NamedPort{{Name: "http", Protocol: "TCP", Port: int32(20000 + i)}}
		n.SetLocal(pod.Name, pod)
	}
}

// Each of the tenant's pods needs its own copy of the cluster policy's ports.
func TestATenantAnswersForItsCopiesOfAClusterPolicy(t *testing.T) {
	for name, write := range map[string]func(*node){
		"by port name": func(n *node) {
			n.policy("shop/named", ingress("action: Accept, allPeers: true, ports: [{name: http}]"))
		},
		"by policy": func(n *node) {
			for i := range 30 {
				n.policy(fmt.Sprint("shop/own-", i), fmt.Sprintf("subject: {podSelector: {matchLabels: {app: pod-%d}}}, %s", i, ingress(acceptHTTP)))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newKernelNode(t, Options{Budget: smallBudget})
			n.crowd(30)
			n.manyPorts("rail", v1alpha1.ActionDeny, 300)
			n.manyPorts("vault/larger", v1alpha1.ActionAccept, 500)
			write(n)
			n.commit()
			if cut := n.faulty(); cut == "" || strings.Count(cut, "shop/") != len(n.Faults()) {
				t.Errorf("these were cut: %s", cut)
			}
			n.allows("192.0.2.1 10.0.1.2 1000")
			n.denies("192.0.2.1 10.0.1.2 600")
		})
	}
}

func TestATenantsPortNamesDoNotMultiplyAnothersRules(t *testing.T) {
	n := newKernelNode(t, Options{Budget: smallBudget})
	n.crowd(30)
	n.policy("shop/named", "egress: {rules: [{action: Accept, pods: [{podSelector: {}, set: none}], ports: [{name: http}]}]}")
	n.policy("vault/wide", "egress: {rules: [{action: Accept, pods: [{namespaceSelector: {}}], "+repeated(500)+"}]}")
	n.commitCuts("")
	n.allows("10.0.1.2 10.0.2.7")
	n.denies("10.0.1.2 10.0.2.7 81")
}

func TestAnAuditedPolicyGetsNoEnforcedOneCut(t *testing.T) {
	trial := func(ports int) string {
		return "audit: true, " + ingress("action: Accept, allPeers: true, ports: ["+strings.Repeat("{protocol: UDP, first: 1, last: 1},", ports)+"]")
	}
	t.Run("of another tenant", func(t *testing.T) {
		n := newKernelNode(t, Options{Budget: smallBudget})
		n.manyPorts("vault/large", v1alpha1.ActionAccept, 4000)
		n.policy("shop/trial", trial(3000))
		n.commitCuts("shop/trial")
		n.allows("192.0.2.1 10.0.1.2", "192.0.2.1 10.0.1.1")
	})
	// Even with no rules it isolates, which takes a copy of the cluster policy's ports.
	t.Run("of the cluster", func(t *testing.T) {
		n := newKernelNode(t, Options{Budget: smallBudget})
		n.manyPorts("rail", v1alpha1.ActionDeny, 4000)
		n.policy("shop/trial", "audit: true, ingress: {}")
		n.commitCuts("shop/trial")
		n.allows("192.0.2.1 10.0.1.2 81", "192.0.2.1 10.0.1.1 81")
		n.denies("192.0.2.1 10.0.1.1")
	})
	t.Run("and is not cut for one", func(t *testing.T) {
		n := newKernelNode(t, Options{Budget: smallBudget})
		n.manyPorts("vault/huge", v1alpha1.ActionAccept, 7000)
		n.policy("shop/trial", trial(10))
		n.commitCuts("vault/huge")
	})
}

// repeated returns the field of a rule with so many ports.
func repeated(count int) string {
	return "ports: [" + strings.Repeat("{protocol: TCP, first: 80, last: 80},", count) + "]"
}

func (n *node) commitCuts(want string) {
	n.Helper()
	if n.commit(); n.faulty() != want {
		n.Errorf("%q was cut, want %q", n.faulty(), want)
	}
}

func TestACutPolicyComesBackWhenCheapOnesGo(t *testing.T) {
	t.Run("one that only isolates", func(t *testing.T) {
		n := newNode(t, heap{}, Options{Budget: smallBudget})
		n.manyPorts("rail", v1alpha1.ActionDeny, 4000)
		n.policy("shop/deny", "ingress: {}")
		n.commitCuts("rail")
		n.remove("shop/deny")
		n.commitCuts("")
	})
	t.Run("of many tenants", func(t *testing.T) {
		n := newNode(t, heap{}, Options{Budget: smallBudget})
		for i := range 20 {
			team := fmt.Sprint("team-", i)
			n.SetLocal(team, localPod(team, team, fmt.Sprint("10.0.2.", i)))
			n.manyPorts(team+"/small", v1alpha1.ActionAccept, 300)
		}
		n.manyPorts("shop/large", v1alpha1.ActionAccept, 1000)
		n.commitCuts("shop/large")
		for i := range 5 {
			n.remove(fmt.Sprint("team-", i, "/small"))
		}
		n.commitCuts("")
	})
}

func TestAClusterPolicyThatCannotFitTakesNoTenantsWithIt(t *testing.T) {
	n := newNode(t, heap{}, Options{Budget: smallBudget})
	rules := func(action string, ports int) string {
		rest := "action: " + action + ", " + repeated(ports)
		return ingress("allPeers: true, "+rest, "blocks: [{cidr: 192.0.2.0/24}], "+rest)
	}
	n.policy("rail", "subject: {namespace: shop}, "+rules("Deny", 3500))
	n.policy("shop/small", rules("Accept", 20))
	n.commitCuts("rail")
}

func TestAnAuditingNodeSparesClusterPoliciesToo(t *testing.T) {
	for _, audit := range []bool{false, true} {
		n := newNode(t, heap{}, Options{Budget: smallBudget, Audit: audit})
		n.manyPorts("rail", v1alpha1.ActionDeny, 2500)
		n.manyPorts("shop/large", v1alpha1.ActionAccept, 2000)
		n.commitCuts("shop/large")
	}
}

func TestPodsStartInPlaceWhenNoAuditFits(t *testing.T) {
	n := newNode(t, heap{}, Options{Budget: smallBudget})
	n.manyPorts("rail", v1alpha1.ActionDeny, 4000)
	n.policy("shop/trial", "audit: true, ingress: {}")
	n.policy("vault/later", "audit: true, subject: {podSelector: {matchLabels: {app: late}}}, ingress: {}")
	n.commitCuts("shop/trial")
	n.SetLocal("next", localPod("shop", "next", "10.0.1.3"))
	if n.commit().Rebuilt {
		t.Error("a pod's start rebuilt the image")
	}
	// An audit that is new to the node is not left out in silence.
	n.SetLocal("late", localPod("vault", "late", "10.0.1.4"))
	n.commitCuts("shop/trial vault/later")
	n.remove("rail")
	n.commitCuts("")
}

func TestATenantsNamesForPodsDoNotMultiplyAnothersBlocks(t *testing.T) {
	n := newNode(t, heap{}, Options{Budget: smallBudget})
	n.crowd(30)
	var blocks []string
	for i := range 200 {
		blocks = append(blocks, fmt.Sprintf("{cidr: 172.16.%d.0/25}", i))
	}
	n.policy("vault/dns", "egress: {rules: [{action: Accept, blocks: ["+strings.Join(blocks, ",")+"], ports: [{name: dns}]}]}")
	n.policy("shop/named", "egress: {rules: [{action: Accept, pods: [{podSelector: {}, set: none}], ports: [{name: http}]}]}")
	n.commitCuts("")
}

func TestAPolicyThatPodsCrowdedOutComesBack(t *testing.T) {
	n := newKernelNode(t, Options{Budget: smallBudget})
	n.policy("rail", ingress("action: Deny, allPeers: true, ports: [{name: http},"+strings.Repeat("{protocol: TCP, first: 81, last: 81},", 300)+"]"))
	n.crowd(30)
	n.commit()
	if !n.Pardon() {
		t.Fatal("nothing was cut")
	}
	n.commit()
	n.denies("192.0.2.1 10.0.1.2", "192.0.2.1 10.0.1.2 81")

	for i := range 30 {
		n.DeleteLocal(fmt.Sprint("pod-", i))
	}
	n.Pardon()
	if n.commit(); n.Pardon() {
		t.Error("it is still cut")
	}
	n.allows("192.0.2.1 10.0.1.2")
	n.denies("192.0.2.1 10.0.1.2 81")
}
