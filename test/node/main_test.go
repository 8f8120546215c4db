// Package node_test runs kubectl picket node as an operator would, against a
// real API server, real etcd members and a real Octavia. The tests share one
// lab, and take turns.
package node_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/test/lab"
)

const controlPlaneLabel = "node-role.kubernetes.io/control-plane"

var (
	running  *lab.Lab
	startLab = sync.OnceValue(func() (err error) {
		// These nodes run pods. Tests of pools add Nodes of their own.
		node := lab.NodeOptions{Labels: map[string]string{corev1.LabelNodeExcludeBalancers: ""}}
		running, err = lab.Start(context.Background(), lab.Options{Nodes: []lab.NodeOptions{node, node, node}, Picket: true})
		return err
	})
)

func TestMain(m *testing.M) {
	status := m.Run()
	if running != nil {
		if err := running.Close(); err != nil {
			fmt.Println(err)
			status = 1
		}
	}
	os.Exit(status)
}

func shared(t *testing.T) *lab.Lab {
	t.Helper()
	err := startLab()
	lab.SkipIfNotRoot(t, err)
	lab.Must(t, err)
	running.ShowLogsOnFailure(t)
	return running
}

var bootstrapToken = regexp.MustCompile(`\b[a-z0-9]{6}\.[a-z0-9]{16}\b`)

// operator runs the plugin on the lab's control-plane host.
type operator struct {
	t *testing.T
	// env and flags are added to every command.
	env, flags []string
	// onPrompt is called when the plugin asks, and returns the answer.
	onPrompt func() string
}

type result struct {
	t              *testing.T
	stdout, stderr string
	status         int
}

// promptWatcher is the plugin's standard error.
type promptWatcher struct {
	text   strings.Builder
	prompt chan struct{}
}

func (w *promptWatcher) Write(data []byte) (int, error) {
	if bytes.Contains(data, []byte("[y/N]")) {
		close(w.prompt)
	}
	return w.text.Write(data)
}

func (o operator) run(args ...string) result {
	o.t.Helper()
	ctx, cancel := context.WithTimeout(o.t.Context(), lab.Timeout)
	defer cancel()
	cmd := running.Control.Command(ctx, "kubectl-picket-node", slices.Concat(args, o.flags)...)
	var stdout strings.Builder
	stderr := &promptWatcher{prompt: make(chan struct{})}
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, o.env...), &stdout, stderr
	stdin, err := cmd.StdinPipe()
	lab.Must(o.t, err)
	lab.Must(o.t, running.Control.Enter(cmd.Start))
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	select {
	case <-stderr.prompt:
		if o.onPrompt != nil {
			fmt.Fprintln(stdin, o.onPrompt())
		}
		stdin.Close()
		err = <-ended
	case err = <-ended:
	}
	if _, exited := errors.AsType[*exec.ExitError](err); !exited {
		lab.Must(o.t, err)
	}
	r := result{o.t, stdout.String(), stderr.text.String(), cmd.ProcessState.ExitCode()}
	o.t.Logf("$ kubectl picket node %s\n%s%s[status %d]", strings.Join(args, " "), bootstrapToken.ReplaceAllString(r.stdout, "TOKEN"), r.stderr, r.status)
	return r
}

// runUntil repeats a command until it prints a text.
func (o operator) runUntil(text string, args ...string) (r result) {
	o.t.Helper()
	lab.Must(o.t, lab.Eventually(o.t.Context(), func(context.Context) error {
		if r = o.run(args...); !strings.Contains(r.stdout, text) {
			return fmt.Errorf("the output lacks %q", text)
		}
		return nil
	}))
	return r
}

// wants ends the test unless the status is as given and the output has each
// text. Runs of white space count as one space.
func (r result) wants(status int, texts ...string) result {
	r.t.Helper()
	if r.status != status {
		r.t.Fatalf("the status is %d, want %d", r.status, status)
	}
	output := strings.Join(strings.Fields(r.stdout+r.stderr), " ")
	for _, text := range texts {
		if !strings.Contains(output, text) {
			r.t.Fatalf("the output lacks %q", text)
		}
	}
	return r
}

func (r result) lacks(texts ...string) result {
	r.t.Helper()
	for _, text := range texts {
		if strings.Contains(r.stdout+r.stderr, text) {
			r.t.Fatalf("the output has %q", text)
		}
	}
	return r
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// addNode registers a Ready node that has no host, until the test ends.
func addNode(t *testing.T, name, address string, labels ...string) {
	t.Helper()
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{}}}
	for _, label := range labels {
		node.Labels[label] = ""
	}
	node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: address}}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	_, err := running.Client.CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{})
	lab.Must(t, err)
	t.Cleanup(func() { _ = running.Client.CoreV1().Nodes().Delete(context.Background(), name, metav1.DeleteOptions{}) })
}

func addControlPlane(t *testing.T, name, address string) {
	t.Helper()
	addNode(t, name, address, controlPlaneLabel, corev1.LabelNodeExcludeBalancers)
}

func setReady(t *testing.T, name string, status corev1.ConditionStatus) {
	t.Helper()
	_, err := running.Client.CoreV1().Nodes().PatchStatus(t.Context(), name,
		fmt.Appendf(nil, `{"status":{"conditions":[{"type":"Ready","status":%q,"message":"the disk\u001b[2J is full"}]}}`, status))
	lab.Must(t, err)
}

func getNode(t *testing.T, name string) *corev1.Node {
	t.Helper()
	node, err := running.Client.CoreV1().Nodes().Get(t.Context(), name, metav1.GetOptions{})
	lab.Must(t, err)
	return node
}
