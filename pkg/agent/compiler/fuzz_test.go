package compiler

import (
	"encoding/json"
	"testing"

	"sigs.k8s.io/yaml"

	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Whatever records say, a commit succeeds, and deleting them undoes them.
func FuzzMalformedRecords(f *testing.F) {
	seeds := []string{
		`{type: Policy, policy: {tier: Admin, subject: {namespaceSelector: {matchLabels: {team: red}}}, egress: {rules: [
		  {action: Deny, pods: [{namespace: shop, podSelector: {}, set: a}], ports: [{name: web}, {protocol: UDP, first: 1, last: 65535}]},
		  {action: Pass, blocks: [{cidr: "::/0", except: ["::ffff:10.0.0.0/104"]}, {cidr: 255.255.255.255/0}], ports: [{name: web}]}]}}}`,
		`{type: Policy, policy: {tier: Later, audit: true, subject: {podSelector: {matchExpressions: [{key: "", operator: In}]}},
		  ingress: {rules: [{action: Log, allPeers: true, ports: [{first: -1, last: 70000}]}]}}}`,
		`{type: Endpoints, namespace: shop, endpoints: [{sets: [a, a], ports: [{name: web, protocol: TCP, port: -1}],
		  pods: [{id: web, ips: [10.0.1.1, 10.0.1.1, "::", "fe80::1%eth0", "::ffff:10.0.1.2", nonsense]}, {ips: [10.0.1.1]}]}, {}]}`,
		`{type: Endpoints, endpoints: [{pods: [{id: x, ips: [10.0.1.2]}]}]}`,
		`{type: Namespace, namespace: fresh, namespaceLabels: {"": ""}}`,
		`{type: Namespace}`, `{type: Policy}`, `{type: Checkpoint}`,
	}
	for i, seed := range seeds {
		first, err := yaml.YAMLToJSON([]byte(seed))
		if err != nil {
			f.Fatal(err)
		}
		second, _ := yaml.YAMLToJSON([]byte(seeds[(i+2)%len(seeds)]))
		f.Add(first, second)
	}
	f.Fuzz(func(t *testing.T, firstText, secondText []byte) {
		var first, second v1alpha1.PolicyRecord
		if json.Unmarshal(firstText, &first.Spec) != nil || json.Unmarshal(secondText, &second.Spec) != nil {
			return
		}
		n := newNode(t, heap{}, Options{})
		remembered := n.remembered()
		for _, change := range []stream.Change{{"a": &first}, {"b": &second}, {"a": &second, "b": &first}, {"a": nil, "b": nil}} {
			_ = n.Apply(change) // it may refuse a part
			n.settle()
		}
		// A second record for a namespace displaces the first.
		n.labels("shop", "team=red")
		n.labels("vault", "team=blue")
		n.settle()
		if stats := n.Stats(); n.remembered() != remembered || stats.Rules != 0 || n.faulty() != "" || !n.Published("web") || !n.Published("safe") {
			t.Errorf("%d entries became %d: %+v, %v", remembered, n.remembered(), stats, n.Faults())
		}
	})
}
