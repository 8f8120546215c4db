package translate

import (
	"encoding/json"
	"strings"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Sound policies are checked by their verdicts, in test/pipeline.

func parse[T any](t *testing.T, spec string) *T {
	t.Helper()
	object := new(T)
	if err := yaml.Unmarshal([]byte("{metadata: {namespace: shop, name: p}, spec: "+spec+"}"), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestSpellingsOfASelectorShareASet(t *testing.T) {
	for _, peer := range []string{
		`{podSelector: {matchLabels: {app: web}}}`,
		`{podSelector: {matchExpressions: [{key: app, operator: In, values: [web, web]}]}}`,
		`{podSelector: {matchLabels: {app: web}}, namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: shop}}}`,
	} {
		policy := NetworkPolicy(parse[networkingv1.NetworkPolicy](t, `{ingress: [{from: [`+peer+`]}]}`))
		// Stored records hold this ID, so it can never change.
		if got := policy.Ingress.Rules[0].Pods[0].Set; got != "RAFr91BEMjd8xhI5" {
			t.Errorf("%s is the set %s", peer, got)
		}
	}
}

func check(t *testing.T, spec string, policy *v1alpha1.Policy, rules *v1alpha1.RuleList, want, fault string) {
	t.Helper()
	if got, _ := json.Marshal(rules); string(got) != want || !strings.Contains(policy.Fault, fault) || (fault == "") != (policy.Fault == "") {
		t.Errorf("%s\ngives %s with the fault %q\n want %s with %q", spec, got, policy.Fault, want, fault)
	}
}

func TestAwkwardNetworkPolicies(t *testing.T) {
	for _, test := range []struct{ spec, want, fault string }{
		{`{ingress: [{from: [{ipBlock: {cidr: 010.1.2.3/8, except: ["::ffff:10.9.0.0/112", 11.0.0.0/8]}}]}]}`,
			`{"rules":[{"action":"Accept","blocks":[{"cidr":"10.0.0.0/8","except":["10.9.0.0/16"]}],"allPorts":true}]}`, ""},
		{`{ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [junk]}}]}]}`, `{"rules":[{"action":"Accept","allPorts":true}]}`, `"junk" is not a CIDR`},
		{`{ingress: [{from: [{}]}]}`, `{"rules":[{"action":"Accept","allPorts":true}]}`, "needs either"},
		{`{ingress: [{ports: [{port: 90, endPort: 80}]}]}`, `{"rules":[{"action":"Accept","allPeers":true}]}`, "90-80"},
		{`{podSelector: {matchExpressions: [{key: a, operator: Near}]}, ingress: [{}]}`, `{}`, "whole namespace"},
	} {
		policy := NetworkPolicy(parse[networkingv1.NetworkPolicy](t, test.spec))
		check(t, test.spec, policy, policy.Ingress, test.want, test.fault)
	}
}

func TestClusterPoliciesFailClosed(t *testing.T) {
	const nothing, denial = `{"rules":[{"action":"Accept"}]}`, `{"rules":[{"action":"Deny","allPeers":true,"allPorts":true}]}`
	for _, test := range []struct{ rule, want, fault string }{
		{`{action: Accept, to: [{namespaces: {}}, {domainNames: [example.com]}]}`, nothing, "domainNames"},
		{`{action: Accept, to: [{}]}`, nothing, "unknown kind"},
		{`{action: Deny, to: [{}]}`, denial, "unknown kind"},
		{`{action: Pass, to: [{}]}`, denial, "unknown kind"},
		{`{action: Log, to: [{namespaces: {}}]}`, denial, `"Log"`},
		{`{action: Accept, to: [{namespaces: {}}], protocols: [{}]}`, nothing, "protocol"},
	} {
		spec := `{tier: Admin, subject: {namespaces: {}}, egress: [` + test.rule + `]}`
		policy := ClusterNetworkPolicy(parse[policyv1beta1.ClusterNetworkPolicy](t, spec), nil)
		check(t, spec, policy, policy.Egress, test.want, test.fault)
	}
}
