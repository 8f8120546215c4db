package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/test/lab"
)

func only(family lab.Family) func(*lab.PodSpec) {
	return func(spec *lab.PodSpec) { spec.Families, spec.Addrs = []lab.Family{family}, spec.Addrs[family:family+1] }
}

// admitting is the spec of a policy that lets one app reach another.
func admitting(client, server string) string {
	return ingressOf(server) + "[{from: [{podSelector: {matchLabels: {app: " + client + "}}}]}]"
}

func TestEveryAddressOfAPodIsCovered(t *testing.T) {
	s := newScene(t)
	s.pod(1, "shop/db", "app=db")
	s.pod(2, "shop/four", "app=web", only(lab.IPv4))
	s.pod(3, "shop/six", "app=web", only(lab.IPv6))
	s.table(behaviour{"pods of one family", map[string]string{"shop/a": admitting("web", "db"), "shop/b": egressOf("web") + "[{to: [{podSelector: {}}]}]"},
		flows{"four db TCP/80", "six db TCP/80"}, flows{"four outside TCP/80", "six outside TCP/80", "outside db TCP/80"}})

	s.run("a recreated pod is admitted in both families", func(s *scene) {
		first := s.pod(2, "shop/web", "app=web")
		s.expectOpen(flows{"web db TCP/80", "outside db TCP/80"})
		s.policy("shop/policy", admitting("web", "db"))
		s.expect(flows{"web db TCP/80"}, flows{"outside db TCP/80"})
		s.must(first.Remove(s.Context()))
		s.pod(2, "shop/web", "app=web")
		s.pod(2, "shop/heir", "", withAddressesOf(first))
		s.expect(flows{"web db TCP/80", "heir outside TCP/80"}, flows{"heir db TCP/80"})
	})

	s.run("a second interface is under the pod's rules", func(s *scene) {
		pod := s.pod(1, "shop/twice", "app=twice", only(lab.IPv6))
		sandbox, overFirst := pod.Sandbox(), flows{"twice outside TCP/80 IPv6"}
		s.expectOpen(overFirst)
		// The sandbox now stands for its second attachment, which the pod's status never shows.
		firstRuntime, firstChain := *sandbox.Runtime, sandbox.Chain
		s.Cleanup(func() {
			s.must(pod.Node.CNI(func(cni libcni.CNI, _ *libcni.NetworkConfigList) error {
				return cni.DelNetworkList(context.Background(), firstChain, &firstRuntime)
			}))
		})
		chain, err := libcni.NetworkConfFromBytes(fmt.Appendf(nil, `{"cniVersion": "1.1.0", "name": "egress", "plugins": [
			{"type": "ptp", "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}],
				"ranges": [[{"subnet": "%s", "rangeStart": "10.244.1.240"}]]}},
			{"type": "picket-cni"}]}`, pod.Node.PodCIDR(lab.IPv4)))
		s.must(err)
		sandbox.Chain, sandbox.Runtime.IfName, sandbox.Runtime.CapabilityArgs = chain, "v4if0", nil
		s.must(sandbox.Add(s.Context()))
		s.table(behaviour{"egress", one(egressOf("twice") + "[{ports: [{port: 443}]}]"), flows{"twice outside TCP/443"}, flows{"twice outside TCP/80"}})
	})
}

// release gives up a pod's addresses, as kubelet does when its containers have ended.
func (s *scene) release(pod *lab.Pod) {
	s.Helper()
	s.must(pod.Sandbox().Del(s.Context()))
	s.must(pod.Sandbox().Close())
}

func TestAnAddressBelongsToItsLivePod(t *testing.T) {
	s := newScene(t)
	s.pod(1, "shop/jobs-only", "app=jobs-only")
	s.pod(2, "shop/guests-only", "app=guests-only")
	s.pod(3, "shop/witness", "")
	for name, end := range map[string]func(context.Context, *lab.Pod) error{
		"Succeeded":     func(ctx context.Context, pod *lab.Pod) error { return pod.SetPhase(ctx, corev1.PodSucceeded) },
		"Failed":        func(ctx context.Context, pod *lab.Pod) error { return pod.SetPhase(ctx, corev1.PodFailed) },
		"terminating":   func(ctx context.Context, pod *lab.Pod) error { return pod.Terminate(ctx) },
		"still Running": func(context.Context, *lab.Pod) error { return nil },
	} {
		s.run("its last owner is "+name, func(s *scene) {
			job := s.pod(2, "shop/job", "app=job")
			s.expectOpen(flows{"job jobs-only TCP/80", "job guests-only TCP/80", "outside job TCP/80"})
			s.policy("shop/a", admitting("job", "jobs-only"))
			s.policy("shop/b", admitting("guest", "guests-only"))
			s.policy("shop/c", ingressOf("job")+"[]")
			s.expect(flows{"job jobs-only TCP/80"}, flows{"job guests-only TCP/80", "outside job TCP/80"})

			s.release(job)
			s.must(end(s.Context(), job))
			s.pod(2, "shop/guest", "app=guest", withAddressesOf(job))
			allowed, denied := flows{"guest guests-only TCP/80", "outside guest TCP/80"}, flows{"guest jobs-only TCP/80"}
			s.expect(allowed, denied)

			s.must(job.Delete(s.Context()))
			s.awaitPodEvents("jobs-only", "job")
			s.check(allowed, denied)
		})
	}
}

