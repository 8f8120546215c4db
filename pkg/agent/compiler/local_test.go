package compiler

import (
	"fmt"
	"net/netip"
	"testing"

	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

func TestAnUnpublishedPodIsHeldOnlyWhereItCouldGetTooMuch(t *testing.T) {
	// The last two are another node's unpublished pod, and a pod in another range.
	withPods := []string{"10.0.1.9 10.0.1.2", "10.0.1.2 10.0.1.9", "10.0.1.9 10.0.2.77", "10.0.1.9 10.9.0.1"}
	for name, test := range map[string]struct {
		arrange func(*node)
		held    bool
	}{
		"no policy":           {func(*node) {}, false},
		"Accept selects pods": {func(n *node) { n.policy("rail", ingress(acceptFriend)) }, false},
		"Deny selects a block": {func(n *node) {
			n.policy("rail", ingress("action: Deny, allPorts: true, blocks: [{cidr: 192.0.2.0/24}]"))
		}, false},
		"an audited Deny":   {func(n *node) { n.policy("rail", "audit: true, "+ingress(denySuspect)) }, false},
		"Deny selects pods": {func(n *node) { n.policy("rail", "subject: {namespace: elsewhere}, "+ingress(denySuspect)) }, true},
		"Pass selects pods": {func(n *node) { n.policy("rail", ingress("action: Pass, allPorts: true, pods: [{}]")) }, true},
		"Deny names a port": {func(n *node) {
			n.policy("rail", "egress: {rules: [{action: Deny, allPeers: true, ports: [{name: admin}]}]}")
		}, true},
		"the address is another pod's": {func(n *node) { n.batch("shop.new", "old=10.0.1.9") }, true},
	} {
		t.Run(name, func(t *testing.T) {
			n := newKernelNode(t, Options{})
			n.batch("shop.far", "far=10.9.0.1")
			test.arrange(n)
			n.SetLocal("new", localPod("shop", "new", "10.0.1.9"))
			n.commit()
			if n.Held("new") != test.held || n.Published("new") || n.Held("web") {
				t.Errorf("held: %t, published: %t", n.Held("new"), n.Published("new"))
			}
			n.expect(!test.held, withPods...)
			n.allows("10.0.1.9 198.51.100.1", "10.0.1.1 10.0.1.2")
			if decider, _ := n.Decider(n.Stats().Generation, n.verdict(withPods[0]).Enforced[table.Egress]); (decider.Cause == CauseHold) != test.held {
				t.Errorf("the cause is %q", decider.Cause)
			}

			n.batch("shop.new", "new=10.0.1.9")
			n.settle()
			if n.Held("new") || !n.Published("new") {
				t.Error("the pod is published, but the compiler does not know")
			}
			n.allows(withPods...)
		})
	}
}

func TestOtherNodesGetTimeToLearnOfAPodThatTheyMustStop(t *testing.T) {
	deny := func(fields string) func(*node) {
		return func(n *node) { n.policy("rail", "subject: {namespace: elsewhere}, "+fields) }
	}
	for name, test := range map[string]struct {
		arrange func(*node)
		waits   bool
	}{
		"Accept selects it":         {deny(ingress("action: Accept, allPorts: true, pods: [{}]", "action: Deny, allPorts: true, pods: [{namespace: vault}]")), false},
		"Deny selects other pods":   {deny(ingress("action: Deny, allPorts: true, pods: [{podSelector: {}, set: other}]")), false},
		"Deny names another's port": {deny("egress: {rules: [{action: Deny, allPeers: true, ports: [{name: other}]}]}"), false},
		"Deny selects it":           {deny(ingress(denySuspect)), true},
		"Deny names its port":       {deny("egress: {rules: [{action: Deny, allPeers: true, ports: [{name: admin}]}]}"), true},
		"Pass selects its namespace": {
			deny(ingress("action: Pass, allPorts: true, pods: [{namespaceSelector: {matchLabels: {team: red}}}]")), true},
		"its address was another pod's": {func(n *node) { n.batch("shop.old", "old=10.0.1.9") }, true},
	} {
		for _, started := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", started: ", started), func(t *testing.T) {
				n := newKernelNode(t, Options{})
				test.arrange(n)
				pod := localPod("shop", "new", "10.0.1.9")
				pod.Started = started
				n.SetLocal("new", pod)
				n.commit()
				n.remove("shop.old")
				n.commit()
				n.put("shop.new", v1alpha1.RecordSpec{Type: v1alpha1.RecordEndpoints, Namespace: "shop", Endpoints: []v1alpha1.EndpointGroup{{
					Sets: []v1alpha1.SetID{"suspect"}, Ports: []v1alpha1.NamedPort{{Name: "admin", Protocol: "TCP", Port: 81}},
					Pods: []v1alpha1.Endpoint{{ID: "new", IPs: []string{"10.0.1.9"}}},
				}}})
				settle := n.commit().Settle
				if (settle != nil) != test.waits || n.Published("new") == test.waits || n.commit().Settle != nil {
					t.Fatalf("it waits: %t, and is published: %t", settle != nil, n.Published("new"))
				}
				n.expect(!test.waits || !started, "10.0.1.9 10.0.1.2")
				if test.waits {
					settle()
				}
				if n.commit(); !n.Published("new") {
					t.Error("it is still not published")
				}
				n.allows("10.0.1.9 10.0.1.2")
			})
		}
	}
}

