package stage

import (
	"context"
	"net/netip"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/scenario"
)

// Scene is one test's use of the cluster, which it leaves as it found it.
type Scene struct {
	*testing.T
	Lab *lab.Lab
	// Pods and Services are what flows can name.
	Pods     map[string]*lab.Pod
	Services map[string][]netip.AddrPort

	stage    *Stage
	policies map[string]scenario.Object
	lastHost *byte
}

// Within returns a scene with the same pods, whose policies end with t.
func (s *Scene) Within(t *testing.T) *Scene {
	inner := *s
	inner.T, inner.policies = t, map[string]scenario.Object{}
	t.Cleanup(func() {
		for _, policy := range inner.policies {
			inner.Remove(policy)
		}
	})
	return &inner
}

func (s *Scene) Must(err error) {
	s.Helper()
	lab.Must(s, err)
}

// LabelSet parses "a=b,c=d".
func (s *Scene) LabelSet(text string) map[string]string {
	s.Helper()
	set, err := labels.ConvertSelectorToLabelsMap(text)
	s.Must(err)
	return set
}

func (s *Scene) Namespace(name, labels string) {
	s.Helper()
	s.Must(s.Lab.SetNamespace(s.Context(), name, s.LabelSet(labels)))
	s.Cleanup(func() { s.Must(s.Lab.SetNamespace(context.Background(), name, nil)) })
}

// NewPod describes the pod "namespace/name" of node 1, 2 or 3. Host numbers count from 101.
func (s *Scene) NewPod(node int, key, labels string, edits ...func(*lab.PodSpec)) *lab.Pod {
	s.Helper()
	*s.lastHost++
	spec := lab.PodSpec{Labels: s.LabelSet(labels), Addrs: podAddrs(s.Lab.Nodes[node-1], *s.lastHost)}
	spec.Namespace, spec.Name, _ = strings.Cut(key, "/")
	for _, edit := range edits {
		edit(&spec)
	}
	pod := s.Lab.Nodes[node-1].NewPod(spec)
	s.Pods[spec.Name] = pod
	s.Cleanup(func() { s.Must(pod.Remove(context.Background())) })
	return pod
}

// Pod is NewPod for a pod that is running.
func (s *Scene) Pod(node int, key, labels string, edits ...func(*lab.PodSpec)) *lab.Pod {
	s.Helper()
	pod := s.NewPod(node, key, labels, edits...)
	s.Must(pod.Start(s.Context()))
	return pod
}

func WithAddressesOf(pod *lab.Pod) func(*lab.PodSpec) {
	return func(spec *lab.PodSpec) { spec.Addrs = []netip.Addr{pod.Addr(lab.IPv4), pod.Addr(lab.IPv6)} }
}

// Release gives up a pod's addresses, as kubelet does when its containers have ended.
func (s *Scene) Release(pod *lab.Pod) {
	s.Helper()
	s.Must(pod.Sandbox().Del(s.Context()))
	s.Must(pod.Sandbox().Close())
}

// StopController returns a function that starts it again, as the test's end also does.
func (s *Scene) StopController() (start func()) {
	s.Helper()
	s.Must(s.Lab.Controller.Stop(s.Context()))
	start = func() {
		if !s.Lab.Controller.Running() {
			s.Must(s.Lab.Controller.Start())
			s.Must(s.Lab.Controller.WaitReady(context.Background()))
		}
	}
	s.Cleanup(start)
	return start
}

// podAddrs returns the addresses with this host number in a node's pod ranges.
func podAddrs(node *lab.Node, host byte) []netip.Addr {
	var addrs []netip.Addr
	for _, family := range lab.Families {
		bytes := node.PodCIDR(family).Addr().AsSlice()
		bytes[len(bytes)-1] = host
		addr, _ := netip.AddrFromSlice(bytes)
		addrs = append(addrs, addr)
	}
	return addrs
}

func (s *Scene) nodeNamed(name string) *lab.Node {
	for _, node := range s.Lab.Nodes {
		if node.Name == name {
			return node
		}
	}
	return nil
}
