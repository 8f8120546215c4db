package e2e

import (
	"context"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

func onHostNetwork(spec *lab.PodSpec) { spec.HostNetwork = true }

func TestNodes(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/routed", "app=web")
	s.Pod(2, "shop/bridged", "app=web")
	s.Pod(1, "shop/exporter-1", "app=exporter", onHostNetwork)
	s.Pod(3, "shop/exporter-3", "app=exporter", onHostNetwork, withPort("stats", lab.TCP, 9100))
	fromOwnNode := flows{"node-1 routed TCP/80", "node-1 routed UDP/80", "node-1 routed SCTP/80", "node-1 routed ICMP",
		"node-2 bridged TCP/80", "node-2 bridged UDP/80", "node-2 bridged SCTP/80", "node-2 bridged ICMP"}
	toOwnNode := flows{"routed node-1 TCP/80", "routed node-1 UDP/80", "routed node-1 ICMP", "bridged node-2 TCP/80", "bridged node-2 SCTP/80"}
	const nodes = `[{ipBlock: {cidr: 172.30.0.0/24}}, {ipBlock: {cidr: "fd00:30::/64"}}]`
	s.table(
		behaviour{"only a pod's own node gets past a denial", one(denyAll), fromOwnNode, flows{"node-2 routed TCP/80", "node-1 bridged TCP/80"}},
		behaviour{"a rule that names the node does not narrow its access", one(ingressOf("web") + "[{from: " + nodes + ", ports: [{port: 443}]}]"),
			append(flows{"node-3 routed TCP/443"}, fromOwnNode...), flows{"node-3 routed TCP/80"}},
		behaviour{"an Admin Deny leaves the node's probes alone", map[string]string{"closed": `tier: Admin, priority: 1,
			subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: shop}}},
			ingress: [{action: Deny, from: [{namespaces: {}}]}], egress: [{action: Deny, to: [{nodes: {}}]}]`}, fromOwnNode, toOwnNode},
		behaviour{"egress rules cover the pod's own node", one(egressOf("web") + "[{to: " + nodes + ", ports: [{port: 443}]}]"),
			flows{"routed node-1 TCP/443", "bridged node-2 TCP/443"}, toOwnNode},
		behaviour{"a hostNetwork pod is no subject", one(denyAll),
			flows{"outside exporter-1 TCP/80", "exporter-1 outside TCP/80", "exporter-1 exporter-3 UDP/80", "exporter-1 routed TCP/80"},
			flows{"exporter-3 routed TCP/80"}},
		behaviour{"a hostNetwork pod is no selected peer",
			one("ingress: [{from: [{podSelector: {}}]}], egress: [{to: [{podSelector: {}}]}, {ports: [{port: stats}]}]"),
			flows{"routed bridged TCP/80"}, flows{"exporter-3 routed TCP/80", "routed exporter-1 TCP/80", "routed exporter-3 TCP/9100"}},
	)
}

// The cache listens on a link-local address of each node, and has conntrack skip its traffic.
func TestNodeLocalDNSNeedsABlock(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/routed", "app=web")
	s.Pod(2, "shop/bridged", "app=web")
	s.Pod(3, "kube-system/dns", "k8s-app=kube-dns")
	cache := netip.MustParseAddrPort("169.254.20.10:53")
	s.Services["cache"] = []netip.AddrPort{cache, {}}
	for _, node := range cluster.Nodes[:2] {
		lo := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}
		address := &netlink.Addr{IPNet: netlink.NewIPNet(cache.Addr().AsSlice()), Scope: unix.RT_SCOPE_HOST}
		s.Must(node.Do(func() error { return netlink.AddrAdd(lo, address) }))
		s.Cleanup(func() { s.Must(node.Do(func() error { return netlink.AddrDel(lo, address) })) })
	}
	queries := flows{"routed node-1 UDP/53 IPv4 via=cache", "routed node-1 TCP/53 IPv4 via=cache",
		"bridged node-2 UDP/53 IPv4 via=cache", "bridged node-2 TCP/53 IPv4 via=cache"}
	const ports = "ports: [{port: 53}, {port: 53, protocol: UDP}]"
	behaviours := []behaviour{
		{"a selector for the DNS pods misses the cache",
			one(egressOf("web") + "[{to: [{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: kube-dns}}}], " + ports + "}]"),
			flows{"routed dns UDP/53"}, queries},
		{"a block reaches it from an isolated pod", one(denyAll + ", egress: [{to: [{ipBlock: {cidr: 169.254.20.10/32}}], " + ports + "}]"),
			queries, flows{"routed dns UDP/53", "routed node-1 UDP/53"}},
	}
	s.run("tracked", func(s *scene) { s.table(behaviours...) })
	s.run("untracked", func(s *scene) {
		for _, node := range cluster.Nodes[:2] {
			_, err := node.Run(s.Context(), "nft", `table ip cache {
				chain queries { type filter hook prerouting priority raw; ip daddr 169.254.20.10 notrack; }
				chain answers { type filter hook output priority raw; ip saddr 169.254.20.10 notrack; }
			}`)
			s.Must(err)
			s.Cleanup(func() {
				_, err := node.Run(context.Background(), "nft", "delete table ip cache")
				s.Must(err)
			})
		}
		s.table(behaviours...)
	})
}
