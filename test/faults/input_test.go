package faults

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cniapi"
	"picket.dev/picket/test/lab"
)

func (s scene) expectEvent(namespace, reason, object string) {
	s.Helper()
	s.eventually(func(ctx context.Context) error {
		events, err := s.Lab.Client.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: "reason=" + reason + ",involvedObject.name=" + object})
		if err == nil && len(events.Items) == 0 {
			return fmt.Errorf("%s has no event %s", object, reason)
		}
		return err
	})
}

// expectFault waits until a policy's fault shows in a condition, an Event and a metric.
func (s scene) expectFault(node *lab.Node, policy, cause string) {
	s.Helper()
	s.expectCondition(node, v1alpha1.ConditionPoliciesLoaded, metav1.ConditionFalse, "shop/"+policy, cause)
	s.expectEvent("shop", "NotLoaded", policy)
	s.expectMetric(node.Agent, "picket_agent_faulty_policies", 1)
}

// portList writes ports that do not touch, from first on.
func portList(first, count int) string {
	ports := make([]string, count)
	for i := range ports {
		ports[i] = fmt.Sprintf("{port: %d}", first+2*i)
	}
	return "[" + strings.Join(ports, ",") + "]"
}

func TestAPolicyPastTheLimitOnlyIsolates(t *testing.T) {
	s := newScene(t)
	allowed, denied := s.shop(1)
	hub := s.Pod(1, "shop/hub", "app=hub")
	const subject = "podSelector: {matchLabels: {app: hub}}, ingress: "
	s.ExpectOpen(flows{"outside hub TCP/20001"})
	s.Policy("shop/hub", subject+"[{ports: "+portList(10000, 5001)+"}]")
	s.Expect(flows{"outside hub TCP/10000", "outside hub TCP/20000"}, flows{"outside hub TCP/20001"})

	// Each rule leaves out another address, so each of those has a port table of its own.
	var rules []string
	for i := range 600 {
		rules = append(rules, fmt.Sprintf("{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.9.%d.%d/32]}}], ports: %s}", i/200, i%200, portList(10000+20*i, 10)))
	}
	s.Throughout(s.Verdicts(allowed, append(denied, "outside hub TCP/20001")), func() {
		huge := s.Policy("shop/hub", subject+"["+strings.Join(rules, ",")+"]")
		s.expectFault(hub.Node, huge.GetName(), "too large")
		s.Policy("shop/other", subject+"[{ports: [{port: 80}]}]")
		s.Expect(flows{"outside hub TCP/80"}, flows{"outside hub TCP/10000"})

		s.Policy("shop/hub", subject+"["+strings.Join(rules[:10], ",")+"]")
		s.Expect(flows{"outside hub TCP/80", "outside hub TCP/10000 IPv4"}, nil)
		s.expectCondition(hub.Node, v1alpha1.ConditionPoliciesLoaded, metav1.ConditionTrue)
	})
}

func TestABlockOfAnUnusedFamilyMatchesNothing(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/four", "", func(spec *lab.PodSpec) { spec.Families, spec.Addrs = []lab.Family{lab.IPv4}, spec.Addrs[:1] })
	s.ExpectOpen(flows{"outside four TCP/80"})
	s.Policy("shop/policy", `ingress: [{from: [{ipBlock: {cidr: "::/0"}}]}, {ports: [{port: 443}]}]`)
	s.Expect(flows{"outside four TCP/443"}, flows{"outside four TCP/80"})
	s.expectMetric(s.Lab.Nodes[0].Agent, "picket_agent_faulty_policies", 0)
}

// rewrite plays a faulty controller: it edits the records, and commits them.
func (s scene) rewrite(edit func(*v1alpha1.RecordSpec) bool) {
	s.Helper()
	api := s.Lab.Picket.PicketV1alpha1().PolicyRecords()
	for _, record := range s.records().Items {
		if edit(&record.Spec) {
			_, err := api.Update(s.Context(), &record, metav1.UpdateOptions{})
			s.Must(err)
		}
	}
	checkpoint, sum := checkpointOf(s.records())
	checkpoint.Spec.Seq++
	checkpoint.Spec.Checkpoint.Digest = sum.String()
	_, err := api.Update(s.Context(), checkpoint, metav1.UpdateOptions{})
	s.Must(err)
	for _, node := range s.Lab.Nodes {
		s.expectMetric(node.Agent, "picket_agent_checkpoint_seq", float64(checkpoint.Spec.Seq))
	}
}

