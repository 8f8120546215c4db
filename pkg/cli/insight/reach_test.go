package insight

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
)

func TestMatrixFormats(t *testing.T) {
	want(t, run(t, 0, "", "matrix -f "+shop), "\nshop/api - - - - TCP/5432 - - TCP/443 -\n", "TCP/5432*", "* Only for some")
	want(t, run(t, 0, "", "matrix -o list -f "+shop), "\nedge/gateway outside/* all\n", "\nmonitoring/prometheus shop/db TCP/9187\n")
	want(t, run(t, 0, "", "matrix -o list -n edge -f "+shop), "\nedge/gateway shop/web TCP/8080\n", "\noutside edge/gateway all\n", "!shop/db")
	want(t, run(t, 0, "", "matrix -o list --by namespace -f "+shop), "\nmonitoring shop TCP/9090,TCP/9187*\n")
	text := run(t, 0, "", "matrix -o json -f "+shop)
	if !json.Valid([]byte(text)) {
		t.Errorf("not JSON:\n%s", text)
	}
	want(t, text, `{"from":"shop/backup","to":["shop/db"],"ports":"TCP/5432","partial":true}`, `"except":["203.0.113.128/25"]`)
}

func TestDiff(t *testing.T) {
	base := read(t, shop)
	documents := strings.Split(base, "---\n")
	withoutLastPolicy := strings.Join(documents[:len(documents)-1], "---\n")
	// It also lacks the policy that lets db admit api.
	withoutBackup := strings.Join(slices.DeleteFunc(slices.Clone(documents), func(document string) bool {
		return strings.Contains(document, "name: backup") || strings.Contains(document, "api, backup")
	}), "---\n")
	deployment := func(name, labels string) string {
		return "---\n{apiVersion: apps/v1, kind: Deployment, metadata: {namespace: shop, name: " + name + "}, spec: {template: {metadata: {labels: {" + labels + "}}}}}\n"
	}
	open := policy("open", "podSelector: {matchLabels: {app: db}}, ingress: [{ports: [{port: 22}]}]")
	dump := func(pods string) string {
		return pods + pod("shop", "db", "app: db", "10.244.1.1") + policy("db", "podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: api}}}]}]")
	}
	running := dump(pod("shop", "api-abc-1", "app: api", "10.244.1.2") + pod("shop", "api-abc-2", "app: api", "10.244.1.3"))
	for name, c := range map[string]struct {
		base, change, args string
		status             int
		want               []string
	}{
		"the same":          {base, base, "", 0, []string{"No connection opens or closes."}},
		"one policy":        {base, open, "", 1, []string{"opens outside shop/db TCP/22 ingress: NetworkPolicy shop/open ingress[0]", "!deleted"}},
		"only closings":     {base, open, "--fail-on closed", 0, []string{"closes 0 connections and opens 7."}},
		"a revision":        {base, withoutLastPolicy, "", 1, []string{"closes shop/backup shop/db TCP/5432*", "Counted as deleted: NetworkPolicy shop/backup"}},
		"one workload less": {base, withoutBackup, "", 1, []string{"closes shop/api shop/db TCP/5432 ingress: no rule", "shop/backup shop/db TCP/5432* the workload is gone", "and opens 0."}},
		"told to keep":      {base, withoutLastPolicy, "--prune=false", 0, nil},
		"told to prune":     {base, open, "--prune", 1, []string{"Counted as deleted: ClusterNetworkPolicy platform"}},
		"audit":             {base, audited(open), "", 0, nil},
		"audit enforced":    {base, audited(open), "--enforce-audit", 1, []string{"opens outside shop/db TCP/22"}},
		"new workload":      {base, deployment("worker", "app: api"), "", 1, []string{"opens shop/worker shop/db TCP/5432 new workload"}},
		"relabelled":        {running, deployment("api", "app: rest"), "", 1, []string{"closes shop/api shop/db all ingress: no rule allows it"}},
		"a rollout":         {running, dump(pod("shop", "api-def-1", "app: api", "10.244.1.7")), "", 0, nil},
		"JSON":              {base, open, "-o json --by namespace", 1, []string{`"closed": [` + "\n ]", `{"from":"edge","to":["shop"],"ports":"TCP/22","partial":true,"reason":`}},
		"no workloads":      {open, open, "", 2, []string{"no pod or workload"}},
	} {
		t.Run(name, func(t *testing.T) {
			want(t, run(t, c.status, c.change, "diff -f - --base "+write(t, t.TempDir(), "base.yaml", c.base)+" "+c.args), c.want...)
		})
	}
}
