package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/stage"
)

func TestANewPodThatADenyRuleSelectsGetsNothingThrough(t *testing.T) {
	s := newScene(t)
	s.Namespace("vault", "guarded=")
	for i := range cluster.Nodes {
		s.Pod(i+1, fmt.Sprint("vault/safe-", i+1), "")
	}
	s.Pod(1, "shop/old", "app=suspect")
	s.Pod(2, "shop/honest", "")
	withSafes := func(pod string) (paths flows) {
		for i := range cluster.Nodes {
			safe := fmt.Sprint("safe-", i+1)
			paths = append(paths, pod+" "+safe+" TCP/80", pod+" "+safe+" UDP/80", safe+" "+pod+" UDP/80")
		}
		return paths
	}
	const suspects = "[{pods: {namespaceSelector: {}, podSelector: {matchLabels: {app: suspect}}}}]"
	const noSuspects = `tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {guarded: ""}}},
		ingress: [{action: Deny, from: ` + suspects + `}], egress: [{action: Deny, to: ` + suspects + `}]`

	for _, controller := range []string{"up", "down"} {
		s.run("the controller is "+controller, func(s *scene) {
			s.ExpectOpen(withSafes("old"))
			policy := s.Policy("no-suspects", noSuspects)
			s.Expect(withSafes("honest"), withSafes("old"))
			startController := func() {}
			if controller == "down" {
				startController = s.StopController()
			}

			// Each pod probes from the moment that CNI lets it start, before
			// its status has an address, until the controller has caught up.
			var paths flows
			var group errgroup.Group
			for i := range cluster.Nodes {
				name := fmt.Sprint("new-", i+1)
				pod := s.NewPod(i+1, "shop/"+name, "app=suspect")
				s.Must(pod.Create(s.Context()))
				sandbox, err := pod.NewSandbox()
				s.Must(err)
				paths = append(paths, withSafes(name)...)
				probes := s.Probes(lab.Dropped, withSafes(name))
				group.Go(func() error {
					if err := sandbox.Add(s.Context()); err != nil {
						return err
					}
					if err := cluster.Check(s.Context(), probes...); err != nil {
						return err
					}
					return pod.Report(s.Context())
				})
			}
			s.Must(group.Wait())
			s.Throughout(s.Verdicts(withSafes("honest"), paths), func() {
				startController()
				s.Expect(flows{"new-1 honest TCP/80", "new-2 honest TCP/80", "new-3 honest TCP/80"}, nil)
			})

			s.Remove(policy)
			s.ExpectOpen(paths)
		})
	}

	s.run("the receiver's node is a moment behind", func(s *scene) {
		policy := s.Policy("no-suspects", noSuspects)
		s.Expect(withSafes("honest"), withSafes("old"))
		pod := s.NewPod(3, "shop/hasty", "app=suspect")
		s.Must(pod.Create(s.Context()))
		sandbox, err := pod.NewSandbox()
		s.Must(err)
		records, err := cluster.Picket.PicketV1alpha1().PolicyRecords().Watch(s.Context(), metav1.ListOptions{FieldSelector: "spec.namespace=shop"})
		s.Must(err)
		defer records.Stop()

		// The agent sleeps until shortly after the pod is published.
		agent := cluster.Nodes[0].Agent
		s.Must(agent.Signal(unix.SIGSTOP))
		var group errgroup.Group
		group.Go(func() error {
			for event := range records.ResultChan() {
				if strings.Contains(stage.Dump(event.Object), pod.Name) {
					break
				}
			}
			time.Sleep(50 * time.Millisecond)
			return agent.Signal(unix.SIGCONT)
		})
		err = sandbox.Add(s.Context())
		path := flows{"hasty safe-1 UDP/80"}
		if err == nil {
			err = cluster.Check(s.Context(), s.Probes(lab.Dropped, path)...)
		}
		records.Stop()
		s.Must(errors.Join(err, group.Wait()))
		s.Remove(policy)
		s.ExpectOpen(path)
	})
}

