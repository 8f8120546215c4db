package lint

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"sort"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/insight/reach"
	"picket.dev/picket/pkg/portset"
	"picket.dev/picket/pkg/printable"
)

// nodeLocalDNS is where NodeLocal DNSCache listens by convention.
var nodeLocalDNS = netip.MustParseAddr("169.254.20.10")

func (l *linter) dns() {
	servers := l.DNS()
	reaches := func(pod *model.Pod) bool {
		rules := l.Rules(pod, table.Egress, true)
		allows := func(end model.End, port uint16) bool {
			return rules.Against(l.Peer(end)).Allowed.Has(table.ServiceOf(corev1.ProtocolUDP, port))
		}
		// A block that merely includes the cache's address was not written for it.
		return allows(model.End{Addr: nodeLocalDNS}, 53) && !allows(model.End{Addr: netip.MustParseAddr("169.253.0.1")}, 53) ||
			slices.ContainsFunc(servers, func(server model.Backend) bool {
				return slices.ContainsFunc([]model.Family{model.IPv4, model.IPv6}, func(family model.Family) bool {
					end, ok := l.End(server.Pod, family)
					return ok && (family == model.IPv4 || len(server.Pod.Addrs) > 0) && allows(end, server.Port)
				})
			})
	}
	known := map[string]bool{"": true}
	l.reportPods(NoDNS, func(pod *model.Pod) bool {
		if policy := pod.Object.Spec.DNSPolicy; policy == corev1.DNSDefault || policy == corev1.DNSNone || pod.Workload == servers[0].Pod.Workload {
			return false
		}
		key := l.Profile(pod, table.Egress, true).Key()
		if _, ok := known[key]; !ok {
			known[key] = reaches(pod)
		}
		return !known[key]
	}, "the egress rules of %s do not allow the cluster's DNS on UDP/53, so no name will resolve")
}

func (l *linter) clusterIPs() {
	services := map[netip.Addr]*corev1.Service{}
	for _, service := range l.Services {
		for _, addr := range model.ClusterIPs(service) {
			services[addr] = service
		}
	}
	var backends []netip.Addr
	for _, w := range l.Workloads {
		for _, pod := range w.Pods {
			backends = append(backends, pod.Addrs...)
			// That cache answers at the DNS Service's address, untranslated.
			if pod.Labels["k8s-app"] == "node-local-dns" {
				maps.DeleteFunc(services, func(_ netip.Addr, service *corev1.Service) bool { return service.Name == "kube-dns" })
			}
		}
	}
	slices.SortFunc(backends, netip.Addr.Compare)
	addrs := slices.SortedFunc(maps.Keys(services), netip.Addr.Compare)
	firstIn := func(sorted []netip.Addr, prefix netip.Prefix) (netip.Addr, bool) {
		at := sort.Search(len(sorted), func(i int) bool { return !sorted[i].Less(prefix.Addr()) })
		if at == len(sorted) {
			return netip.Addr{}, false
		}
		return sorted[at], prefix.Contains(sorted[at])
	}
	l.eachRule(func(policy *v1alpha1.Policy, _ table.Direction, name string, rule *v1alpha1.Rule) {
		for _, block := range rule.Blocks {
			prefix, err := netip.ParsePrefix(block.CIDR)
			// No range of Services is wider, and one that holds pods has another purpose.
			if _, holdsPods := firstIn(backends, prefix); err != nil || prefix.Bits() < 12 || holdsPods {
				continue
			}
			if addr, ok := firstIn(addrs, prefix); ok {
				l.report(ClusterIP, policy, "%s names %s, the ClusterIP of Service %s, in %s; policies see only its backends, so name those",
					name, addr, printable.Name(services[addr].Namespace, services[addr].Name), block.CIDR)
			}
		}
	})
}

// shadows finds the cluster rules that match connections of today's pods, and
// come first in their tier for none of them.
func (l *linter) shadows() {
	if l.Namespace != "" || len(l.ClusterPolicies) == 0 {
		return
	}
	type suspect struct {
		policy *v1alpha1.Policy
		name   string
		behind map[string]bool
	}
	effective, suspects := map[*v1alpha1.Rule]bool{}, map[*v1alpha1.Rule]*suspect{}
	inDoubt := func(pod *model.Pod, direction table.Direction) bool {
		return slices.ContainsFunc(l.PoliciesOf(pod), func(policy *v1alpha1.Policy) bool {
			rules := model.RulesOf(policy, direction)
			for i := range rules {
				if policy.Tier != v1alpha1.TierNamespace && !effective[&rules[i]] {
					return true
				}
			}
			return false
		})
	}
	// A rule in audit mode hides nothing yet, and would once it is enforced.
	reach.EachCase(reach.State{Model: l.Model, Audit: true}, inDoubt, func(rules *model.Rules, peers []compiler.Peer) {
		spans := make([][]table.Span, len(peers))
		for i, peer := range peers {
			spans[i] = rules.SpansOf(rules.Lookup(peer))
			for _, span := range spans[i] {
				if portset.Range(span.Start, span.End) != portset.None {
					effective[rules.Spec(span.Admin.Rule())], effective[rules.Spec(span.Lower.Rule())] = true, true
				}
			}
		}
		for id := 1; id < rules.Len(); id++ {
			rule, decider := rules.Spec(id), rules.Decider(id)
			if rule == nil || effective[rule] || decider.Policy.Tier == v1alpha1.TierNamespace {
				continue
			}
			for i, peer := range peers {
				if !rules.MatchesPeer(id, peer) {
					continue
				}
				ports := rules.PortsOf(id, peer)
				for _, span := range spans[i] {
					if ports.And(portset.Range(span.Start, span.End)) == portset.None {
						continue
					}
					first := span.Lower
					if decider.Policy.Tier == v1alpha1.TierAdmin {
						first = span.Admin
					}
					if suspects[rule] == nil {
						suspects[rule] = &suspect{decider.Policy, flowlog.RuleName(rules.Direction.String(), decider.Index, decider.Name), map[string]bool{}}
					}
					suspects[rule].behind[flowlog.Decide(rules.Decider(first.Rule()), false, nil).Why(rules.Direction.String())] = true
				}
			}
		}
	})
	maps.DeleteFunc(suspects, func(rule *v1alpha1.Rule, _ *suspect) bool { return effective[rule] })
	for _, s := range slices.SortedFunc(maps.Values(suspects), func(a, b *suspect) int {
		return cmp.Or(cmp.Compare(len(a.name), len(b.name)), strings.Compare(a.name, b.name))
	}) {
		l.report(Shadowed, s.policy, "%s never takes effect: all that it matches is matched first by %s", s.name, printable.Some(slices.Sorted(maps.Keys(s.behind)), 2))
	}
}
