//go:build cluster

package cluster_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"picket.dev/picket/test/lab"
)

// TestTutorial follows docs/tutorial.md.
func TestTutorial(t *testing.T) {
	l := installed(t)
	run := func(status int, args string) string {
		t.Helper()
		out := kubectlExiting(t, status, strings.Fields(args)...)
		t.Logf("$ kubectl %s\n%s", args, out)
		return out
	}
	// await repeats a look until its text, less the padding of columns, has every part.
	await := func(look func() string, parts ...string) {
		t.Helper()
		lab.Must(t, lab.Eventually(t.Context(), func(context.Context) error {
			text := regexp.MustCompile(" +").ReplaceAllString(look(), " ")
			for _, part := range parts {
				if !regexp.MustCompile(part).MatchString(text) {
					return fmt.Errorf("no %q in:\n%s", part, text)
				}
			}
			return nil
		}))
	}
	store, err := os.ReadFile(l.Path("examples/tutorial/store.yaml"))
	lab.Must(t, err)
	lab.Must(t, l.Apply(t.Context(), strings.ReplaceAll(string(store), "busybox:1.37", lab.BusyboxImage)))
	readers := l.Path("examples/rbac/flow-readers.yaml")
	t.Cleanup(func() {
		kubectl(t, "delete", "--wait=false", "namespace", "store", "street")
		kubectl(t, "delete", "--ignore-not-found", "-f", readers)
	})
	readyPods(t, "store", "app", 3)
	readyPods(t, "street", "app", 2)
	web := kubectl(t, "-n", "store", "get", "service", "web", "-o", "jsonpath={.spec.clusterIP}")
	visit := func(pod string) func() string {
		return func() string {
			return kubectl(t, "-n", "street", "exec", pod, "--", "sh", "-c", "timeout 1 wget -qO- "+web+" || echo FAILED")
		}
	}
	flows := func(args string) func() string {
		return func() string { return kubectl(t, strings.Fields("picket flows -n store --follow=false "+args)...) }
	}
	// A later tier's failure would have "web" before it.
	refused := func(pod string) {
		t.Helper()
		if answer := strings.TrimSpace(visit(pod)()); answer != "FAILED" {
			t.Fatalf("%s got %q", pod, answer)
		}
	}
	const works, customerToWeb = "web api db", `street/customer store/web-\S+ TCP/8080 ingress: `
	await(visit("customer"), works)
	await(visit("stranger"), works)

	deny := l.Path("examples/tutorial/default-deny.yaml")
	wantText(t, run(1, "picket diff -f "+deny), "closes  street/customer")
	run(0, "apply -f "+deny)
	run(0, "picket wait -n store default-deny")
	refused("customer")
	// The suggestion must not take in what was dropped.
	refused("stranger")
	await(flows("--verdict denied"), "denied "+customerToWeb+"no rule allows it; isolated by NetworkPolicy store/default-deny", "denied street/stranger")
	wantText(t, run(1, "picket explain street/customer store/svc/web --port 80"), "on TCP/8080", "isolated by NetworkPolicy store/default-deny", "name: allow-web-from-customer-8080")

	run(0, "-n store annotate networkpolicy default-deny picket.dev/mode=audit")
	run(0, "picket wait -n store default-deny")
	await(visit("customer"), works)
	await(flows("--verdict would-deny"), customerToWeb, `store/web-\S+ store/api-\S+ TCP/9000`, `store/api-\S+ store/db-\S+ TCP/5432`)
	suggested := filepath.Join(l.Dir, "suggested.yaml")
	lab.Must(t, os.WriteFile(suggested, []byte(run(0, "picket suggest -n store")), 0o600))
	run(0, "apply -f "+suggested)
	run(0, "-n store delete networkpolicy default-deny")
	run(0, "picket wait -n store deny-the-rest")
	await(visit("customer"), works)
	refused("stranger")
	await(flows("--policy deny-the-rest"), "denied street/stranger")
	await(func() string { return run(0, "picket matrix -n store") }, "\nstore/api - TCP/5432 - -\n", "\nstreet/customer - - TCP/8080")
	wantText(t, run(1, "picket explain street/stranger store/svc/web --port 80"), "it wants pods with app=customer, but street/stranger has app=stranger")
	wantText(t, run(1, "picket lint -n store"), "[no-dns]")

	// RBAC alone decides who reads records, and who asks for more.
	const asReader = "picket flows -n store --as=reader --as-group=flow-readers"
	wantText(t, run(2, asReader), "forbidden")
	run(0, "apply -f "+readers)
	await(func() string {
		out, _ := l.Kubectl(t.Context(), strings.Fields(asReader+" --follow=false")...)
		return out
	}, "street/stranger")
	stream, err := l.Control.Start("flows", "kubectl", strings.Fields(asReader+" --allowed --pod db --verdict allowed")...)
	lab.Must(t, err)
	defer stream.Kill()
	await(func() string { return visit("customer")() + stream.Log() }, `allowed store/api-\S+ store/db-\S+ TCP/5432 ingress: NetworkPolicy store/allow-db ingress\[0\]`)
	lab.Must(t, stream.Stop(t.Context()))

	db := strings.Fields(kubectl(t, "-n", "store", "get", "pod", "-l", "app=db", "-o", "jsonpath={.items[0].metadata.name} {.items[0].spec.nodeName}"))
	agent := kubectl(t, "-n", "kube-system", "get", "pod", "-l", "app.kubernetes.io/component=agent", "--field-selector", "spec.nodeName="+db[1], "-o", "name")
	wantText(t, run(0, "-n kube-system exec "+agent+" -- /picket-agent dump store/"+db[0]), "from store/api-", "NetworkPolicy store/allow-db ingress[0]")
}