// A pod that is deleted by force runs on for a while, and its address is
// withdrawn. Its own node may be the last to learn of that.
func TestADeletedPodThatADenyRuleSelectedGetsNothingThrough(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "vault/safe", "")
	s.Pod(1, "shop/honest", "")
	suspect := s.Pod(2, "shop/suspect", "app=suspect")
	denied := flows{"suspect safe UDP/80"}
	s.ExpectOpen(denied)
	s.Policy("no-suspects", `tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: vault}}},
		ingress: [{action: Deny, from: [{pods: {namespaceSelector: {}, podSelector: {matchLabels: {app: suspect}}}}]}]`)
	s.Expect(flows{"suspect honest UDP/80"}, denied)
	addresses := func(ctx context.Context) float64 {
		count, err := cluster.Nodes[0].Agent.Metric(ctx, "picket_agent_addresses")
		s.Must(err)
		return count
	}
	before := addresses(s.Context())

	s.Throughout(s.Verdicts(flows{"honest safe UDP/80"}, denied), func() {
		startController := s.StopController()
		s.Must(suspect.Delete(s.Context()))
		cluster.MustExpect(s, s.Probes(lab.Dropped, flows{"suspect honest UDP/80"})...)
		s.Must(suspect.Node.Agent.Signal(unix.SIGSTOP))
		defer func() { s.Must(suspect.Node.Agent.Signal(unix.SIGCONT)) }()
		startController()
		s.Must(lab.Eventually(s.Context(), func(ctx context.Context) error {
			if addresses(ctx) >= before {
				return errors.New("the pod's addresses are not withdrawn")
			}
			return nil
		}))
		s.Check(nil, denied)
	})
}

// Each team's rules are in a policy of their own, and both give the same
// verdicts but for one port. A namespace that was for a moment in both teams or
// neither, as a subject or as a peer, would get other verdicts.
func TestRelabellingANamespaceCausesNoGlitch(t *testing.T) {
	s := newScene(t)
	s.Namespace("mover", "team=red")
	s.Namespace("fixed", "fixed=")
	s.Pod(1, "mover/moving-1", "")
	s.Pod(2, "mover/moving-2", "")
	s.Pod(2, "fixed/fixed-2", "")
	s.Pod(3, "fixed/fixed-3", "")
	between := func(port int) (paths flows) {
		for _, pair := range []string{"moving-1 fixed-2", "moving-2 fixed-2", "fixed-2 moving-1", "fixed-3 moving-2", "moving-2 fixed-3"} {
			paths = append(paths, fmt.Sprintf("%s UDP/%d", pair, port))
		}
		return paths
	}
	const allowed, denied = 80, 81
	own := map[string]int{"red": 82, "blue": 83}
	s.ExpectOpen(between(allowed), between(denied), between(own["red"]), between(own["blue"]))

	// The Admin tier overrides NetworkPolicies that say the opposite.
	for _, namespace := range []string{"mover", "fixed"} {
		s.Policy(namespace+"/opposite", fmt.Sprintf("ingress: [{ports: [{protocol: UDP, port: %d}]}]", denied))
	}
	for team, port := range own {
		rules := func(subject, peer string) string {
			return fmt.Sprintf(`tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {%[1]s}}}, ingress: [
				{action: Deny, from: [{%[2]s}], protocols: [{udp: {destinationPort: {number: %[3]d}}}]},
				{action: Accept, from: [{%[2]s}], protocols: [{udp: {destinationPort: {number: %[4]d}}}, {udp: {destinationPort: {number: %[5]d}}}]}]`,
				subject, peer, denied, allowed, port)
		}
		s.Policy("to-"+team, rules("team: "+team, "namespaces: {}"))
		s.Policy("from-"+team, rules(`fixed: ""`,
			"pods: {namespaceSelector: {matchLabels: {team: "+team+"}}, podSelector: {matchExpressions: [{key: app, operator: DoesNotExist}]}}"))
	}
	s.Expect(append(between(allowed), between(own["red"])...), append(between(denied), between(own["blue"])...))

	s.Throughout(s.Verdicts(between(allowed), between(denied)), func() {
		for from, to, i := "red", "blue", 0; i < 12; from, to, i = to, from, i+1 {
			s.Must(cluster.SetNamespace(s.Context(), "mover", map[string]string{"team": to}))
			cluster.MustExpect(s, s.Verdicts(between(own[to]), between(own[from]))...)
		}
	})
}

func (s *scene) kubectl(args ...string) {
	s.Helper()
	_, err := cluster.Kubectl(context.Background(), args...)
	s.Must(err)
}

func (s *scene) applyExample(name string) {
	s.Helper()
	path := cluster.Path("examples/" + name)
	s.kubectl("apply", "-f", path)
	s.Cleanup(func() { s.kubectl("delete", "--wait=false", "-f", path) })
}

