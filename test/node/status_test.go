package node_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/test/lab"
)

func TestStatus(t *testing.T) {
	l, op := shared(t), operator{t: t}
	op.run("status", "--wait").wants(0, "node-1 Ready worker 172.30.0.11,fd00:30::11 - enforcing")
	// kubectl finds the program by its name.
	out, err := l.Kubectl(t.Context(), "picket", "node", "status", "node/node-2", "-o", "json")
	lab.Must(t, err)
	var status struct {
		Nodes []struct{ Name, Picket string }
	}
	lab.Must(t, json.Unmarshal([]byte(out), &status))
	equal(t, "nodes", fmt.Sprint(status.Nodes), "[{node-2 enforcing}]")

	addControlPlane(t, "cp-1", "10.0.0.1")
	setReady(t, "cp-1", corev1.ConditionFalse)
	op.run("status").wants(1, "cp-1 NotReady control-plane 10.0.0.1 unknown no agent", "is full", "has not reported", "--etcd-endpoints").lacks("\x1b")
	op.run("status", "node-1").wants(0).lacks("cp-1")
	op.run("status", "node-9").wants(2, `no node "node-9"`)
	op.run("status", "node-9", "--wait", "--timeout=1s").wants(1, "gave up waiting for")
	op.run("status", "--wait", "--token=wrong").wants(2, "credentials")
}

func TestStatusWaitsForTheAPIServerAndThenTheNode(t *testing.T) {
	l := shared(t)
	const address = "127.0.0.1:16443"
	wait, err := l.Control.Start("status", "kubectl-picket-node", "status", "late", "--wait", "--server=https://"+address)
	lab.Must(t, err)
	defer wait.Kill()
	says := func(text string) {
		t.Helper()
		lab.Must(t, lab.Eventually(t.Context(), func(context.Context) error {
			if log := wait.Log(); !strings.Contains(log, text) {
				return fmt.Errorf("%q is not in:\n%s", text, log)
			}
			return nil
		}))
	}
	says("Waiting for the API server")
	forward(t, address, "127.0.0.1:6443")
	says("Waiting for late to register")
	addNode(t, "late", "10.0.0.9")
	says("Waiting for late: Picket's agent has not reported")
	lab.Must(t, l.Apply(t.Context(), `{apiVersion: picket.dev/v1alpha1, kind: PolicyNode, metadata: {name: late}, status: {conditions: [
  {type: Enforcing, status: "True", reason: Attached, message: "", lastTransitionTime: "2020-01-01T00:00:00Z"}]}}`))
	lab.Must(t, wait.Wait(t.Context()))
	says("enforcing")
	t.Log(wait.Log())
}

// listen opens a port on the control-plane host, until the test ends.
func listen(t *testing.T, address string) (listener net.Listener) {
	t.Helper()
	lab.Must(t, running.Control.Do(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	}))
	t.Cleanup(func() { listener.Close() })
	return listener
}

// forward relays connections, and counts them.
func forward(t *testing.T, from, to string) *atomic.Int32 {
	listener, count := listen(t, from), new(atomic.Int32)
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			count.Add(1)
			if server, err := running.Control.Dial(t.Context(), "tcp", to); err == nil {
				for _, ends := range [][2]net.Conn{{client, server}, {server, client}} {
					go func() {
						_, _ = io.Copy(ends[0], ends[1])
						ends[0].Close()
					}()
				}
			}
		}
	}()
	return count
}