// awaitPodEvents returns when a server has seen a pod event later than all so
// far: it gives the witness the app label that the server admits, and takes it back.
func (s *scene) awaitPodEvents(server, admittedApp string) {
	s.Helper()
	path := flows{"witness " + server + " TCP/80"}
	s.must(s.pods["witness"].SetLabels(s.Context(), map[string]string{"app": admittedApp}))
	s.expect(path, nil)
	s.must(s.pods["witness"].SetLabels(s.Context(), nil))
	s.expect(nil, path)
}

func TestATerminatingPodKeepsItsPlace(t *testing.T) {
	s := newScene(t)
	queue := s.pod(1, "shop/queue", "app=queue")
	s.pod(2, "shop/store", "app=store")
	s.pod(3, "shop/witness", "")
	allowed, denied := flows{"queue store TCP/80"}, flows{"outside queue TCP/80", "queue outside TCP/80", "witness store TCP/80"}
	s.expectOpen(allowed, denied)
	s.policy("shop/a", admitting("queue", "store"))
	s.policy("shop/b", "podSelector: {matchLabels: {app: queue}}, egress: [{to: [{podSelector: {}}]}]")
	s.expect(allowed, denied)
	flush := s.open(allowed)

	s.must(queue.Terminate(s.Context()))
	s.awaitPodEvents("store", "queue")
	s.check(allowed, denied)
	s.carry(lab.Answered, flush)
}

func TestNamesPlayNoPart(t *testing.T) {
	s := newScene(t)
	owned := func(spec *lab.PodSpec) {
		spec.Edit = func(pod *corev1.Pod) {
			// The owner is the node, so that the garbage collector spares the pod.
			node, err := cluster.Client.CoreV1().Nodes().Get(s.Context(), pod.Spec.NodeName, metav1.GetOptions{})
			s.must(err)
			pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
		}
	}
	long := strings.Repeat("long.", 50)
	s.pod(1, "shop/tool-red", "app=closed", owned)
	s.pod(1, "shop/tool-blue", "app=open", owned)
	s.pod(1, "shop/db-main", "app=closed")
	s.pod(1, "shop-db/main", "app=closed")
	s.pod(1, "shop/"+long+"one", "app=closed")
	s.pod(1, "shop/"+long+"two", "app=open")
	s.table(
		behaviour{"of pods", one(ingressOf("closed") + "[]"),
			flows{"outside tool-blue TCP/80", "outside main TCP/80", "outside " + long + "two TCP/80"},
			flows{"outside tool-red TCP/80", "outside db-main TCP/80", "outside " + long + "one TCP/80"}},
		behaviour{"of policies in two namespaces",
			map[string]string{"shop/db-rules": "ingress: [{ports: [{port: 80}]}]", "shop-db/rules": "ingress: [{ports: [{port: 81}]}]"},
			flows{"outside db-main TCP/80", "outside main TCP/81"}, flows{"outside db-main TCP/81", "outside main TCP/80"}},
	)
	s.run("of policies that differ only at the end of the longest name", func(s *scene) {
		first, second, neither := flows{"outside db-main TCP/80"}, flows{"outside db-main TCP/81"}, flows{"outside db-main TCP/82"}
		s.expectOpen(first, second, neither)
		policy := s.policy("shop/"+long+"one", "ingress: [{ports: [{port: 80}]}]")
		s.policy("shop/"+long+"two", "ingress: [{ports: [{port: 81}]}]")
		s.expect(append(first, second...), neither)
		s.remove(policy)
		s.expect(second, first)
	})
}

// stopController returns a function that starts it again, as the test's end also does.
func (s *scene) stopController() (start func()) {
	s.Helper()
	s.must(cluster.Controller.Stop(s.Context()))
	start = func() {
		if !cluster.Controller.Running() {
			s.must(cluster.Controller.Start())
			s.must(cluster.Controller.WaitReady(context.Background()))
		}
	}
	s.Cleanup(start)
	return start
}

func TestNoChangeIsMissed(t *testing.T) {
	s := newScene(t)
	s.namespace("partner", "trusted=yes")
	web := s.pod(1, "shop/web", "app=web")
	s.pod(2, "shop/db", "app=db")
	s.pod(3, "partner/client", "")
	toWeb, toDB := flows{"client web TCP/80"}, flows{"client db TCP/80"}
	both := append(toWeb, toDB...)

	s.run("an edited subject", func(s *scene) {
		s.expectOpen(both)
		s.policy("shop/policy", ingressOf("web")+"[]")
		s.expect(toDB, toWeb)
		s.policy("shop/policy", ingressOf("db")+"[]")
		s.expect(toWeb, toDB)
	})
	s.run("a label that a subject loses", func(s *scene) {
		s.policy("shop/policy", "podSelector: {matchExpressions: [{key: app, operator: Exists}]}")
		s.expect(nil, both)
		s.must(web.SetLabels(s.Context(), nil))
		s.expect(toWeb, toDB)
	})
	s.run("a label that a namespace loses", func(s *scene) {
		s.policy("shop/policy", `ingress: [{from: [{namespaceSelector: {matchLabels: {trusted: "yes"}}}]}]`)
		s.expect(both, nil)
		s.namespace("partner", "")
		s.expect(nil, both)
	})
	s.run("changes while the controller is down", func(s *scene) {
		gone := s.policy("shop/gone", "podSelector: {matchLabels: {app: db}}")
		s.expect(toWeb, toDB)
		start := s.stopController()
		s.remove(gone)
		s.policy("shop/new", "podSelector: {matchLabels: {app: later}}")
		s.must(web.SetLabels(s.Context(), map[string]string{"app": "later"}))
		start()
		s.expect(toDB, toWeb)
	})
}
