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
	"picket.dev/picket/test/stage"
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
	s.Pod(1, "shop/db", "app=db")
	s.Pod(2, "shop/four", "app=web", only(lab.IPv4))
	s.Pod(3, "shop/six", "app=web", only(lab.IPv6))
	s.table(behaviour{"pods of one family", map[string]string{"shop/a": admitting("web", "db"), "shop/b": egressOf("web") + "[{to: [{podSelector: {}}]}]"},
		flows{"four db TCP/80", "six db TCP/80"}, flows{"four outside TCP/80", "six outside TCP/80", "outside db TCP/80"}})

	s.run("a recreated pod is admitted in both families", func(s *scene) {
		first := s.Pod(2, "shop/web", "app=web")
		s.ExpectOpen(flows{"web db TCP/80", "outside db TCP/80"})
		s.Policy("shop/policy", admitting("web", "db"))
		s.Expect(flows{"web db TCP/80"}, flows{"outside db TCP/80"})
		s.Must(first.Remove(s.Context()))
		s.Pod(2, "shop/web", "app=web")
		s.Pod(2, "shop/heir", "", stage.WithAddressesOf(first))
		s.Expect(flows{"web db TCP/80", "heir outside TCP/80"}, flows{"heir db TCP/80"})
	})

	s.run("a second interface is under the pod's rules", func(s *scene) {
		pod := s.Pod(1, "shop/twice", "app=twice", only(lab.IPv6))
		sandbox, overFirst := pod.Sandbox(), flows{"twice outside TCP/80 IPv6"}
		s.ExpectOpen(overFirst)
		// The sandbox now stands for its second attachment, which the pod's status never shows.
		firstRuntime, firstChain := *sandbox.Runtime, sandbox.Chain
		s.Cleanup(func() {
			s.Must(pod.Node.CNI(func(cni libcni.CNI, _ *libcni.NetworkConfigList) error {
				return cni.DelNetworkList(context.Background(), firstChain, &firstRuntime)
			}))
		})
		chain, err := libcni.NetworkConfFromBytes(fmt.Appendf(nil, `{"cniVersion": "1.1.0", "name": "egress", "plugins": [
			{"type": "ptp", "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}],
				"ranges": [[{"subnet": "%s", "rangeStart": "10.244.1.240"}]]}},
			{"type": "picket-cni"}]}`, pod.Node.PodCIDR(lab.IPv4)))
		s.Must(err)
		sandbox.Chain, sandbox.Runtime.IfName, sandbox.Runtime.CapabilityArgs = chain, "v4if0", nil
		s.Must(sandbox.Add(s.Context()))
		s.table(behaviour{"egress", one(egressOf("twice") + "[{ports: [{port: 443}]}]"), flows{"twice outside TCP/443"}, flows{"twice outside TCP/80"}})
	})
}

func TestAnAddressBelongsToItsLivePod(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/jobs-only", "app=jobs-only")
	s.Pod(2, "shop/guests-only", "app=guests-only")
	s.Pod(3, "shop/witness", "")
	for name, end := range map[string]func(context.Context, *lab.Pod) error{
		"Succeeded":     func(ctx context.Context, pod *lab.Pod) error { return pod.SetPhase(ctx, corev1.PodSucceeded) },
		"Failed":        func(ctx context.Context, pod *lab.Pod) error { return pod.SetPhase(ctx, corev1.PodFailed) },
		"terminating":   func(ctx context.Context, pod *lab.Pod) error { return pod.Terminate(ctx) },
		"still Running": func(context.Context, *lab.Pod) error { return nil },
	} {
		s.run("its last owner is "+name, func(s *scene) {
			job := s.Pod(2, "shop/job", "app=job")
			s.ExpectOpen(flows{"job jobs-only TCP/80", "job guests-only TCP/80", "outside job TCP/80"})
			s.Policy("shop/a", admitting("job", "jobs-only"))
			s.Policy("shop/b", admitting("guest", "guests-only"))
			s.Policy("shop/c", ingressOf("job")+"[]")
			s.Expect(flows{"job jobs-only TCP/80"}, flows{"job guests-only TCP/80", "outside job TCP/80"})

			s.Release(job)
			s.Must(end(s.Context(), job))
			s.Pod(2, "shop/guest", "app=guest", stage.WithAddressesOf(job))
			allowed, denied := flows{"guest guests-only TCP/80", "outside guest TCP/80"}, flows{"guest jobs-only TCP/80"}
			s.Expect(allowed, denied)

			s.Must(job.Delete(s.Context()))
			s.awaitPodEvents("jobs-only", "job")
			s.Check(allowed, denied)
		})
	}
}

