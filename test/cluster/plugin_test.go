//go:build cluster

package cluster_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"picket.dev/picket/test/lab"
)

// TestPlugin follows kubectl picket from install to uninstall.
func TestPlugin(t *testing.T) {
	l := bare(t)
	s := openShop(t)
	apiServer := fmt.Sprintf("https://%s:6443", l.Control.Addr(lab.IPv4))

	step(t, "status says that nothing is installed", func(t *testing.T) {
		wantText(t, kubectlExiting(t, 1, "picket", "status"), "not installed", "kubectl picket install")
	})
	step(t, "the kustomization is install.yaml", func(t *testing.T) {
		if n := strings.Count(kubectl(t, "kustomize", released("manifests")), "image: picket:dev"); n != 2 {
			t.Errorf("it names the image %d times", n)
		}
	})
	step(t, "an audit install runs on one node that is not Ready", func(t *testing.T) {
		const notReady = "node.kubernetes.io/not-ready:NoSchedule"
		kubectl(t, "taint", "node", "node-1", notReady)
		kubectl(t, "cordon", "node-2")
		defer kubectl(t, "taint", "node", "node-1", notReady+"-")
		defer kubectl(t, "uncordon", "node-2")
		out, err := l.Control.Run(t.Context(), released("bin/kubectl-picket"), "install", "--audit", "--api-server="+apiServer, "--timeout=2m")
		lab.Must(t, err)
		wantText(t, out, "Picket audits on 2 nodes")
		for _, pod := range readyPods(t, system, controllers, 2) {
			if pod.Node.Name != "node-1" {
				t.Errorf("%s is on %s", pod, pod.Node)
			}
		}
		wantOnNodes(t)
		l.MustCheck(t, s.probes(false)...)
		wantText(t, kubectl(t, "picket", "status"), "Leader:      node-1", "audit")
		wantText(t, kubectlExiting(t, 1, "picket", "wait", "-n", shopNamespace, "deny"), "the agent runs with --audit")
	})
	step(t, "an upgrade keeps the settings, and returns when they hold", func(t *testing.T) {
		kubectl(t, "picket", "install", "--audit=false", "--timeout=2m")
		l.MustCheck(t, s.probes(true)...)
		wantText(t, kubectl(t, "-n", system, "get", "daemonset", "picket-agent", "-o=yaml"), "--master="+apiServer)
		var status struct {
			Nodes []struct{ Agent, Version string }
		}
		lab.Must(t, json.Unmarshal([]byte(kubectl(t, "picket", "status", "-o=json")), &status))
		if nodes := status.Nodes; len(nodes) != 2 || nodes[1].Agent != "Ready" || nodes[1].Version == "" {
			t.Errorf("status gives the nodes as %+v", nodes)
		}
	})
	step(t, "status names an agent that cannot start, and verdicts hold", func(t *testing.T) {
		wantText(t, kubectlExiting(t, 1, "picket", "install", "--agent-arg=--mistyped", "--timeout=2s"), "stopped waiting")
		lab.Must(t, lab.Eventually(t.Context(), func(ctx context.Context) error {
			out, err := l.Kubectl(ctx, "picket", "status")
			if err == nil || !strings.Contains(out, "unknown flag: --mistyped") {
				return errors.New(out)
			}
			return nil
		}))
		l.MustCheck(t, s.probes(true)...)
		wantOnNodes(t)
	})
	step(t, "uninstall cleans that agent's node too", func(t *testing.T) {
		wantText(t, kubectl(t, "picket", "uninstall"), "Picket is removed")
		for _, node := range l.Nodes {
			if traces, err := tracesOn(t.Context(), node); err != nil || len(traces) > 0 {
				t.Errorf("uninstall returned with %v on %s (%v)", traces, node, err)
			}
		}
		s.wantGone(t)
	})
}
