package faults

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/test/lab"
)

// onlyHTTPS denies all but port 443 to and from the outside, which shows that a
// pod's network works.
const onlyHTTPS = `
	ingress: [{from: [{ipBlock: {cidr: 198.51.100.0/24}}, {ipBlock: {cidr: "2001:db8::/32"}}], ports: [{port: 443}]}],
	egress: [{to: [{ipBlock: {cidr: 198.51.100.0/24}}, {ipBlock: {cidr: "2001:db8::/32"}}], ports: [{port: 443}]}]`

func inParallel(pods []*lab.Pod, do func(int, *lab.Pod) error) error {
	var group errgroup.Group
	for i, pod := range pods {
		group.Go(func() error { return do(i, pod) })
	}
	return group.Wait()
}

func TestPodsStartedAtOnceAreIsolatedFromTheirFirstPacket(t *testing.T) {
	const count = 200
	s := newScene(t)
	bystanders := []*lab.Pod{s.Pod(1, "open/one", ""), s.Pod(2, "open/two", "")}
	s.Namespace("builds", "")
	s.Policy("builds/default-deny", onlyHTTPS)
	s.Settle()

	var pods []*lab.Pod
	for i := range count {
		pods = append(pods, s.Lab.Nodes[i%2].NewPod(lab.PodSpec{Namespace: "builds", Name: fmt.Sprint("job-", i)}))
	}
	remove := func() {
		s.Must(inParallel(pods, func(_ int, pod *lab.Pod) error { return pod.Remove(context.Background()) }))
	}
	s.Cleanup(remove)
	paths := func(i int, pod *lab.Pod, port int) (probes []lab.Probe) {
		for _, other := range []lab.Endpoint{s.Lab.Outside, bystanders[0], bystanders[1]} {
			want := lab.Allowed(port == 443 && other == s.Lab.Outside)
			probes = append(probes,
				lab.Probe{From: pod, To: other, Port: port, Family: lab.Families[i/2%2], Want: want},
				lab.Probe{From: other, To: pod, Port: port, Family: lab.Families[i/2%2], Want: want})
		}
		return probes
	}
	s.Must(inParallel(pods, func(i int, pod *lab.Pod) error {
		if err := wire(s.Context(), pod); err != nil {
			return err
		}
		if err := s.Lab.Check(s.Context(), paths(i, pod, 80)...); err != nil {
			return err
		}
		return pod.Report(s.Context())
	}))

	var denied, working []lab.Probe
	for i, pod := range pods {
		denied, working = append(denied, paths(i, pod, 80)...), append(working, paths(i, pod, 443)[:2]...)
	}
	s.Lab.MustExpect(s, working...)
	s.Lab.MustCheck(s, denied...)
	remove()
	for _, node := range s.Lab.Nodes {
		s.expectPods(node, 1)
	}
}

func (s scene) published(pod *lab.Pod) bool {
	for _, record := range s.records().Items {
		for _, group := range record.Spec.Endpoints {
			if slices.ContainsFunc(group.Pods, func(e v1alpha1.Endpoint) bool {
				return e.Name == pod.Name && slices.Contains(e.IPs, pod.Addr(lab.IPv4).String())
			}) {
				return true
			}
		}
	}
	return false
}

func TestANewPodsFirstSYNGetsThrough(t *testing.T) {
	const pods = 10
	s := newScene(t)
	s.Pod(2, "shop/db", "app=db")
	s.Pod(1, "shop/guest", "")
	s.ExpectOpen(flows{"guest db TCP/80"})
	s.Policy("shop/db", admit("backup", "db"))
	s.Expect(nil, flows{"guest db TCP/80"})

	atOnce := 0
	for i := range pods {
		name := fmt.Sprint("backup-", i)
		pod := s.NewPod(1, "shop/"+name, "app=backup")
		s.Must(wire(s.Context(), pod))
		// With the controller frozen, whatever admits the pod was done within ADD.
		s.Must(s.Lab.Controller.Signal(syscall.SIGSTOP))
		probes := s.Probes(lab.Answered, flows{name + " db TCP/80"})
		if s.Lab.Check(s.Context(), probes[0]) == nil {
			atOnce++
		}
		err := s.Lab.Expect(s.Context(), probes...)
		s.Must(errors.Join(err, s.Lab.Controller.Signal(syscall.SIGCONT)))
	}
	// On a busy machine the server's node can be a watch event behind the client's.
	if s.Logf("%d of %d first SYNs were answered", atOnce, pods); atOnce <= pods/2 {
		s.Fail()
	}
}

