// Package faults checks that verdicts stay right while pods start, daemons die,
// and others meddle with what Picket keeps in the cluster and on a node.
package faults

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/stage"
)

var shared = stage.Stage{Options: lab.Options{
	Nodes:      []lab.NodeOptions{{}, {Bridged: true}},
	Picket:     true,
	Controller: profiled,
	Agent:      profiled,
}}

var profiled = lab.DaemonOptions{Flags: []string{"--profiling"}}

func TestMain(m *testing.M) { shared.Main(m) }

// scene carries the helpers that only these tests need.
type scene struct{ *stage.Scene }

type flows = stage.Flows

func newScene(t *testing.T) scene {
	t.Helper()
	s := scene{shared.Scene(t)}
	// A test that fails in the middle of a fault must not fail those after it.
	t.Cleanup(func() {
		for _, daemon := range s.daemons() {
			if !daemon.Running() {
				s.Must(daemon.Start())
				s.Must(daemon.WaitReady(context.Background()))
			}
		}
	})
	return s
}

func (s scene) run(name string, test func(scene)) {
	s.Run(name, func(t *testing.T) { test(scene{s.Within(t)}) })
}

func (s scene) daemons() []*lab.Daemon {
	return []*lab.Daemon{s.Lab.Controller, s.Lab.Nodes[0].Agent, s.Lab.Nodes[1].Agent}
}

func (s scene) eventually(check func(context.Context) error) {
	s.Helper()
	s.Must(lab.Eventually(s.Context(), check))
}

// start runs a daemon again, and waits until it is ready.
func (s scene) start(daemon *lab.Daemon) {
	s.Helper()
	s.Must(daemon.Start())
	s.Must(daemon.WaitReady(s.Context()))
}

// linger leaves a fault in place for some rounds of probes.
func linger() { time.Sleep(200 * time.Millisecond) }

// metric reads a metric, of which a counter that has not been used yet is 0.
func (s scene) metric(daemon *lab.Daemon, name string) float64 {
	s.Helper()
	value, err := daemon.Metric(s.Context(), name)
	if !errors.Is(err, lab.ErrNoMetric) || !strings.HasSuffix(name, "_total") {
		s.Must(err)
	}
	return value
}

func (s scene) expectMetric(daemon *lab.Daemon, name string, want float64) {
	s.Helper()
	s.eventually(func(context.Context) error {
		if got := s.metric(daemon, name); got != want {
			return fmt.Errorf("%s of %s is %v, want %v", name, daemon, got, want)
		}
		return nil
	})
}

// expectCondition waits for a condition of a node's PolicyNode, whose message has the given words.
func (s scene) expectCondition(node *lab.Node, kind string, want metav1.ConditionStatus, words ...string) {
	s.Helper()
	s.eventually(func(ctx context.Context) error {
		report, err := s.Lab.Picket.PicketV1alpha1().PolicyNodes().Get(ctx, node.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		got := meta.FindStatusCondition(report.Status.Conditions, kind)
		right := got != nil && got.Status == want
		for _, word := range words {
			right = right && strings.Contains(got.Message, word)
		}
		if !right {
			return fmt.Errorf("%s of %s is %v, want %s with %q", kind, node, got, want, words)
		}
		return nil
	})
}

func (s scene) records() *v1alpha1.PolicyRecordList {
	s.Helper()
	list, err := s.Lab.Picket.PicketV1alpha1().PolicyRecords().List(s.Context(), metav1.ListOptions{})
	s.Must(err)
	return list
}

// What an agent keeps on its node.
const (
	verdictPins = "/sys/fs/bpf/picket/verdict-*"
	guardPins   = "/sys/fs/bpf/picket/guard-*"
	attachments = "/run/picket/attachments/*"
)

func (s scene) files(node *lab.Node, pattern string) []string {
	s.Helper()
	paths, err := filepath.Glob(node.Path(pattern))
	s.Must(err)
	return paths
}

func (s scene) removeFiles(node *lab.Node, patterns ...string) {
	s.Helper()
	for _, pattern := range patterns {
		for _, path := range s.files(node, pattern) {
			s.Must(os.Remove(path))
		}
	}
}

// expectPods waits until a node keeps state for so many pods, and its sentinel.
func (s scene) expectPods(node *lab.Node, pods int) {
	s.Helper()
	s.expectMetric(node.Agent, "picket_agent_local_pods", float64(pods+1))
	s.eventually(func(context.Context) error {
		if guards, files := s.files(node, guardPins), s.files(node, attachments); len(guards) != pods+1 || len(files) > pods+1 {
			return fmt.Errorf("%s has %d guards and %d attachment files for %d pods", node, len(guards), len(files), pods+1)
		}
		return nil
	})
}

// wire takes a pod as far as the end of CNI ADD, when its containers may start
// and its status has no address yet.
func wire(ctx context.Context, pod *lab.Pod) error {
	if err := pod.Create(ctx); err != nil {
		return err
	}
	sandbox, err := pod.NewSandbox()
	if err != nil {
		return err
	}
	return sandbox.Add(ctx)
}

// admit is the spec of a policy that lets one app reach another, and nothing else.
func admit(client, server string) string {
	return fmt.Sprintf("podSelector: {matchLabels: {app: %s}}, ingress: [{from: [{podSelector: {matchLabels: {app: %s}}}]}]", server, client)
}
