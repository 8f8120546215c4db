package node_test

import (
	"os"
	"path/filepath"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"picket.dev/picket/test/lab"
)

func TestAddons(t *testing.T) {
	l, op, dir := shared(t), operator{t: t}, t.TempDir()
	write := func(name, text string) { lab.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644)) }
	// Each file needs those that sort after it.
	write("a-gadget.yaml", "apiVersion: example.com/v1\nkind: Gadget\nmetadata: {name: first}\n")
	write("b-namespace.yml", "apiVersion: v1\nkind: Namespace\nmetadata: {name: gadgets}\n")
	write("c-crd.yaml", `apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gadgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Gadget, plural: gadgets}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
`)
	write("d-broken.yaml", "apiVersion: v1\nstringData: {password: hunter2}\n")
	op.run("addons", "apply", dir, "-n", "gadgets").wants(2, "d-broken.yaml: document 1 has no kind", "Nothing was applied").lacks("hunter2", "/gadgets")

	lab.Must(t, os.Remove(filepath.Join(dir, "d-broken.yaml")))
	gadgets := schema.GroupVersionResource{Group: "example.com", Version: "v1", Resource: "gadgets"}
	var versions [2]string
	for i := range versions {
		op.run("addons", "apply", dir, "-n", "gadgets").wants(0, "gadgets.example.com applied namespace/gadgets applied gadget.example.com/first applied")
		gadget, err := l.Dynamic.Resource(gadgets).Namespace("gadgets").Get(t.Context(), "first", metav1.GetOptions{})
		lab.Must(t, err)
		versions[i] = gadget.GetResourceVersion()
	}
	equal(t, "the version after a second run", versions[1], versions[0])
	op.run("addons", "aply", dir).wants(2, "unknown command")
}

// A webhook that went first would refuse the workload that is to serve it, on every run.
func TestAddonsWebhookGoesLast(t *testing.T) {
	l, dir := shared(t), t.TempDir()
	lab.Must(t, os.WriteFile(filepath.Join(dir, "checker.yaml"), []byte(`apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: checker}
webhooks:
  - {name: checker.example.com, admissionReviewVersions: [v1], sideEffects: None, clientConfig: {url: "https://127.0.0.1:1"},
     objectSelector: {matchLabels: {app: checker}}, rules: [{apiGroups: [apps], apiVersions: [v1], operations: [CREATE], resources: [deployments]}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: checker, labels: {app: checker}}
spec:
  selector: {matchLabels: {app: checker}}
  template: {metadata: {labels: {app: checker}}, spec: {containers: [{name: checker, image: checker}]}}
`), 0o644))
	operator{t: t}.run("addons", "apply", dir).wants(0, "deployment.apps/checker applied validatingwebhookconfiguration.admissionregistration.k8s.io/checker applied")
	lab.Must(t, l.Client.AdmissionregistrationV1().ValidatingWebhookConfigurations().Delete(t.Context(), "checker", metav1.DeleteOptions{}))
}