func TestASecondInterfaceIsTheSamePeer(t *testing.T) {
	n := newKernelNode(t, Options{})
	second := localPod("shop", "web", "10.0.9.1")
	second.Addresses, second.Aliases = nil, second.Addresses
	n.SetLocal("second", second)
	n.policy("rail", ingress(denySuspect))
	n.commit()
	n.allows("10.0.9.1 10.0.1.2")
	n.batch("shop.here", "web=10.0.1.1,suspect")
	n.commit()
	n.denies("10.0.9.1 10.0.1.2")
}

func TestAHoldFollowsTheCluster(t *testing.T) {
	n := newKernelNode(t, Options{})
	n.SetLocal("new", localPod("fresh", "new", "10.0.1.9"))
	n.commit()
	n.allows("10.0.1.9 10.0.1.2")

	n.policy("rail", "subject: {namespace: elsewhere}, "+ingress(denySuspect))
	n.commit()
	n.denies("10.0.1.9 10.0.1.2")
	n.allows("10.0.1.9 10.9.0.2")

	n.batch("shop.far", "far=10.9.0.1")
	n.commit()
	n.denies("10.0.1.9 10.9.0.1", "10.0.1.9 10.9.0.2")

	// Without its namespace's labels, other nodes cannot judge it.
	n.batch("fresh.0", "new=10.0.1.9")
	n.commit()
	n.denies("10.0.1.9 10.0.1.2")

	n.remove("rail")
	n.commit()
	n.allows("10.0.1.9 10.0.1.2", "10.0.1.9 10.9.0.1")
}

func TestAPodThatIsNotKnownYetGetsTheLeastThatItMight(t *testing.T) {
	n := newKernelNode(t, Options{})
	n.policy("shop/other", "subject: {namespace: shop, podSelector: {matchLabels: {app: other}}}, "+ingress(acceptHTTP))
	known := localPod("shop", "new", "10.0.1.9")
	unknown := known
	unknown.ID, unknown.Labels = "", nil
	n.SetLocal("new", unknown)
	n.commit()
	n.denies("192.0.2.1 10.0.1.9")
	n.allows("10.0.1.9 192.0.2.1")

	n.SetLocal("new", known)
	n.commit()
	n.allows("192.0.2.1 10.0.1.9 81")
}

func TestAnUnknownNamespaceSealsOnlyForPoliciesThatCouldDeny(t *testing.T) {
	const ofRed = "subject: {namespaceSelector: {matchLabels: {team: red}}}, "
	const denyAll = "action: Deny, allPeers: true, allPorts: true"
	n := newKernelNode(t, Options{})
	n.SetLocal("new", localPod("fresh", "new", "10.0.1.9"))
	n.policy("fresh/http", ingress(acceptHTTP))
	n.policy("opens", ofRed+ingress("action: Accept, allPeers: true, allPorts: true"))
	n.policy("audited", "audit: true, "+ofRed+ingress(denyAll))
	n.policy("default", "tier: Baseline, "+ofRed+ingress(denyAll))
	n.commit()
	n.allows("192.0.2.1 10.0.1.9 80")
	n.denies("192.0.2.1 10.0.1.9 81")

	n.policy("closes", ofRed+ingress(denyAll))
	n.commit()
	n.denies("192.0.2.1 10.0.1.9 80")

	n.labels("fresh", "team=green")
	n.commit()
	n.allows("192.0.2.1 10.0.1.9 80")
}

func TestAnAddressHasItsLatestOwner(t *testing.T) {
	n := newKernelNode(t, Options{})
	n.policy("shop/friends", ingress(acceptFriend))
	const flow = "10.0.2.1 10.0.1.1"
	step := func(allowed bool, handovers string) {
		t.Helper()
		if result := n.commit(); fmt.Sprint(result.Withdrawn, result.Published) != handovers {
			t.Errorf("withdrawn and published: %v %v, want %s", result.Withdrawn, result.Published, handovers)
		}
		n.expect(allowed, flow)
	}
	n.batch("shop.a", "first=10.0.2.1,friend")
	step(true, "[] [{10.0.2.1 first}]")
	n.batch("shop.b", "first=10.0.2.1,friend") // a batch splits
	step(true, "[] []")
	n.batch("shop.a")
	step(true, "[] []")
	n.batch("shop.a", "second=10.0.2.1")
	step(false, "[{10.0.2.1 first}] [{10.0.2.1 second}]")
	n.batch("shop.b", "first=10.0.2.1,friend,more")
	step(false, "[] []")
	n.remove("shop.b")
	step(false, "[] []")
	n.batch("shop.a", "second=10.0.2.1,friend")
	step(true, "[] []")
	n.SetLocal("third", localPod("shop", "third", "10.0.2.1"))
	step(false, "[] []")
	n.DeleteLocal("third")
	step(true, "[] []")
	n.remove("shop.a")
	step(false, "[{10.0.2.1 second}] []")
}

