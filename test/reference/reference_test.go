package reference_test

import (
	"net/netip"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/test/cyclonus"
	"picket.dev/picket/test/reference"
)

func TestAgreesWithCyclonus(t *testing.T) {
	cases, verdicts := cyclonus.Load(t), 0
	for _, c := range cases {
		for i, step := range c.Steps {
			for _, want := range step.Expected {
				verdicts++
				if got := step.Cluster.Judge(want.Flow); got.Allowed() != want.Allowed {
					t.Fatalf("%s step %d, %s: got %s, want allowed=%t", c.ID, i, want.Flow, got, want.Allowed)
				}
			}
		}
	}
	t.Logf("%d cases, %d verdicts", len(cases), verdicts)
}

const inhabitants = `
nodes:
- {metadata: {name: n1, labels: {role: edge}}, status: {addresses: [{address: 192.0.2.1}]}}
- {metadata: {name: n2}, status: {addresses: [{address: 192.0.2.2}]}}
namespaces:
- metadata: {name: shop, labels: {team: red}}
- metadata: {name: vault, annotations: {net.alpha.kubernetes.io/network-isolation: "yes"}}
pods:
- metadata: {namespace: shop, name: web, labels: {app: web}}
  spec: {nodeName: n1}
  status: {podIPs: [{ip: 10.0.0.1}, {ip: "fd00::1"}]}
- metadata: {namespace: shop, name: db, labels: {app: db}, deletionTimestamp: "2026-01-01T00:00:00Z"}
  spec:
    nodeName: n2
    containers: [{ports: [{name: sql, containerPort: 5432}]}]
    initContainers:
    - {restartPolicy: Always, ports: [{name: stats, containerPort: 9000, protocol: UDP}]}
    - {ports: [{name: setup, containerPort: 9001}]}
  status: {podIPs: [{ip: 10.0.0.2}, {ip: "fd00::2"}]}
- metadata: {namespace: vault, name: safe}
  status: {podIPs: [{ip: 10.0.0.3}]}
- metadata: {namespace: shop, name: done, labels: {app: web}}
  status: {phase: Succeeded, podIPs: [{ip: 10.0.0.4}]}
- metadata: {namespace: shop, name: host, labels: {app: web}}
  spec: {hostNetwork: true}
  status: {podIPs: [{ip: 192.0.2.1}]}
`