// These are flaws that the CRD's schema lets through.
func TestAMalformedRecordOpensNothing(t *testing.T) {
	s := newScene(t)
	allowed, denied := s.shop(1)
	node := s.Lab.Nodes[0]
	start := s.StopController()
	broken := &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "app", Operator: "Resembles"}}}
	s.Throughout(s.Verdicts(flows{"guest outside TCP/80"}, denied), func() {
		for cause, rule := range map[string]v1alpha1.Rule{
			"10.0.0.0/33": {Blocks: []v1alpha1.Block{{CIDR: "10.0.0.0/33"}}, AllPorts: true},
			"nonsense":    {Blocks: []v1alpha1.Block{{CIDR: "0.0.0.0/0", Except: []string{"nonsense"}}}, AllPorts: true},
			"90":          {AllPeers: true, Ports: []v1alpha1.Port{{Protocol: lab.TCP, First: 90, Last: 70}}},
			"Resembles":   {Pods: []v1alpha1.PodPeer{{PodSelection: v1alpha1.PodSelection{NamespaceSelector: broken}}}, AllPorts: true},
		} {
			rule.Action = v1alpha1.ActionAccept
			s.rewrite(func(spec *v1alpha1.RecordSpec) bool {
				if spec.Policy == nil || spec.Policy.Source.Name != "db" {
					return false
				}
				spec.Policy.Ingress.Rules = []v1alpha1.Rule{rule}
				return true
			})
			s.expectFault(node, "db", cause)
			s.Check(nil, allowed)
		}
		s.rewrite(func(spec *v1alpha1.RecordSpec) bool {
			for _, group := range spec.Endpoints {
				group.Pods[0].IPs = append(group.Pods[0].IPs, "no-address")
			}
			return len(spec.Endpoints) > 0
		})
		if !strings.Contains(node.Agent.Log(), "no-address") {
			s.Error("the agent's log does not name the malformed address")
		}

		start()
		s.Expect(allowed, denied)
		s.expectCondition(node, v1alpha1.ConditionPoliciesLoaded, metav1.ConditionTrue)
	})
}

func TestAMalformedRequestGetsAnErrorAndChangesNothing(t *testing.T) {
	s := newScene(t)
	allowed, denied := s.shop(1)
	node := s.Lab.Nodes[0]
	add := func(fields string) string {
		return `{"verb": "add", "attachment": {"containerID": "c", "ifName": "eth0", "network": "lab", "podNamespace": "shop", "podName": "x", ` + fields + `}}`
	}
	ofDB := fmt.Sprintf(`"ips": ["%s"]`, s.Pods["db"].Addr(lab.IPv4))
	s.Throughout(s.Verdicts(allowed, denied), func() {
		for request, cause := range map[string]string{
			"GET / HTTP/1.0\r\n\r\n":                 "malformed",
			`{"verb": "add", "attach`:                "malformed",
			`{"verb": "open"}`:                       "unknown verb",
			`"` + strings.Repeat("x", 3<<20):         "larger than",
			add(`"ips": []`):                         "ips is empty",
			add(`"ips": ["10.244.1"]`):               "10.244.1",
			add(`"ips": ["0.0.0.0"]`):                "unicast",
			add(ofDB + `, "hostIndex": 1`):           "not a veth",
			add(ofDB + `, "hostIndex": 999999`):      "999999",
			add(ofDB + `, "containerID": "../../x"`): "containerID",
		} {
			conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: node.Path(cniapi.DefaultSocket)})
			s.Must(err)
			// The agent may hang up before it has read everything.
			_, _ = conn.Write([]byte(request))
			_ = conn.CloseWrite()
			var response struct{ Error *types.Error }
			err = json.NewDecoder(conn).Decode(&response)
			conn.Close()
			if err != nil || response.Error == nil || !strings.Contains(response.Error.Error(), cause) {
				s.Errorf("%.60q got %v (%v), want an error with %q", request, response.Error, err, cause)
			}
		}
	})
	s.expectPods(node, 3)
}