func TestTheInterfaceTellsWhoseAPacketIs(t *testing.T) {
	n := newKernelNode(t, Options{})
	n.policy("shop/closed", "ingress: {}")
	judge := func(to string, device int) bool {
		t.Helper()
		n.commit()
		verdict, err := n.kernel.Judge(datapath.Connection{Client: netip.MustParseAddr("192.0.2.1"), Server: netip.MustParseAddr(to), ServerDevice: device})
		n.must(err)
		return verdict.Allowed()
	}
	web := localPod("shop", "web", "10.0.1.1")
	web.Device, web.Aliases = 7, []netip.Addr{netip.MustParseAddr("169.254.0.1")}
	n.SetLocal("web", web)
	if judge("224.0.0.1", 7) || judge("10.0.1.2", 7) || judge("169.254.0.1", 0) || !judge("224.0.0.1", 8) {
		t.Error("the pod's rules do not cover exactly its interface and addresses")
	}
	web.Device = 8
	n.SetLocal("web", web)
	if !judge("224.0.0.1", 7) || judge("224.0.0.1", 8) {
		t.Error("the rules did not follow the pod to another interface")
	}
	web.Forwards = true
	n.SetLocal("web", web)
	if !judge("192.0.2.2", 8) || judge("10.0.1.1", 8) {
		t.Error("what a pod forwards is taken for its own, or the reverse")
	}
}

func TestMalformedPoliciesAllowNothingAndAreNamed(t *testing.T) {
	for name, fields := range map[string]string{
		"a CIDR":             ingress(acceptHTTP, "action: Accept, blocks: [{cidr: 10.0.0.0/33}]"),
		"an exception":       ingress("action: Accept, allPorts: true, blocks: [{cidr: 0.0.0.0/0, except: [all]}]"),
		"a backward range":   ingress(acceptHTTP, "action: Accept, ports: [{protocol: TCP, first: 2, last: 1}]"),
		"a port too high":    ingress("action: Accept, allPeers: true, ports: [{protocol: TCP, first: 80, last: 65616}]"),
		"a protocol":         ingress(acceptHTTP, "action: Accept, ports: [{protocol: QUIC}]"),
		"an action":          ingress(acceptHTTP, "action: Log"),
		"a peer with no set": ingress(acceptHTTP, "action: Accept, pods: [{podSelector: {}}]"),
		"a peer's selector":  ingress(acceptHTTP, "action: Accept, pods: [{namespaceSelector: {matchExpressions: [{key: a, operator: Near}]}}]"),
		"the subject":        "subject: {namespace: shop, podSelector: {matchExpressions: [{key: a, operator: In}]}}, " + ingress(acceptHTTP),
	} {
		t.Run(name, func(t *testing.T) {
			n := newKernelNode(t, Options{})
			n.policy("shop/bad", fields)
			n.policy("vault/good", ingress(acceptHTTP))
			n.commit()
			if n.faulty() != "shop/bad" {
				t.Errorf("the faults are %v", n.Faults())
			}
			n.denies("192.0.2.1 10.0.1.1", "192.0.2.1 10.0.1.2 81")
			n.allows("192.0.2.1 10.0.1.2", "10.0.1.1 192.0.2.1")

			n.policy("shop/bad", ingress(acceptHTTP))
			if n.commit(); n.faulty() != "" {
				t.Errorf("the faults are %v", n.Faults())
			}
			n.allows("192.0.2.1 10.0.1.1")
		})
	}
}

func TestANamedPortOfAnUnknownProtocolOpensNothing(t *testing.T) {
	n := newKernelNode(t, Options{})
	web := localPod("shop", "web", "10.0.1.1")
	web.Ports = []v1alpha1.NamedPort{{Name: "new", Protocol: "QUIC", Port: 443}, {Name: "old", Protocol: "TCP", Port: 80}}
	n.SetLocal("web", web)
	n.policy("shop/named", ingress("action: Accept, allPeers: true, ports: [{name: new}, {name: old}]"))
	n.commit()
	n.allows("192.0.2.1 10.0.1.1 80")
	n.denies("192.0.2.1 10.0.1.1 0", "192.0.2.1 10.0.1.1 443")
}

func TestAMatchCanBeLookedUpForAFewGenerations(t *testing.T) {
	n := newKernelNode(t, Options{})
	n.policy("shop/first", ingress(acceptFriend, "name: http, "+acceptHTTP))
	n.commit()
	generation, match := n.Stats().Generation, n.verdict("192.0.2.1 10.0.1.1").Enforced[table.Ingress]
	for age := range recentGenerations + 1 {
		decider, found := n.Decider(generation, match)
		if found != (age < recentGenerations) || found && (decider.Policy.Source.Name != "shop/first" || decider.Index != 1 || decider.Name != "http") {
			t.Errorf("%d generations later: %+v, %t", age, decider, found)
		}
		n.policy(fmt.Sprint("earlier-", age), ingress(acceptFriend))
		n.commit()
	}
}
