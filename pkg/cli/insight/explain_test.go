package insight

import (
	"strings"
	"testing"
)

func TestExplain(t *testing.T) {
	running := pod("shop", "api-abc-1", "app: api", "10.244.1.5") + pod("shop", "web-abc-1", "app: web", "10.244.1.6")
	hostPod := strings.Replace(pod("infra", "proxy", "app: web", "172.30.0.11"), "spec: {", "spec: {hostNetwork: true, ", 1)
	const apiServer = `---
{apiVersion: v1, kind: Service, metadata: {name: kubernetes}, spec: {clusterIP: 10.96.0.1, ports: [{name: https, port: 443}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: k, labels: {kubernetes.io/service-name: kubernetes}},
 endpoints: [{addresses: [172.30.0.1]}], ports: [{name: https, port: 6443}]}
`
	for name, c := range map[string]struct {
		more, args string
		status     int
		want       []string
	}{
		"allowed": {"", "shop/api shop/db --port 5432", 0, []string{"ALLOWED: shop/api to shop/db on TCP/5432", "Namespace tier allowed by NetworkPolicy shop/db ingress[0]", "!Note"}},
		"label": {"", "shop/web shop/db --port 5432", 1, []string{
			"isolated by NetworkPolicy shop/db, default-deny", "it wants pods with app in (api,backup), but shop/web has app=web", "name: allow-db-from-web-5432",
		}},
		"port":       {"", "shop/api shop/db --port 5433", 1, []string{"it allows TCP/5432, not TCP/5433", "!name: allow-api-to-db"}},
		"protocol":   {"", "shop/api shop/db --port 5432 --protocol udp", 1, []string{"it allows TCP/5432, not UDP/5432"}},
		"ICMP":       {"", "shop/api shop/db --protocol icmp", 1, []string{"not ICMP", "opens every port"}},
		"named port": {"", "monitoring/prometheus shop/web --port 9090", 1, []string{`shop/web has no port named "metrics"`}},
		"namespace":  {"", "edge/gateway shop/api --port 9090", 1, []string{"it wants a namespace with team=platform, but edge has no label team"}},
		"own namespace only": {pod("other", "api", "app: api", "10.244.1.9"), "other/api shop/db --port 5432", 1,
			[]string{"it looks only in the namespace shop, but other/api is in other"}},
		"exception": {"", "shop/api 203.0.113.200 --port 443", 1, []string{"is in 203.0.113.0/24, but also in its exception 203.0.113.128/25", "cidr: 203.0.113.200/32"}},
		"mistyped subject": {policy("mail", "podSelector: {matchLabels: {app: wbe}}, egress: [{ports: [{port: 587}]}]"), "shop/web 192.0.2.1 --port 587", 1,
			[]string{"NetworkPolicy shop/mail egress[0]:", "its podSelector wants app=wbe, but shop/web has app=web"}},
		"Admin denial": {"", "shop/api 192.0.2.1 --port 25", 1, []string{`Admin tier denied by ClusterNetworkPolicy platform egress[1] "no-mail"`, "priority: 9", "!Nearest miss"}},
		"Pass and Baseline": {
			clusterPolicy("pass", "tier: Admin, priority: 1, subject: {namespaces: {}}, ingress: [{action: Pass, from: [{namespaces: {}}]}]") +
				clusterPolicy("last", "tier: Baseline, priority: 5, subject: {namespaces: {}}, ingress: [{action: Deny, from: [{namespaces: {}}]}]"),
			"edge/gateway monitoring/prometheus --port 80", 1,
			[]string{"Admin tier passed on by ClusterNetworkPolicy pass ingress[0]\n Namespace tier no policy selects the pod\n Baseline tier denied by ClusterNetworkPolicy last ingress[0]", "tier: Baseline"},
		},
		"Service":           {"", "-n shop deploy/web svc/api --port 80", 0, []string{"backends, on TCP/9000"}},
		"name in DNS":       {"", "shop/web api.shop.svc.cluster.local --port 80", 0, []string{"to shop/svc/api"}},
		"short name in DNS": {"", "shop/web api.shop --port 80", 0, []string{"to shop/svc/api"}},
		"other kind":        {"", "shop/web shop/deploy/db --port 1", 2, []string{"there is shop/statefulset/db"}},
		"ClusterIP":         {"", "shop/web 10.96.0.20 --port 80", 0, []string{"10.96.0.20 is an address of shop/svc/api"}},
		"Service's name":    {"", "shop/web shop/api --port 80", 1, []string{"shop/svc/api sends that port to 9000"}},
		"Service's port":    {"", "shop/web shop/svc/api --port 81", 2, []string{"has no port TCP/81, only TCP/80"}},
		"API server":        {apiServer, "shop/web default/kubernetes --port 443", 1, []string{"cidr: 172.30.0.1/32", "port: 6443"}},
		"some replicas":     {"", "shop/backup shop/db --port 5432", 1, []string{"PARTLY DENIED", "== denied: shop/backup to shop/db-0", "== allowed: shop/backup to shop/db-1"}},
		"one replica":       {"", "shop/backup shop/db-0 --port 5432", 1, []string{"statefulset.kubernetes.io/pod-name: db-0"}},
		"itself":            {running, "shop/api-abc-1 10.244.1.5 --port 1", 0, []string{"a pod can always reach itself"}},
		"replica":           {running, "shop/api shop/api --port 1", 1, []string{"DENIED"}},
		"own node":          {running, "172.30.0.11 shop/api --port 1", 0, []string{"a node can always reach its own pods"}},
		"other node":        {running, "172.30.0.12 shop/api --port 1", 1, []string{"that takes an ipBlock"}},
		"host network":      {running + hostPod, "shop/web infra/proxy --port 1", 1, []string{"counts as its node", "cidr: 172.30.0.11/32"}},
		"families":          {running, "shop/api 2001:db8::1 --port 1", 2, []string{"no IP family in common"}},
		"audit":             {audited(policy("trial", "podSelector: {}, ingress: [{}]")), "edge/gateway shop/db --port 1", 1, []string{"Audit policies would allow: NetworkPolicy shop/trial ingress[0]"}},
		"audit, enforced":   {audited(policy("trial", "podSelector: {}, ingress: [{}]")), "edge/gateway shop/db --port 1 --enforce-audit", 0, nil},
		"assumed address":   {policy("vpc", "podSelector: {}, ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8}}]}]"), "edge/gateway shop/db --port 1", 0, []string{"10.244.255.254 stood in"}},
		"address, as told":  {policy("vpc", "podSelector: {}, ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8}}]}]"), "edge/gateway shop/db --port 1 --assume-pod-ip 100.64.0.1", 1, nil},
		"JSON":              {"", "shop/web shop/db --port 5432 -o json", 1, []string{`"reason": "isolation"`, `"nearestMiss"`}},
		"other namespace":   {"", "web db --port 1", 2, []string{"there is shop/web"}},
		"mistyped name":     {"", "shop/wob shop/db --port 1", 2, []string{"which has api, backup, db, web"}},
		"host name":         {"", "shop/web example.org --port 1", 2, []string{"give its address"}},
		"range":             {"", "shop/web 10.0.0.0/8 --port 1", 2, []string{"give one address"}},
		"no port":           {"", "shop/web shop/db", 2, []string{"--port"}},
		"port too high":     {"", "shop/web shop/db --port 65616", 2, []string{"from 1 to 65535"}},
	} {
		t.Run(name, func(t *testing.T) { want(t, run(t, c.status, read(t, shop)+c.more, "explain -f - "+c.args), c.want...) })
	}
}

func TestTheFixOpensThatConnectionAlone(t *testing.T) {
	fix := run(t, 1, "", "explain -f "+shop+" shop/web shop/db --port 5432 -o policy")
	want(t, run(t, 1, fix, "diff -f - --base "+shop), "opens shop/web shop/db TCP/5432 ", "closes 0 connections and opens 1.")
}
