package faults

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cniapi"
	"picket.dev/picket/test/lab"
)

// shop starts a database on a node, which admits one of two clients. The one
// that it admits gets its replies only through conntrack.
func (s scene) shop(node int) (allowed, denied flows) {
	s.Pod(node, "shop/db", "app=db")
	s.Pod(node, "shop/web", "app=web")
	s.Pod(node, "shop/guest", "")
	allowed, denied = flows{"web db TCP/80", "web db UDP/80"}, flows{"guest db TCP/80", "outside db UDP/80", "db web UDP/80"}
	s.ExpectOpen(allowed, denied)
	s.Policy("shop/db", admit("web", "db"))
	s.Policy("shop/web", admit("nobody", "web"))
	s.Expect(allowed, denied)
	return allowed, denied
}

// expectGuard waits until a pod's packets from an address that is not its own are counted as forged.
func (s scene) expectGuard(pod *lab.Pod) {
	s.Helper()
	const metric = "picket_agent_forged_frames_total"
	before := s.metric(pod.Node.Agent, metric)
	s.eventually(func(context.Context) error {
		s.Must(pod.Do(func() error {
			fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_DGRAM, 0)
			if err != nil {
				return err
			}
			defer syscall.Close(fd)
			return errors.Join(syscall.SetsockoptInt(fd, syscall.SOL_IP, syscall.IP_TRANSPARENT, 1),
				syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{203, 0, 113, 9}}),
				syscall.Sendto(fd, nil, 0, &syscall.SockaddrInet4{Addr: pod.Node.Addr(lab.IPv4).As4(), Port: 9}))
		}))
		if s.metric(pod.Node.Agent, metric) == before {
			return fmt.Errorf("no guard counts what %s forges", pod)
		}
		return nil
	})
}

func TestDriftIsRepaired(t *testing.T) {
	s := newScene(t)
	allowed, denied := s.shop(2)
	node := s.Lab.Nodes[1]
	detach := func(s scene, pattern string) {
		for _, path := range s.files(node, pattern) {
			pinned, err := link.LoadPinnedLink(path, nil)
			s.Must(err)
			s.Must(errors.Join(pinned.Detach(), pinned.Close()))
		}
	}
	for name, meddle := range map[string]func(scene){
		"detached verdicts": func(s scene) { detach(s, verdictPins) },
		"detached guards":   func(s scene) { detach(s, guardPins) },
		"removed pins":      func(s scene) { s.removeFiles(node, verdictPins, guardPins) },
		"a flushed ruleset": func(s scene) {
			_, err := node.Run(s.Context(), "nft", "flush", "ruleset")
			s.Must(err)
		},
	} {
		s.run(name, func(s scene) {
			const repairs = "picket_agent_repairs_total"
			before, pins := s.metric(node.Agent, repairs), len(s.files(node, verdictPins))
			s.Must(node.Agent.Signal(syscall.SIGSTOP))
			meddle(s)
			s.Must(node.Agent.Signal(syscall.SIGCONT))
			s.eventually(func(context.Context) error {
				if s.metric(node.Agent, repairs) == before || len(s.files(node, verdictPins)) != pins {
					return errors.New("no repair is counted, or the verdicts are not pinned")
				}
				return nil
			})
			s.Expect(allowed, denied)
			s.expectPods(node, 3)
			s.expectGuard(s.Pods["guest"])
		})
	}
	// What was repaired outlives the agent too.
	s.withoutAgents([]*lab.Node{node}, syscall.SIGKILL, func() { s.Check(allowed, denied) })
}

func TestWhatAMissedDELLeftIsSwept(t *testing.T) {
	s := newScene(t)
	for i, node := range s.Lab.Nodes {
		job := s.Pod(i+1, "shop/job-"+node.Name, "")
		s.expectPods(node, 1)
		// IPAM has to hear of it, for the sake of later tests.
		sandbox := job.Sandbox()
		sandbox.Chain.Plugins = sandbox.Chain.Plugins[:1]
		s.Cleanup(func() { s.Must(sandbox.Del(context.Background())) })
		s.Must(errors.Join(sandbox.Close(), job.Delete(s.Context())))
	}
	for _, node := range s.Lab.Nodes {
		s.expectPods(node, 0)
		s.expectMetric(node.Agent, "picket_agent_addresses", 4)
	}
}

func TestAnAgentThatLostItsStateFindsItsPods(t *testing.T) {
	s := newScene(t)
	allowed, denied := s.shop(2)
	node := s.Lab.Nodes[1]
	s.Throughout(s.Verdicts(allowed, denied), func() {
		s.withoutAgents([]*lab.Node{node}, syscall.SIGKILL, func() {
			for _, path := range s.files(node, attachments) {
				s.Must(os.WriteFile(path, []byte(`{"version": 1, "ips": [`), 0o600))
			}
		})
	})
	s.expectMetric(node.Agent, adoptedPods, 4)
	s.expectGuard(s.Pods["guest"])
	s.expectPods(node, 3)
}

