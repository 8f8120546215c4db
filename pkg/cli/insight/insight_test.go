package insight

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"picket.dev/picket/pkg/cli"
)

const shop = "testdata/shop.yaml"

var plugin = cli.Plugin{Name: "kubectl-picket", Commands: []func(*cli.Env) *cobra.Command{Explain, Matrix, Diff, Lint, Flows, Suggest}}

// run demands an exit status, and returns the output followed by the messages.
func run(t testing.TB, status int, stdin, args string) string {
	t.Helper()
	var out, messages bytes.Buffer
	streams := genericiooptions.IOStreams{In: strings.NewReader(stdin), Out: &out, ErrOut: &messages}
	if got := plugin.Run(t.Context(), streams, strings.Fields(args)); got != status {
		t.Fatalf("%s: exit status %d, want %d:\n%s%s", args, got, status, &out, &messages)
	}
	return out.String() + messages.String()
}

var spaces = regexp.MustCompile(" +")

// want looks for parts, whatever the columns' widths. One that starts with ! must be absent.
func want(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		part, absent := strings.CutPrefix(part, "!")
		if strings.Contains(spaces.ReplaceAllString(text, " "), part) == absent {
			t.Errorf("want %q to be there: %v, in:\n%s", part, !absent, text)
		}
	}
}

func read(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func write(t testing.TB, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
		t.Fatal(err)
	}
	return path
}

// policy returns a document with a NetworkPolicy of the namespace shop.
func policy(name, spec string) string {
	return "---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: shop, name: " + name + "}, spec: {" + spec + "}}\n"
}

func clusterPolicy(name, spec string) string {
	return "---\n{apiVersion: policy.networking.k8s.io/v1beta1, kind: ClusterNetworkPolicy, metadata: {name: " + name + "}, spec: {" + spec + "}}\n"
}

// pod returns a running pod of node-1, which belongs to a Deployment if its name has three parts.
func pod(namespace, name, labels, ip string) string {
	owner := ""
	if parts := strings.Split(name, "-"); len(parts) == 3 {
		labels += ", pod-template-hash: " + parts[1]
		owner = ", ownerReferences: [{kind: ReplicaSet, controller: true, name: " + parts[0] + "-" + parts[1] + "}]"
	}
	return "---\n{apiVersion: v1, kind: Pod, metadata: {namespace: " + namespace + ", name: " + name + ", labels: {" + labels + "}" + owner +
		"}, spec: {nodeName: node-1}, status: {phase: Running, hostIP: 172.30.0.11, podIP: " + ip + "}}\n"
}

const inAudit = "annotations: {picket.dev/mode: audit}, name:"

func audited(document string) string { return strings.Replace(document, " name:", " "+inAudit, 1) }
