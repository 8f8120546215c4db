package awsformat

import (
	"encoding/json"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
)

const target = "podSelectorEndpoints: [{namespace: ns, name: db-0}], "

func object(t *testing.T, name, spec string) *awsv1alpha1.PolicyEndpoint {
	t.Helper()
	object := &awsv1alpha1.PolicyEndpoint{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}}
	if err := yaml.UnmarshalStrict([]byte("{policyRef: {name: p}, "+spec+"}"), &object.Spec); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestEntries(t *testing.T) {
	for _, test := range []struct{ spec, ingress, fault string }{
		{`podIsolation: [Ingress]`, `{}`, ""},
		{`podIsolation: [Egress], ingress: [{cidr: 10.0.0.1}]`, `null`, ""},
		{`ingress: [{cidr: 10.0.0.1}, {cidr: 10.1.2.3/8, except: [10.9.0.0/16]}]`,
			`{rules:[{action:Accept,blocks:[{cidr:10.0.0.1/32},{cidr:10.0.0.0/8,except:[10.9.0.0/16]}],allPorts:true}]}`, ""},
		{`ingress: [{cidr: "::1", ports: [{protocol: TCP, port: 9000, endPort: 8100}, {protocol: UDP}]}]`,
			`{rules:[{action:Accept,blocks:[{cidr:::1/128}],ports:[{protocol:TCP,first:9000,last:9000},{protocol:UDP,last:65535}]}]}`, ""},
		{`ingress: [{cidr: not-an-ip}]`, `{}`, "not-an-ip"},
		{`ingress: [{cidr: 0.0.0.0/0, except: [junk]}]`, `{}`, "junk"},
		{`ingress: [{domainName: example.com}]`, `{}`, "domain names"},
		{`ingress: [{cidr: 10.0.0.1, ports: [{protocol: TCP, port: 70000}, {protocol: GRE}]}]`, `{rules:[{action:Accept,blocks:[{cidr:10.0.0.1/32}]}]}`, "not a range"},
	} {
		change, err := new(Reader).Put(object(t, "p-0", target+test.spec))
		encoded, _ := json.Marshal(change["ns/p"].Spec.Policy.Ingress)
		if got := strings.ReplaceAll(string(encoded), `"`, ""); got != test.ingress || (err == nil) != (test.fault == "") || err != nil && !strings.Contains(err.Error(), test.fault) {
			t.Errorf("%s\ngives %s and %v\n want %s and %q", test.spec, got, err, test.ingress, test.fault)
		}
	}
}

func TestChunksAreJoined(t *testing.T) {
	var r Reader
	rules := object(t, "p-1", "ingress: [{cidr: 10.0.0.1}], podSelectorEndpoints: [{namespace: other, name: db-1}]")
	if change, _ := r.Put(rules); change["ns/p"] != nil {
		t.Fatal("a policy with no target of its own namespace has a record")
	}
	change, _ := r.Put(object(t, "p-0", target+"podIsolation: [Ingress]"))
	policy := change["ns/p"].Spec.Policy
	subject, err := metav1.LabelSelectorAsSelector(policy.Subject.PodSelector)
	if err != nil || !subject.Matches(SubjectLabels("db-0")) || subject.Matches(SubjectLabels("db-1")) || len(policy.Ingress.Rules) != 1 {
		t.Fatalf("the policy is %+v (%v)", policy, err)
	}
	if policy := r.Delete(rules)["ns/p"].Spec.Policy; len(policy.Ingress.Rules) != 0 {
		t.Errorf("a deleted chunk's rules stay: %+v", policy.Ingress)
	}
	if change, _ := r.Replace(nil); len(change) != 1 || change["ns/p"] != nil || len(r.chunks)+len(r.parents) > 0 {
		t.Errorf("an empty list gives %v", change)
	}
}
