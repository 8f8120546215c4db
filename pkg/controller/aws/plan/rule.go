package plan

import (
	"cmp"
	"math"
	"net/netip"
	"slices"

	"go4.org/netipx"
	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// ports is sorted ranges that do not touch. It is shared, and never changes.
type ports []v1alpha1.Port

// allTraffic is the one range that has no protocol.
var allTraffic = ports{{Last: math.MaxUint16}}

func (p ports) isAll() bool { return len(p) > 0 && p[0].Protocol == "" }

func (p ports) has(protocol corev1.Protocol, port int32) bool {
	return p.isAll() || slices.ContainsFunc(p, func(r v1alpha1.Port) bool { return r.Protocol == protocol && r.First <= port && port <= r.Last })
}

// with returns the union of p and any ranges.
func (p ports) with(more ...v1alpha1.Port) ports {
	if len(more) == 0 || slices.Equal(p, more) {
		return p
	}
	all := slices.Concat(p, more)
	slices.SortFunc(all, func(a, b v1alpha1.Port) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.First, b.First))
	})
	if all.isAll() {
		return allTraffic
	}
	merged := all[:1]
	for _, next := range all[1:] {
		if last := &merged[len(merged)-1]; last.Protocol == next.Protocol && next.First <= last.Last+1 {
			last.Last = max(last.Last, next.Last)
		} else {
			merged = append(merged, next)
		}
	}
	return merged
}

func onePort(protocol corev1.Protocol, port int32) v1alpha1.Port {
	return v1alpha1.Port{Protocol: protocol, First: port, Last: port}
}

type rule struct {
	sets []v1alpha1.SetID
	// blocks have their exceptions subtracted. AWS's agent would apply those to
	// all of a pod's rules, not to their own block alone.
	blocks   *netipx.IPSet
	prefixes []netip.Prefix
	// everyPod is set where names are resolved on the pods that the blocks cover.
	everyPod v1alpha1.SetID
	ports    ports
	names    []v1alpha1.Port
}

var anywhere = []v1alpha1.Block{{CIDR: "0.0.0.0/0"}, {CIDR: "::/0"}}

func (p *policy) rules(list *v1alpha1.RuleList, egress bool) (rules []rule) {
	if list == nil {
		return nil
	}
	for _, source := range list.Rules {
		var r rule
		for _, peer := range source.Pods {
			r.sets = append(r.sets, p.hold(peer.PodSelection))
		}
		if source.AllPeers {
			source.Blocks = anywhere
		}
		r.blocks = addressesOf(source.Blocks)
		r.prefixes = r.blocks.Prefixes()

		var numbers []v1alpha1.Port
		for _, port := range source.Ports {
			if port.Name != "" {
				r.names = append(r.names, port)
			} else {
				numbers = append(numbers, port)
			}
		}
		if r.ports = r.ports.with(numbers...); source.AllPorts {
			r.ports = allTraffic
		}
		if egress && len(r.names) > 0 && len(r.prefixes) > 0 {
			r.everyPod = p.hold(v1alpha1.PodSelection{})
		}
		rules = append(rules, r)
	}
	return rules
}

// addressesOf takes translated blocks, which are valid.
func addressesOf(blocks []v1alpha1.Block) *netipx.IPSet {
	var all netipx.IPSetBuilder
	for _, block := range blocks {
		var one netipx.IPSetBuilder
		one.AddPrefix(netip.MustParsePrefix(block.CIDR))
		for _, hole := range block.Except {
			one.RemovePrefix(netip.MustParsePrefix(hole))
		}
		set, _ := one.IPSet()
		all.AddSet(set)
	}
	set, _ := all.IPSet()
	return set
}

func (r *rule) asksFor(port v1alpha1.NamedPort) bool {
	return slices.ContainsFunc(r.names, func(name v1alpha1.Port) bool { return name.Name == port.Name && name.Protocol == port.Protocol })
}

// resolve returns the numbers of the rule's named ports on a destination.
func (r *rule) resolve(declared []v1alpha1.NamedPort) (numbers ports) {
	for _, port := range declared {
		if r.asksFor(port) {
			numbers = numbers.with(onePort(port.Protocol, port.Port))
		}
	}
	return numbers
}