// awaitPodEvents returns when a server has seen a pod event later than all so
// far: it gives the witness the app label that the server admits, and takes it back.
func (s *scene) awaitPodEvents(server, admittedApp string) {
	s.Helper()
	path := flows{"witness " + server + " TCP/80"}
	s.Must(s.Pods["witness"].SetLabels(s.Context(), map[string]string{"app": admittedApp}))
	s.Expect(path, nil)
	s.Must(s.Pods["witness"].SetLabels(s.Context(), nil))
	s.Expect(nil, path)
}

func TestATerminatingPodKeepsItsPlace(t *testing.T) {
	s := newScene(t)
	queue := s.Pod(1, "shop/queue", "app=queue")
	s.Pod(2, "shop/store", "app=store")
	s.Pod(3, "shop/witness", "")
	allowed, denied := flows{"queue store TCP/80"}, flows{"outside queue TCP/80", "queue outside TCP/80", "witness store TCP/80"}
	s.ExpectOpen(allowed, denied)
	s.Policy("shop/a", admitting("queue", "store"))
	s.Policy("shop/b", "podSelector: {matchLabels: {app: queue}}, egress: [{to: [{podSelector: {}}]}]")
	s.Expect(allowed, denied)
	flush := s.Open(allowed)

	s.Must(queue.Terminate(s.Context()))
	s.awaitPodEvents("store", "queue")
	s.Check(allowed, denied)
	s.Carry(lab.Answered, flush)
}

func TestNamesPlayNoPart(t *testing.T) {
	s := newScene(t)
	owned := func(spec *lab.PodSpec) {
		spec.Edit = func(pod *corev1.Pod) {
			// The owner is the node, so that the garbage collector spares the pod.
			node, err := cluster.Client.CoreV1().Nodes().Get(s.Context(), pod.Spec.NodeName, metav1.GetOptions{})
			s.Must(err)
			pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
		}
	}
	long := strings.Repeat("long.", 50)
	s.Pod(1, "shop/tool-red", "app=closed", owned)
	s.Pod(1, "shop/tool-blue", "app=open", owned)
	s.Pod(1, "shop/db-main", "app=closed")
	s.Pod(1, "shop-db/main", "app=closed")
	s.Pod(1, "shop/"+long+"one", "app=closed")
	s.Pod(1, "shop/"+long+"two", "app=open")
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
		s.ExpectOpen(first, second, neither)
		policy := s.Policy("shop/"+long+"one", "ingress: [{ports: [{port: 80}]}]")
		s.Policy("shop/"+long+"two", "ingress: [{ports: [{port: 81}]}]")
		s.Expect(append(first, second...), neither)
		s.Remove(policy)
		s.Expect(second, first)
	})
}

func TestNoChangeIsMissed(t *testing.T) {
	s := newScene(t)
	s.Namespace("partner", "trusted=yes")
	web := s.Pod(1, "shop/web", "app=web")
	s.Pod(2, "shop/db", "app=db")
	s.Pod(3, "partner/client", "")
	toWeb, toDB := flows{"client web TCP/80"}, flows{"client db TCP/80"}
	both := append(toWeb, toDB...)

	s.run("an edited subject", func(s *scene) {
		s.ExpectOpen(both)
		s.Policy("shop/policy", ingressOf("web")+"[]")
		s.Expect(toDB, toWeb)
		s.Policy("shop/policy", ingressOf("db")+"[]")
		s.Expect(toWeb, toDB)
	})
	s.run("a label that a subject loses", func(s *scene) {
		s.Policy("shop/policy", "podSelector: {matchExpressions: [{key: app, operator: Exists}]}")
		s.Expect(nil, both)
		s.Must(web.SetLabels(s.Context(), nil))
		s.Expect(toWeb, toDB)
	})
	s.run("a label that a namespace loses", func(s *scene) {
		s.Policy("shop/policy", `ingress: [{from: [{namespaceSelector: {matchLabels: {trusted: "yes"}}}]}]`)
		s.Expect(both, nil)
		s.Namespace("partner", "")
		s.Expect(nil, both)
	})
	s.run("changes while the controller is down", func(s *scene) {
		gone := s.Policy("shop/gone", "podSelector: {matchLabels: {app: db}}")
		s.Expect(toWeb, toDB)
		start := s.StopController()
		s.Remove(gone)
		s.Policy("shop/new", "podSelector: {matchLabels: {app: later}}")
		s.Must(web.SetLabels(s.Context(), map[string]string{"app": "later"}))
		start()
		s.Expect(toDB, toWeb)
	})
}
