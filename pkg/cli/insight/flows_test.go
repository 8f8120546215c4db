package insight

import (
	"encoding/json"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"picket.dev/picket/pkg/flowlog"
)

// record reads "VERDICT DIRECTION FROM TO PROTOCOL/PORT", where an end is NAMESPACE/POD or an address.
func record(text string) flowlog.Record {
	words := strings.Fields(text)
	end := func(word string) flowlog.End {
		if namespace, pod, ok := strings.Cut(word, "/"); ok {
			return flowlog.End{Namespace: namespace, Pod: pod, IP: netip.MustParseAddr("10.244.9.9")}
		}
		return flowlog.End{IP: netip.MustParseAddr(word)}
	}
	flow := &flowlog.Flow{Direction: words[1], Source: end(words[2]), Destination: end(words[3])}
	protocol, port, _ := strings.Cut(words[4], "/")
	number, _ := strconv.Atoi(port)
	flow.Protocol, flow.Source.Port, flow.Destination.Port = protocol, 40000, uint16(number)
	flow.Verdict = flowlog.Verdict(words[0])
	policies := []flowlog.Policy{{Kind: "NetworkPolicy", Namespace: "shop", Name: "closed"}}
	switch flow.Verdict {
	case flowlog.WouldDeny:
		flow.Verdict, flow.Audit = flowlog.Allowed, &flowlog.Decision{Verdict: flowlog.Denied, Policies: policies}
	case flowlog.Denied:
		flow.Policies = policies
	}
	return flowlog.Record{Time: time.Unix(1e9, 0), Node: "node-1", Flow: flow}
}

func lines(t *testing.T, records ...flowlog.Record) string {
	var text strings.Builder
	for _, r := range records {
		text.WriteString("I0101 00:00:00.000000 1 agent.go:1] \"A log line\" x={}\n[pod/picket-agent-x/agent] ")
		if err := json.NewEncoder(&text).Encode(r); err != nil {
			t.Fatal(err)
		}
	}
	return text.String()
}

func TestFlowFilters(t *testing.T) {
	records := []flowlog.Record{
		record("denied ingress shop/web-abc-1 shop/db-0 TCP/1"),
		record("would-deny egress shop/webhook 192.0.2.1 TCP/1"),
		record("allowed ingress 192.0.2.1 edge/web TCP/1"),
	}
	for _, c := range []struct {
		filter        flowFilter
		verdict, want string
	}{
		{flowFilter{}, "", "012"},
		{flowFilter{namespace: "edge"}, "", "2"},
		{flowFilter{pod: "web"}, "", "02"},
		{flowFilter{pod: "shop/web"}, "", "0"},
		{flowFilter{pod: "192.0.2.1"}, "", "12"},
		{flowFilter{policy: "shop/closed"}, "", "01"},
		{flowFilter{policy: "edge/closed"}, "", ""},
		{flowFilter{}, "Denied", "0"},
		{flowFilter{}, "audit allowed", "12"},
		{flowFilter{namespace: "shop"}, "allowed", ""},
	} {
		if err := c.filter.setVerdicts(strings.Fields(c.verdict)); err != nil {
			t.Fatal(err)
		}
		got := ""
		for i, r := range records {
			if c.filter.matches(r) {
				got += strconv.Itoa(i)
			}
		}
		if got != c.want {
			t.Errorf("%+v matches %q, want %q", c.filter, got, c.want)
		}
	}
}

func TestSuggestionsAllowWhatWasRecordedAndNoMore(t *testing.T) {
	dir := t.TempDir()
	pods := write(t, dir, "pods.yaml", pod("shop", "web-abc-1", "app: web, version: v1", "10.244.1.1")+
		strings.Replace(pod("shop", "api-abc-1", "app: api", "10.244.1.2"), "spec: {", "spec: {containers: [{ports: [{containerPort: 9000}]}], ", 1)+
		pod("shop", "debug", "app: web, version: v1, debug: 'yes'", "10.244.1.3")+
		pod("kube-system", "dns-abc-1", "k8s-app: kube-dns", "10.244.1.4")+
		audited(policy("allow-web", "policyTypes: [Ingress, Egress]")))
	reply := record("would-deny egress shop/api-abc-1 shop/web-abc-1 TCP/41234")
	reply.Source.Port = 9000
	flows := lines(t,
		record("would-deny ingress 192.0.2.7 shop/web-abc-1 TCP/8080"),
		record("would-deny egress shop/web-old-7 shop/api-abc-1 TCP/9000"),
		record("allowed egress 10.244.1.1 kube-system/dns-abc-1 UDP/53"),
		record("denied ingress shop/debug shop/api-abc-1 TCP/22"),
		record("would-deny egress shop/web-abc-1 shop/api-abc-1 ICMP"),
		record("would-deny egress shop/vanished shop/api-abc-1 TCP/1"),
		record("allowed egress edge/a edge/b TCP/1"),
		reply, flowlog.Record{Node: "node-1", LeftOut: 7},
	)
	output := run(t, 0, flows, "suggest -n shop --flows - -f "+pods)
	want(t, output, "name: allow-web-2", "# From shop/web on TCP/9000", "ICMP from shop/web to shop/api is left out", "the flows of shop/vanished are left out",
		"look like replies", "left 7 records out", "Left out: 1 record of a drop")
	policies, _, _ := strings.Cut(output, "Warning:")
	suggested := write(t, dir, "suggested.yaml", policies)
	const expected = "FROM TO PORTS\nshop/web kube-system/dns TCP/53,UDP/53\nshop/web shop/api TCP/9000\n192.0.2.7/32 shop/web TCP/8080\n"
	if got := spaces.ReplaceAllString(run(t, 0, "", "matrix -n shop -o list -f "+dir), " "); got != expected {
		t.Errorf("the suggestions allow\n%s\nwant\n%s\n%s", got, expected, policies)
	}

	// What the first round allows is no finding in the second, which must not undo it.
	second := run(t, 0, lines(t, record("would-deny ingress 192.0.2.8 shop/api-abc-1 TCP/9000")), "suggest -n shop --flows - -f "+pods+","+suggested)
	want(t, run(t, 1, second, "diff -f - --base "+dir), "opens 192.0.2.8/32 shop/api TCP/9000", "closes 0 connections and opens 1.")

	want(t, run(t, 0, flows, "suggest -n shop --include-denied --flows - -f "+pods), "# From shop/debug on TCP/22")
	want(t, run(t, 2, flows, "suggest -n kube-system --flows "+pods+" -f "+pods), "holds no flow records")
	want(t, run(t, 2, "", "suggest -n shop --flows - -f "+pods), `no flows of the namespace "shop" were recorded`)
}

func TestSuggestLeavesAnUnrecordedDirectionOpen(t *testing.T) {
	pods := write(t, t.TempDir(), "pods.yaml", pod("shop", "web", "app: web", "10.244.1.1")+pod("shop", "api", "app: api", "10.244.1.2")+audited(policy("trial", "")))
	want(t, run(t, 0, lines(t, record("would-deny ingress shop/web shop/api TCP/80")), "suggest -n shop --flows - -f "+pods), "egress is left open", "- Ingress", "!- Egress")
}