func TestPodsStartWithoutTheController(t *testing.T) {
	s := newScene(t)
	s.Pod(2, "shop/db", "app=db")
	s.Pod(2, "shop/public", "")
	s.Policy("shop/db", admit("web", "db"))
	s.Policy("shop/web", "podSelector: {matchLabels: {app: web}}, "+onlyHTTPS)
	s.Policy("shop/web-to-db", "podSelector: {matchLabels: {app: web}}, egress: [{to: [{podSelector: {matchLabels: {app: db}}}]}]")
	s.Settle()
	start := s.StopController()
	pods := []*lab.Pod{s.NewPod(1, "shop/web", "app=web"), s.NewPod(1, "shop/unselected", "")}
	s.Must(inParallel(pods, func(_ int, pod *lab.Pod) error { return pod.Start(s.Context()) }))
	s.Check(flows{"unselected public TCP/80", "public unselected TCP/80", "unselected outside TCP/80", "web outside TCP/443"},
		flows{"web outside TCP/80", "web public TCP/80", "unselected web TCP/80", "unselected db TCP/80"})
	start()
	s.Expect(flows{"web db TCP/80"}, flows{"unselected db TCP/80"})
}

func TestNoPodStartsWithoutTheAgent(t *testing.T) {
	s := newScene(t)
	leaving := s.Pod(1, "shop/leaving", "")
	node := leaving.Node
	s.withoutAgents([]*lab.Node{node}, syscall.SIGKILL, func() {
		pod := s.NewPod(1, "shop/early", "")
		err := wire(s.Context(), pod)
		if coded, ok := errors.AsType[*types.Error](err); !ok || coded.Code != types.ErrTryAgainLater {
			s.Errorf("ADD gave %v, want error 11", err)
		}
		s.Must(errors.Join(pod.Remove(s.Context()), leaving.Remove(s.Context())))
	})
	s.expectPods(node, 0)
}

const adoptedPods = "picket_agent_adopted_pods"

// Kubelet starts a static pod under a UID of its own making, and creates the
// mirror pod when it can.
func TestStaticPods(t *testing.T) {
	s := newScene(t)
	s.Pod(2, "shop/db", "app=db")
	s.Policy("shop/db", admit("static", "db"))
	s.Policy("shop/static", admit("db", "static"))
	s.Settle()
	adopted := s.metric(s.Lab.Nodes[0].Agent, adoptedPods)
	for _, name := range []string{"mirror-first", "sandbox-first"} {
		s.run(name, func(s scene) {
			const hash = "0123456789abcdef0123456789abcdef"
			pod := s.NewPod(1, "shop/"+name, "app=static")
			pod.Object.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: hash}
			pod.Object.UID = hash
			sandbox, err := pod.NewSandbox()
			s.Must(err)
			pod.Object.UID = ""
			if name == "mirror-first" {
				s.Must(pod.Create(s.Context()))
			}
			s.Must(sandbox.Add(s.Context()))
			denied := flows{"outside " + name + " TCP/80"}
			s.Check(flows{"node-1 " + name + " TCP/80"}, denied)
			s.Throughout(s.Verdicts(nil, denied), func() {
				s.Must(pod.Start(s.Context()))
				s.Expect(flows{name + " db TCP/80", "db " + name + " TCP/80"}, denied)
			})
			s.expectMetric(pod.Node.Agent, adoptedPods, adopted)

			// Kubelet makes a deleted mirror again, and the pod runs on meanwhile.
			s.Throughout(s.Verdicts(nil, denied), func() {
				s.Must(pod.Delete(s.Context()))
				s.Settle()
				pod.Object.ObjectMeta = metav1.ObjectMeta{Namespace: "shop", Name: name, Labels: pod.Object.Labels, Annotations: pod.Object.Annotations}
				s.Must(pod.Start(s.Context()))
				s.Expect(flows{name + " db TCP/80", "db " + name + " TCP/80"}, denied)
			})
		})
	}
}

