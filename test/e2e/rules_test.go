package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/test/lab"
)

// egressOf and ingressOf begin the spec of a policy for one app and direction.
func egressOf(app string) string {
	return "podSelector: {matchLabels: {app: " + app + "}}, policyTypes: [Egress], egress: "
}

func ingressOf(app string) string {
	return "podSelector: {matchLabels: {app: " + app + "}}, policyTypes: [Ingress], ingress: "
}

func one(spec string) map[string]string { return map[string]string{"shop/policy": spec} }

func TestBlocks(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/web", "app=web")
	s.Pod(2, "shop/db", "app=db")
	s.Pod(3, "shop/cache", "app=cache")
	const (
		holed     = `{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [198.51.100.0/24, 203.0.113.128/25]}}, {ipBlock: {cidr: "::/0", except: ["2001:db8::/48"]}}]}`
		dns       = `{ports: [{protocol: UDP, port: 53}]}`
		wholeOpen = `{to: [{ipBlock: {cidr: 198.51.100.0/24}}]}`
		whole443  = `{to: [{ipBlock: {cidr: 198.51.100.0/24}}], ports: [{port: 443}]}`
	)
	aroundTheHole := flows{"web outside UDP/53", "web 203.0.113.127 TCP/80", "web 2001:db8:1::1 TCP/80"}
	inTheHole := flows{"web outside TCP/80", "web 203.0.113.128 TCP/80"}
	s.table(
		behaviour{"a later rule allows what an except leaves out", one(egressOf("web") + "[" + holed + "," + dns + "]"), aroundTheHole, inTheHole},
		behaviour{"an earlier rule allows what an except leaves out", one(egressOf("web") + "[" + dns + "," + holed + "]"), aroundTheHole, inTheHole},
		behaviour{"another policy allows what an except leaves out",
			map[string]string{"shop/a": egressOf("web") + "[" + holed + "]", "shop/b": egressOf("web") + "[" + dns + "]"}, aroundTheHole, inTheHole},
		behaviour{"a block inside a hole has only its own ports",
			one(egressOf("web") + "[" + holed + ", {to: [{ipBlock: {cidr: 198.51.100.8/29}}], ports: [{port: 443}]}]"),
			flows{"web 198.51.100.9 TCP/443"}, flows{"web 198.51.100.9 TCP/80", "web 198.51.100.16 TCP/443"}},
		behaviour{"a port on an open block narrows nothing", one(egressOf("web") + "[" + whole443 + "," + wholeOpen + "," + whole443 + "]"),
			flows{"web outside TCP/443 IPv4", "web outside UDP/80 IPv4", "web outside ICMP IPv4"}, flows{"web 203.0.113.1 TCP/443"}},
		behaviour{"a host keeps the ports of the block around it",
			one(egressOf("web") + "[" + whole443 + ", {to: [{ipBlock: {cidr: 198.51.100.5/32}}], ports: [{port: 80}]}]"),
			flows{"web 198.51.100.5 TCP/443", "web 198.51.100.5 TCP/80"}, flows{"web 198.51.100.4 TCP/80"}},
		behaviour{"rules do not trade peers and ports", one(ingressOf("db") + `[
			{from: [{ipBlock: {cidr: 198.51.100.1/32}}, {podSelector: {matchLabels: {app: web}}}], ports: [{port: 80}]},
			{from: [{ipBlock: {cidr: 198.51.100.2/32}}, {podSelector: {matchLabels: {app: cache}}}], ports: [{port: 443}]}]`),
			flows{"198.51.100.1 db TCP/80", "198.51.100.2 db TCP/443", "web db TCP/80", "cache db TCP/443"},
			flows{"198.51.100.1 db TCP/443", "198.51.100.2 db TCP/80", "web db TCP/443", "cache db TCP/80"}},
		behaviour{"host bits are masked", one(egressOf("web") + `[
			{to: [{ipBlock: {cidr: 198.51.100.77/24, except: [198.51.100.130/25]}}, {ipBlock: {cidr: "2001:db8::77/64"}}], ports: [{port: 3000}]}, ` + whole443 + "]"),
			flows{"web outside TCP/3000", "web outside TCP/443 IPv4", "web 198.51.100.128 TCP/443"},
			flows{"web 198.51.100.128 TCP/3000", "web outside TCP/80"}},
		behaviour{"leading zeros and IPv4-mapped forms are read as IPv4",
			one(egressOf("web") + `[{to: [{ipBlock: {cidr: 198.051.100.000/25}}, {ipBlock: {cidr: "::ffff:203.0.113.0/121"}}]}]`),
			flows{"web 198.51.100.1 TCP/80", "web 203.0.113.1 TCP/80"},
			flows{"web 198.51.100.128 TCP/80", "web 203.0.113.128 TCP/80", "web outside TCP/80 IPv6"}},
		behaviour{"a block matches pods and nodes of its own family",
			one(egressOf("web") + "[{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.244.3.0/24]}}], ports: [{port: 443}]}]"),
			flows{"web db TCP/443 IPv4", "web node-1 TCP/443 IPv4", "web node-2 TCP/443 IPv4"},
			flows{"web cache TCP/443", "web db TCP/443 IPv6", "web db TCP/80"}},
		behaviour{"an IPv6 block matches no IPv4 address", one(ingressOf("db") + `[{from: [{ipBlock: {cidr: "::/0"}}]}]`),
			flows{"web db TCP/80 IPv6", "outside db TCP/80 IPv6"}, flows{"web db TCP/80 IPv4", "outside db TCP/80 IPv4"}},
	)
}

