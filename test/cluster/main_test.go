//go:build cluster

// Package cluster_test installs the image on two nodes with real kubelets, as
// an operator would. Run it with make test-cluster.
package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"picket.dev/picket/test/lab"
)

// shared is the one cluster on which the tests take turns.
var shared *lab.Lab

func TestMain(m *testing.M) {
	err := start(context.Background())
	status := 1
	if err == nil {
		status = m.Run()
	}
	if shared != nil {
		err = errors.Join(err, shared.Close())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		status = 1
	}
	os.Exit(status)
}

func start(ctx context.Context) (err error) {
	shared, err = lab.Start(ctx, lab.Options{Kubelet: true, Nodes: []lab.NodeOptions{
		{KubeProxy: lab.IPTables},
		{KubeProxy: lab.NFTables, Bridged: true},
	}})
	if err != nil {
		return err
	}
	for _, node := range shared.Nodes {
		if err := setPrimaryChain(node); err != nil {
			return err
		}
	}
	return errors.Join(unpack(ctx), shared.ImportImage(ctx, shared.Path("dist/picket.tar")))
}

// unpack checks and unpacks the archive that make dist wrote for this machine.
func unpack(ctx context.Context) error {
	const script = `cd "$1" && sha256sum --check SHA256SUMS && mkdir "$2" && tar -xf "$(cut -d' ' -f3- SHA256SUMS)" --strip-components=1 -C "$2"`
	_, err := shared.Control.Run(ctx, "sh", "-c", script, "sh", shared.Path("dist"), released(""))
	return err
}

// released returns the path of a file in the unpacked archive.
func released(name string) string { return filepath.Join(shared.Dir, "archive", name) }

// setPrimaryChain writes the node's configuration as its CNI's installer would.
func setPrimaryChain(node *lab.Node) error {
	return node.SetChain(node.PrimaryPlugin(),
		lab.Plugin{"type": "portmap", "capabilities": map[string]bool{"portMappings": true}},
		lab.Plugin{"type": "bandwidth", "capabilities": map[string]bool{"bandwidth": true}})
}

// installed returns the cluster with Picket enforcing, from kube-system.
func installed(t *testing.T) *lab.Lab {
	t.Helper()
	shared.ShowLogsOnFailure(t)
	kubectl(t, "picket", "install", "--timeout=2m")
	return shared
}

// bare returns the cluster without Picket.
func bare(t *testing.T) *lab.Lab {
	t.Helper()
	shared.ShowLogsOnFailure(t)
	if kubectl(t, "get", "clusterrole", "picket-agent", "--ignore-not-found") != "" {
		kubectl(t, "picket", "uninstall")
	}
	return shared
}

func kubectl(t *testing.T, args ...string) string {
	t.Helper()
	return kubectlExiting(t, 0, args...)
}

// kubectlExiting demands an exit status, and returns the output followed by any error.
func kubectlExiting(t *testing.T, want int, args ...string) string {
	t.Helper()
	out, err := shared.Kubectl(context.WithoutCancel(t.Context()), args...)
	status := 0
	if err != nil {
		out, status = out+err.Error(), -1
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status = exit.ExitCode()
	}
	if status != want {
		t.Fatalf("kubectl %s: exit status %d, want %d:\n%s", strings.Join(args, " "), status, want, out)
	}
	return out
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

// step ends the test at the first step that fails, since later ones rest on it.
func step(t *testing.T, name string, run func(*testing.T)) {
	t.Helper()
	if !t.Run(name, run) {
		t.FailNow()
	}
}