func TestCleanupRemovesAllOfPicket(t *testing.T) {
	s := newScene(t)
	allowed, denied := s.shop(2)
	node := s.Lab.Nodes[1]
	if _, err := node.Run(s.Context(), "picket-agent", "cleanup"); err == nil || !strings.Contains(err.Error(), "another picket-agent is running") {
		s.Fatalf("beside a running agent, cleanup gave %v", err)
	}
	s.Check(allowed, denied)

	s.withoutAgents([]*lab.Node{node}, syscall.SIGTERM, func() {
		for range 2 {
			_, err := node.Run(s.Context(), "picket-agent", "cleanup")
			s.Must(err)
		}
		s.Check(slices.Concat(allowed, denied), nil)
		tables, err := node.Run(s.Context(), "nft", "list", "tables")
		s.Must(err)
		if left := slices.Concat(s.files(node, "/sys/fs/bpf/picket"), s.files(node, "/run/picket")); len(left) > 0 || strings.Contains(tables, "picket") {
			s.Errorf("cleanup left %v and the tables %q", left, tables)
		}
	})
	// As on a first install, the pods that run already are enforced once the agent is ready.
	s.Check(allowed, denied)

	s.StopController()
	policies := s.Lab.Client.NetworkingV1().NetworkPolicies("shop")
	s.Must(policies.DeleteCollection(s.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	left, err := policies.List(s.Context(), metav1.ListOptions{})
	if s.Must(err); len(left.Items) > 0 {
		s.Errorf("with no controller, the deletion of %s waits for %v", left.Items[0].Name, left.Items[0].Finalizers)
	}
}

func TestOtherSoftwareOnAPodsVethKeepsWorking(t *testing.T) {
	s := newScene(t)
	node := s.Lab.Nodes[0]
	s.Must(node.SetChain(node.PrimaryPlugin(),
		lab.Plugin{"type": "bandwidth", "ingressRate": 1e9, "ingressBurst": 1e7, "egressRate": 1e9, "egressBurst": 1e7}, lab.PicketPlugin()))
	defer func() { s.Must(node.SetChain(node.PrimaryPlugin(), lab.PicketPlugin())) }()
	allowed, denied := s.shop(1)
	s.expectGuard(s.Pods["guest"])

	// A program behind the guard gets its say.
	const drop = 2
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, drop), asm.Return()}})
	s.Must(err)
	defer program.Close()
	veth, err := s.Pods["web"].Sandbox().HostLink()
	s.Must(err)
	var behind link.Link
	s.Must(node.Do(func() (err error) {
		behind, err = link.AttachTCX(link.TCXOptions{Interface: veth.Attrs().Index, Program: program, Attach: ebpf.AttachTCXIngress})
		return err
	}))
	defer behind.Close()
	s.withoutAgents([]*lab.Node{node}, syscall.SIGKILL, func() {})
	s.Check(nil, allowed)
	s.Must(behind.Detach())
	s.Expect(allowed, denied)
}

// test/kernel has the gaps that take a module: a flowtable, and no br_netfilter.
func TestGapsInANodesCoverAreReported(t *testing.T) {
	s := newScene(t)
	for _, node := range s.Lab.Nodes {
		for _, kind := range []string{v1alpha1.ConditionEnforcing, v1alpha1.ConditionTrafficCovered, v1alpha1.ConditionPoliciesLoaded} {
			s.expectCondition(node, kind, metav1.ConditionTrue)
		}
	}
	node := s.Lab.Nodes[0]
	foreign := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "cilium_host"}}
	s.Must(node.Do(func() error { return netlink.LinkAdd(foreign) }))
	pod := s.NewPod(1, "shop/on-macvlan", "")
	s.Must(pod.Create(s.Context()))
	s.Must(cniapi.Client{Socket: node.Path(cniapi.DefaultSocket)}.Add(s.Context(), cniapi.Attachment{
		Interface: cniapi.Interface{ContainerID: "macvlan", IfName: "eth0"}, Network: "lab",
		PodNamespace: pod.Namespace, PodName: pod.Name, PodUID: string(pod.Object.UID), IPs: []netip.Addr{netip.MustParseAddr("10.244.1.240")},
	}))
	// An agent looks at once when it starts, and otherwise every few seconds.
	surveyNow := func() { s.withoutAgents([]*lab.Node{node}, syscall.SIGKILL, func() {}) }
	surveyNow()
	s.expectCondition(node, v1alpha1.ConditionTrafficCovered, metav1.ConditionFalse, "Cilium", "shop/on-macvlan is not on a veth")
	s.expectEvent("", "NetfilterSkipped", node.Name)

	s.Must(errors.Join(node.Do(func() error { return netlink.LinkDel(foreign) }), pod.Delete(s.Context())))
	s.expectPods(node, 0)
	surveyNow()
	s.expectCondition(node, v1alpha1.ConditionTrafficCovered, metav1.ConditionTrue)
}