func TestSelectors(t *testing.T) {
	s := newScene(t)
	s.Namespace("vault", "team=safe")
	s.Namespace("ledger", "team=books")
	s.Pod(1, "shop/report", "app=report")
	s.Pod(1, "shop/bare", "")
	s.Pod(2, "vault/safe", "app=safe")
	s.Pod(3, "ledger/books", "app=books,canary=")
	notPods := flows{"report outside TCP/80", "report node-1 TCP/80", "report node-2 TCP/80"}
	s.table(
		behaviour{"an empty namespace selector is all pods and nothing else", one(egressOf("report") + "[{to: [{namespaceSelector: {}}]}]"),
			flows{"report bare TCP/80", "report safe TCP/80", "report books TCP/80"}, notPods},
		behaviour{"NotIn leaves out each value and matches a missing key",
			one(egressOf("report") + "[{to: [{namespaceSelector: {matchExpressions: [{key: team, operator: NotIn, values: [safe, books]}]}}]}]"),
			flows{"report bare TCP/80"}, append(flows{"report safe TCP/80", "report books TCP/80"}, notPods...)},
		behaviour{"expressions must all hold", one(egressOf("report") + `[{to: [{namespaceSelector: {},
			podSelector: {matchExpressions: [{key: app, operator: Exists}, {key: canary, operator: DoesNotExist}]}}]}]`),
			flows{"report safe TCP/80"}, append(flows{"report bare TCP/80", "report books TCP/80"}, notPods...)},
		behaviour{"an empty pod selector stays in the namespace", one(egressOf("report") + "[{to: [{podSelector: {}}]}]"),
			flows{"report bare TCP/80"}, append(flows{"report safe TCP/80"}, notPods...)},
		behaviour{"an empty peer list is every address", one(egressOf("report") + "[{to: [], ports: [{port: 80}]}]"),
			append(flows{"report safe TCP/80"}, notPods...), flows{"report safe TCP/81"}},
	)
}