// These follow docs/cluster-policies.md.
func TestExamples(t *testing.T) {
	s := newScene(t)
	s.Namespace("shop", "tenant=red")
	s.Namespace("shop-db", "tenant=red")
	s.Namespace("ledger", "tenant=blue")
	s.Namespace("newcomer", "tenant=green")
	s.Pod(1, "shop/web", "app=web", withPort("metrics", lab.TCP, 9100))
	s.Pod(2, "shop-db/db", "app=db")
	s.Pod(2, "ledger/books", "")
	s.Pod(3, "newcomer/guest", "")
	s.Pod(3, "kube-system/dns", "k8s-app=kube-dns")
	s.Pod(3, "monitoring/scraper", "")

	s.run("tenant isolation", func(s *scene) {
		allowed := flows{"web db TCP/80", "db web TCP/80", "scraper books TCP/80", "outside web TCP/80", "web dns UDP/53"}
		denied := flows{"web books TCP/80", "books web TCP/80", "guest web TCP/80", "web guest TCP/80", "web db TCP/81"}
		s.ExpectOpen(allowed, denied)
		s.applyExample("tenant-isolation.yaml")
		s.Policy("ledger/anyone", "ingress: [{}]")
		s.Policy("shop-db/one-port", "ingress: [{ports: [{port: 80}]}]")
		s.Expect(allowed, denied)
	})
	s.run("DNS and monitoring", func(s *scene) {
		allowed := flows{"web dns UDP/53", "books dns TCP/53", "scraper web TCP/9100"}
		denied := flows{"web dns TCP/80", "scraper web TCP/80", "scraper books TCP/9100", "books web TCP/9100"}
		s.ExpectOpen(allowed, denied)
		for _, namespace := range []string{"shop", "ledger", "kube-system", "monitoring"} {
			s.Policy(namespace+"/closed", denyAll)
		}
		s.Expect(nil, append(allowed, denied...))
		s.applyExample("dns-and-monitoring.yaml")
		s.Expect(allowed, denied)
	})
	s.run("namespace isolation", func(s *scene) {
		allowed, denied := flows{"db web TCP/80", "web books TCP/80"}, flows{"db web TCP/81", "outside web TCP/80"}
		s.ExpectOpen(allowed, denied)
		s.kubectl("annotate", "namespace", "shop", reference.IsolationAnnotation+"=yes")
		s.Expect(allowed[1:], append(denied, allowed[0]))
		policy := s.Policy("shop/policy", "ingress: [{from: [{namespaceSelector: {}}], ports: [{port: 80}]}]")
		s.Expect(allowed, denied)
		s.Remove(policy)
		s.kubectl("annotate", "namespace", "shop", reference.IsolationAnnotation+"-")
		s.Expect(append(allowed, denied...), nil)
	})
	s.run("audit, then enforce", func(s *scene) {
		needed, unwanted := flows{"web db TCP/80"}, flows{"books web UDP/80"}
		s.ExpectOpen(needed, unwanted)
		s.applyExample("audit-default-deny.yaml")
		s.Policy("shop-db/from-web", "ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: web}}}]}]")
		s.Expect(append(needed, unwanted...), nil)
		s.audits(0, 0, needed, nil)
		s.audits(2, 0, unwanted, nil)
		kept, cut := s.Open(needed), s.Open(unwanted)

		s.kubectl("annotate", "clusternetworkpolicy", "default-deny", reference.ModeAnnotation+"-")
		s.Expect(needed, unwanted)
		s.Carry(lab.Answered, kept)
		s.Carry(lab.Dropped, cut)

		exception := s.Policy("shop/from-books", "ingress: [{from: [{namespaceSelector: {matchLabels: {tenant: blue}}}]}]")
		s.Expect(unwanted, nil)
		exception.SetAnnotations(map[string]string{reference.ModeAnnotation: reference.AuditMode})
		s.Put(exception)
		s.Expect(needed, unwanted)
		s.audits(0, 2, nil, unwanted)
	})
}

// audits checks flows once, and demands that the agents count so many of them as
// ones that audit policies would deny, and would allow.
func (s *scene) audits(wouldDeny, wouldAllow float64, allowed, denied flows) {
	s.Helper()
	count := func(would string) (sum float64) {
		for _, node := range cluster.Nodes {
			value, err := node.Agent.Metric(s.Context(), "picket_agent_audit_flows_total", "would="+would)
			s.Must(err)
			sum += value
		}
		return sum
	}
	deny, allow := count("deny"), count("allow")
	s.Check(allowed, denied)
	if deny, allow = count("deny")-deny, count("allow")-allow; deny != wouldDeny || allow != wouldAllow {
		s.Errorf("the audit would deny %v flows and allow %v, want %v and %v", deny, allow, wouldDeny, wouldAllow)
	}
}