// TestWhatCyclonusLeavesOut writes a flow as "from to protocol port [opening node]".
func TestWhatCyclonusLeavesOut(t *testing.T) {
	const shop = "metadata: {namespace: shop, name: p}"
	const everyone = "{namespaces: {}}"
	for name, test := range map[string]struct {
		policies        string
		withAudit       bool
		allowed, denied []string
	}{
		"selectors yield only live pods": {
			policies: `policies: [{` + shop + `, spec: {ingress: [{from: [{namespaceSelector: {}}]}]}}]`,
			allowed:  []string{"10.0.0.2 10.0.0.1 TCP 1", "fd00::1 fd00::2 ICMP 0", "8.8.8.8 10.0.0.4 TCP 1", "8.8.8.8 192.0.2.1 TCP 1"},
			denied:   []string{"10.0.0.4 10.0.0.1 TCP 1", "192.0.2.1 10.0.0.2 TCP 1", "8.8.8.8 10.0.0.2 TCP 1"},
		},
		"exemptions": {
			policies: `policies: [{` + shop + `, spec: {policyTypes: [Ingress, Egress]}}]`,
			allowed:  []string{"10.0.0.1 10.0.0.1 TCP 1", "192.0.2.1 10.0.0.1 TCP 1 n1"},
			denied:   []string{"192.0.2.1 10.0.0.1 TCP 1", "192.0.2.1 10.0.0.2 TCP 1 n1", "10.0.0.1 192.0.2.1 TCP 1"},
		},
		"expressions on a missing key": {
			policies: `policies: [{` + shop + `, spec: {ingress: [{from: [{namespaceSelector: {matchExpressions: [
  {key: team, operator: NotIn, values: [blue]}, {key: team, operator: DoesNotExist}]}}]}]}}]`,
			allowed: []string{"10.0.0.3 10.0.0.1 TCP 1"},
			denied:  []string{"10.0.0.2 10.0.0.1 TCP 1"},
		},
		"blocks and ranges": {
			policies: `policies: [{` + shop + `, spec: {egress: [
  {to: [{ipBlock: {cidr: 8.9.9.9/8, except: [8.1.0.0/16, 8.2.0.0/16]}}]},
  {to: [{ipBlock: {cidr: "::/0"}}, {ipBlock: {cidr: 8.2.2.0/24}}], ports: [{port: 10, endPort: 20}]}]}}]`,
			allowed: []string{"10.0.0.1 8.0.0.1 ICMP 0", "10.0.0.1 8.2.2.2 TCP 10", "fd00::1 2001:db8::1 TCP 20"},
			denied:  []string{"10.0.0.1 8.1.0.1 TCP 10", "10.0.0.1 8.2.2.2 TCP 9", "10.0.0.1 8.2.2.2 TCP 21", "10.0.0.1 8.2.2.2 UDP 10", "8.0.0.1 10.0.0.1 TCP 1"},
		},
		"named ports": {
			policies: `policies: [{` + shop + `, spec: {policyTypes: [Egress], egress: [{ports: [{port: sql}, {port: setup}, {port: stats, protocol: UDP}]}]}}]`,
			allowed:  []string{"10.0.0.1 10.0.0.2 TCP 5432", "10.0.0.1 10.0.0.2 UDP 9000"},
			denied:   []string{"10.0.0.2 10.0.0.1 TCP 5432", "10.0.0.1 10.0.0.2 TCP 9001", "10.0.0.1 10.0.0.2 UDP 5432", "10.0.0.1 8.8.8.8 TCP 5432"},
		},
		"tiers, priorities and names": {
			policies: `policies: [{` + shop + `, spec: {podSelector: {matchLabels: {app: db}}, ingress: [{ports: [{port: 2, endPort: 3}]}]}}]
clusterPolicies:
- {metadata: {name: a}, spec: {tier: Admin, priority: 2, subject: ` + everyone + `, ingress: [{action: Deny, from: [` + everyone + `]}]}}
- {metadata: {name: c}, spec: {tier: Admin, priority: 1, subject: ` + everyone + `, ingress: [{action: Pass, from: [` + everyone + `], protocols: [{tcp: {destinationPort: {range: {start: 1, end: 2}}}}]}]}}
- {metadata: {name: b}, spec: {tier: Admin, priority: 1, subject: ` + everyone + `, ingress: [{action: Accept, from: [` + everyone + `], protocols: [{tcp: {destinationPort: {number: 1}}}]}]}}
- {metadata: {name: d}, spec: {tier: Baseline, subject: ` + everyone + `, ingress: [{action: Deny, from: [` + everyone + `]}]}}`,
			allowed: []string{"10.0.0.1 10.0.0.2 TCP 1", "10.0.0.1 10.0.0.2 TCP 2", "10.0.0.1 10.0.0.3 TCP 1", "8.8.8.8 10.0.0.1 TCP 3"},
			denied:  []string{"10.0.0.1 10.0.0.2 TCP 3", "10.0.0.2 10.0.0.1 TCP 2", "8.8.8.8 10.0.0.3 TCP 1"},
		},
		"nodes, networks and unknown peers": {
			policies: `clusterPolicies: [{spec: {tier: Admin, subject: ` + everyone + `, egress: [
  {action: Accept, to: [{domainNames: [example.com]}, {networks: [0.0.0.0/0]}]},
  {action: Accept, to: [{nodes: {matchLabels: {role: edge}}}, {networks: [8.0.0.0/8]}]},
  {action: Pass, to: [{}], protocols: [{udp: {destinationPort: {number: 1}}}]}]}}]`,
			allowed: []string{"10.0.0.2 192.0.2.1 TCP 1", "10.0.0.2 8.8.8.8 ICMP 0"},
			denied:  []string{"10.0.0.2 192.0.2.2 TCP 1", "10.0.0.2 10.0.0.1 TCP 1"},
		},
		"audit policies neither open nor close": {
			policies: audited,
			allowed:  []string{"8.8.8.8 10.0.0.1 TCP 1"},
			denied:   []string{"8.8.8.8 10.0.0.3 TCP 1"},
		},
		"audit policies as if enforced": {
			policies: audited, withAudit: true,
			allowed: []string{"8.8.8.8 10.0.0.3 TCP 1"},
			denied:  []string{"8.8.8.8 10.0.0.1 TCP 1"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			var cluster reference.Cluster
			if err := yaml.UnmarshalStrict([]byte(inhabitants+test.policies), &cluster); err != nil {
				t.Fatal(err)
			}
			judge := cluster.Judge
			if test.withAudit {
				judge = cluster.JudgeWithAudit
			}
			for want, flows := range map[bool][]string{true: test.allowed, false: test.denied} {
				for _, flow := range flows {
					if got := judge(parseFlow(t, flow)); got.Allowed() != want {
						t.Errorf("%s: got %s, want allowed=%t", flow, got, want)
					}
				}
			}
		})
	}
}

const audited = `policies:
- {metadata: {namespace: shop, annotations: {picket.dev/mode: audit}}}
- {metadata: {namespace: vault, annotations: {picket.dev/mode: audit}}, spec: {ingress: [{}]}}`

func parseFlow(t *testing.T, text string) reference.Flow {
	fields := append(strings.Fields(text), "")
	port, err := strconv.ParseUint(fields[3], 10, 16)
	if err != nil {
		t.Fatal(err)
	}
	return reference.Flow{
		From: netip.MustParseAddr(fields[0]), To: netip.MustParseAddr(fields[1]),
		Protocol: corev1.Protocol(fields[2]), Port: int32(port), OpenedByNode: fields[4],
	}
}