func TestPodsThatMissedThePluginAreAdopted(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/web", "app=web")
	for i, node := range s.Lab.Nodes {
		s.run(node.Name, func(s scene) {
			adopted := s.metric(node.Agent, adoptedPods)
			pod := s.NewPod(i+1, "shop/shipper", "app=shipper")
			s.Must(pod.Create(s.Context()))
			sandbox, err := pod.NewSandbox()
			s.Must(err)
			sandbox.Chain.Plugins = sandbox.Chain.Plugins[:1]
			s.Must(pod.Start(s.Context()))
			allowed, denied := flows{"web shipper TCP/80", "shipper outside UDP/80"}, flows{"outside shipper TCP/80"}
			s.ExpectOpen(allowed, denied)
			s.Policy("shop/shipper", admit("web", "shipper"))
			s.Expect(allowed, denied)
			s.expectMetric(node.Agent, adoptedPods, adopted+1)
			s.Throughout(s.Verdicts(allowed, denied), func() { s.withoutAgents([]*lab.Node{node}, syscall.SIGKILL, func() {}) })

			s.Must(pod.Remove(s.Context()))
			s.expectMetric(node.Agent, adoptedPods, adopted)
			s.expectPods(node, 1-i)
		})
	}
}

func TestALateTeardownSparesThePodOfTheSameName(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/web", "app=web")
	s.Policy("shop/db", admit("web", "db"))
	old := s.Pod(2, "shop/db-0", "app=db")
	s.Must(old.Delete(s.Context()))
	s.Pod(2, "shop/db-0", "app=db")
	allowed, denied := flows{"web db-0 TCP/80"}, flows{"outside db-0 TCP/80"}
	s.Expect(allowed, denied)
	// The old sandbox still runs, and has not been opened by its object's deletion.
	s.Lab.MustCheck(s,
		lab.Probe{From: old.Node, To: old, Port: 80, Want: lab.Answered},
		lab.Probe{From: s.Lab.Outside, To: old, Port: 80, Want: lab.Dropped})
	s.Throughout(s.Verdicts(allowed, denied), func() {
		s.Must(old.Sandbox().Del(s.Context()))
		s.Release(old)
		s.expectPods(old.Node, 1)
	})
}

func TestAPodStartIsOneSmallWrite(t *testing.T) {
	s := newScene(t)
	s.Pod(2, "shop/db", "app=db")
	for i := range 20 {
		s.Policy(fmt.Sprint("shop/policy-", i), fmt.Sprintf("ingress: [{from: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: %d}]}]", 80+i))
	}
	s.Settle()
	before := map[string]string{}
	for _, record := range s.records().Items {
		before[record.Name] = record.ResourceVersion
	}
	if !s.published(s.Pod(1, "shop/web", "app=web")) {
		s.Fatal("the pod is in no batch")
	}
	s.Expect(flows{"web db TCP/99"}, flows{"web db TCP/100"})
	var written []string
	for _, record := range s.records().Items {
		if record.Spec.Namespace == "shop" && before[record.Name] != record.ResourceVersion {
			written = append(written, record.Name)
		}
	}
	if len(written) != 1 {
		s.Errorf("the start wrote %s, want one batch", strings.Join(written, ", "))
	}
}
