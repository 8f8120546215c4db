package insight

import "testing"

func TestLint(t *testing.T) {
	const (
		web         = "podSelector: {matchLabels: {app: web}}, "
		closed      = "---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: edge, name: p}, spec: {policyTypes: [Egress], egress: ["
		shopSubject = "subject: {namespaces: {matchLabels: {team: shop}}}, "
		toMail      = "to: [{networks: [192.0.2.0/24]}], protocols: [{tcp: {destinationPort: "
	)
	for name, c := range map[string]struct{ more, finding string }{
		"sound":                {"", ""},
		"subject":              {policy("p", "podSelector: {matchLabels: {app: wbe}}"), "NetworkPolicy shop/p: it applies to no pod: no pod in the namespace shop has app=wbe [empty-selector]"},
		"peer":                 {policy("p", web+"ingress: [{from: [{podSelector: {matchLabels: {app: gateway}}}]}]"), "a peer of ingress[0] matches nothing: no pod in the namespace shop has app=gateway"},
		"namespace":            {policy("p", web+"ingress: [{from: [{namespaceSelector: {matchLabels: {name: edge}}}]}]"), "no namespace has name=edge"},
		"beyond the files":     {policy("p", web+"ingress: [{from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: far}}, podSelector: {matchLabels: {a: b}}}]}]"), ""},
		"no DNS":               {closed + "]}}\n", "Namespace edge: the egress rules of gateway do not allow the cluster's DNS"},
		"DNS over TCP alone":   {closed + "{ports: [{port: 53}]}]}}\n", "[no-dns]"},
		"only outside DNS":     {closed + "{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}]}]}}\n", "[no-dns]"},
		"DNS by label":         {closed + "{to: [{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: kube-dns}}}], ports: [{port: 53, protocol: UDP}]}]}}\n", ""},
		"node-local DNS":       {closed + "{to: [{ipBlock: {cidr: 169.254.20.10/32}}]}]}}\n", ""},
		"port":                 {policy("p", web+"ingress: [{ports: [{port: sql}]}]"), `ingress[0] names the port "sql", but no pod that the policy selects has`},
		"port's protocol":      {policy("p", web+"ingress: [{ports: [{port: http, protocol: UDP}]}]"), "declare it for another protocol [unknown-port]"},
		"peer's port":          {policy("p", web+"egress: [{to: [{podSelector: {matchLabels: {app: db}}}], ports: [{port: http}]}]"), "no pod among its peers has"},
		"ClusterIP":            {policy("p", web+"egress: [{to: [{ipBlock: {cidr: 10.96.0.0/16}}]}]"), "names 10.96.0.20, the ClusterIP of Service shop/api"},
		"wide block":           {policy("p", web+"egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8}}]}]"), ""},
		"shadowed":             {clusterPolicy("late", "tier: Admin, priority: 20, "+shopSubject+"egress: [{action: Accept, "+toMail+"{number: 25}}}]}]"), `late: egress[0] never takes effect: all that it matches is matched first by ClusterNetworkPolicy platform egress[1] "no-mail"`},
		"earlier":              {clusterPolicy("late", "tier: Admin, priority: 5, "+shopSubject+"egress: [{action: Accept, "+toMail+"{number: 25}}}]}]"), ""},
		"shadowed on one port": {clusterPolicy("late", "tier: Admin, priority: 20, "+shopSubject+"egress: [{action: Accept, "+toMail+"{range: {start: 25, end: 26}}}}]}]"), ""},
		"shadowed for some":    {clusterPolicy("late", "tier: Admin, priority: 20, subject: {namespaces: {}}, egress: [{action: Accept, "+toMail+"{number: 25}}}]}]"), ""},
		"domain names":         {clusterPolicy("d", "tier: Admin, priority: 1, "+shopSubject+"egress: [{action: Accept, to: [{domainNames: [example.org]}]}]"), "domainNames peers are not supported [fault]"},
		"mode":                 {"---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: shop, name: p, annotations: {picket.dev/mode: Audit}}}\n", "it is enforced"},
	} {
		t.Run(name, func(t *testing.T) {
			if c.finding == "" {
				want(t, run(t, 0, read(t, shop)+c.more, "lint -f - --skip unprotected"), "0 findings.")
			} else {
				want(t, run(t, 1, read(t, shop)+c.more, "lint -f - --skip unprotected"), c.finding, "\n1 finding.")
			}
		})
	}
	want(t, run(t, 1, "", "lint -f "+shop), "Namespace edge: no policy selects the pods of gateway [unprotected]")
	want(t, run(t, 1, "", "lint -o json -n edge -f "+shop), `"check": "unprotected"`, "!prometheus")
	want(t, run(t, 2, "", "lint --skip typo -f "+shop), "not one of fault, no-dns")
}