func TestPorts(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/web", "app=web", withPort("web", lab.TCP, 7070))
	s.Pod(2, "shop/old", "app=api", withPort("web", lab.TCP, 8080), withPort("dns", lab.UDP, 53))
	s.Pod(3, "shop/new", "app=api", withPort("web", lab.TCP, 9090))
	s.Pod(3, "vault/far", "", withPort("web", lab.TCP, 6060))
	s.Pod(2, "shop/ledger", "app=ledger", func(spec *lab.PodSpec) {
		spec.Edit = func(pod *corev1.Pod) {
			pod.Spec.InitContainers = []corev1.Container{
				{Name: "exporter", Image: "none", RestartPolicy: new(corev1.ContainerRestartPolicyAlways), Ports: []corev1.ContainerPort{{Name: "stats", ContainerPort: 9100}}},
				{Name: "setup", Image: "none", Ports: []corev1.ContainerPort{{Name: "setup", ContainerPort: 9101}}},
			}
		}
	})
	var manyPorts []string
	for port := 2000; port < 4000; port += 2 {
		manyPorts = append(manyPorts, fmt.Sprintf("{port: %d}", port))
	}
	ownNumbers := flows{"web old TCP/8080", "web new TCP/9090"}
	othersNumbers := flows{"web old TCP/9090", "web new TCP/8080", "web old TCP/7070", "web old UDP/8080"}
	s.table(
		behaviour{"a range includes both ends", one(ingressOf("api") + "[{ports: [{protocol: UDP, port: 5000, endPort: 5100}]}]"),
			flows{"web old UDP/5000", "web old UDP/5050", "web old UDP/5100"}, flows{"web old UDP/4999", "web old UDP/5101", "web old TCP/5000"}},
		behaviour{"a protocol alone is all of its ports", one(ingressOf("api") + "[{ports: [{protocol: UDP}]}]"),
			flows{"web old UDP/1", "web old UDP/65535"}, flows{"web old TCP/1", "web old SCTP/1", "web old ICMP"}},
		behaviour{"a port alone is TCP", one(ingressOf("api") + "[{ports: [{port: 80}]}]"),
			flows{"web old TCP/80"}, flows{"web old UDP/80", "web old SCTP/80", "web old ICMP"}},
		behaviour{"no ports is every protocol", one(ingressOf("api") + "[{from: [{podSelector: {}}], ports: []}]"),
			flows{"web old TCP/80", "web old UDP/80", "web old SCTP/80", "web old ICMP"}, flows{"far old TCP/80", "far old ICMP"}},
		behaviour{"SCTP has ports and ranges", one(egressOf("web") + "[{ports: [{protocol: SCTP, port: 80, endPort: 81}]}]"),
			flows{"web old SCTP/80", "web outside SCTP/81"}, flows{"web old SCTP/82", "web old TCP/80"}},
		behaviour{"a rule can have a thousand ports", one(ingressOf("api") + "[{ports: [" + strings.Join(manyPorts, ",") + "]}]"),
			flows{"web old TCP/2000", "web old TCP/3998"}, flows{"web old TCP/2001", "web old TCP/4000"}},
		behaviour{"a name is each receiver's own number", one(ingressOf("api") + "[{ports: [{port: web}]}]"), ownNumbers, othersNumbers},
		behaviour{"a name on egress is each destination's own number",
			one(egressOf("web") + "[{to: [{podSelector: {matchLabels: {app: api}}}], ports: [{port: web}]}]"),
			ownNumbers, append(flows{"web far TCP/6060"}, othersNumbers...)},
		behaviour{"a name resolves for a block of clients", one(ingressOf("api") + "[{from: [{ipBlock: {cidr: 198.51.100.0/24}}], ports: [{port: web}]}]"),
			flows{"198.51.100.1 old TCP/8080"}, flows{"198.51.100.1 old TCP/9090", "web old TCP/8080"}},
		behaviour{"a name on egress with no peers covers all pods", one(egressOf("web") + "[{ports: [{port: web}]}]"),
			append(flows{"web far TCP/6060"}, ownNumbers...), append(flows{"web outside TCP/8080", "web ledger TCP/8080"}, othersNumbers...)},
		behaviour{"a name on egress covers the pods in a block", one(egressOf("web") + "[{to: [{ipBlock: {cidr: 10.244.3.0/24}}], ports: [{port: web}]}]"),
			flows{"web new TCP/9090 IPv4", "web far TCP/6060 IPv4"}, flows{"web old TCP/8080", "web new TCP/6060", "web new TCP/9090 IPv6"}},
		behaviour{"a name that does not resolve allows nothing", one(ingressOf("api") + "[{ports: [{port: dns}, {port: missing}]}]"),
			nil, flows{"web old TCP/53", "web old UDP/53", "web old TCP/8080"}},
		behaviour{"a sidecar's port name resolves", one(ingressOf("ledger") + "[{ports: [{port: stats}, {port: setup}]}]"),
			flows{"web ledger TCP/9100"}, flows{"web ledger TCP/9101"}},
		behaviour{"a sidecar's port name resolves on egress", one(egressOf("web") + "[{ports: [{port: stats}, {port: setup}]}]"),
			flows{"web ledger TCP/9100"}, flows{"web ledger TCP/9101"}},
	)
}

func TestDirectionsAreIndependent(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/front-1", "app=front")
	s.Pod(1, "shop/store-1", "app=store")
	s.Pod(2, "shop/front-2", "app=front")
	s.Pod(2, "shop/store-2", "app=store")
	toStore := flows{"front-1 store-1 TCP/80", "front-2 store-2 TCP/80", "front-1 store-2 UDP/80", "front-2 store-1 SCTP/80"}
	fromStore := flows{"store-1 front-1 TCP/80", "store-2 front-2 UDP/80", "store-1 outside TCP/80"}
	const store = "podSelector: {matchLabels: {app: store}}"
	s.table(
		behaviour{"open egress does not open ingress", map[string]string{"shop/a": egressOf("front") + "[{}]", "shop/b": ingressOf("store") + "[]"}, fromStore, toStore},
		behaviour{"open ingress does not open egress", map[string]string{"shop/a": egressOf("front") + "[]", "shop/b": ingressOf("store") + "[{}]"}, fromStore, toStore},
		behaviour{"rules of an unlisted direction do nothing", one(ingressOf("store") + "[], egress: [{ports: [{port: 1}]}]"), fromStore, toStore},
		behaviour{"an empty egress list implies only ingress", one(store + ", egress: []"), fromStore, toStore},
		behaviour{"an egress rule implies both directions", one(store + ", egress: [{ports: [{port: 1}]}]"),
			flows{"store-1 front-1 TCP/1"}, append(toStore, fromStore...)},
	)
	s.run("deleting one of two ingress policies leaves egress open", func(s *scene) {
		s.ExpectOpen(toStore, fromStore)
		s.Policy("shop/closed", ingressOf("store")+"[]")
		open := s.Policy("shop/open", ingressOf("store")+"[{}]")
		s.Expect(append(toStore, fromStore...), nil)
		s.Remove(open)
		s.Expect(fromStore, toStore)
	})
}
