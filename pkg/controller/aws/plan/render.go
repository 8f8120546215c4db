package plan

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/translate"
)

const (
	// What AWS's agent can hold.
	agentPorts    = 24
	agentPrefixes = 65536
	// maxParent leaves room in an object's name for a dash and a suffix.
	maxParent = 247
)

// entries is one direction of a group.
type entries map[netip.Prefix]ports

func (e entries) allow(prefix netip.Prefix, more ports) {
	if known := e[prefix]; known != nil {
		e[prefix] = known.with(more...)
	} else if len(more) > 0 {
		e[prefix] = more
	}
}

func (e entries) allowPod(pod *resolve.Pod, more ports) {
	for _, addr := range pod.Addrs {
		e.allow(host(addr), more)
	}
}

func host(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// group is what the objects with one policyRef.name should add up to.
type group struct {
	isolation       []networkingv1.PolicyType
	targets         map[awsv1alpha1.Target]struct{}
	ingress, egress entries
}

func newGroup(isolation ...networkingv1.PolicyType) *group {
	return &group{isolation, map[awsv1alpha1.Target]struct{}{}, entries{}, entries{}}
}

// addTarget lists a pod once for each family, since an agent serves only one.
func (g *group) addTarget(pod *resolve.Pod) {
	for _, addr := range pod.Addrs {
		target := awsv1alpha1.Target{PodIP: addr.String(), Name: pod.Name, Namespace: pod.Namespace}
		for i, hostAddr := range pod.HostAddrs {
			if i == 0 || hostAddr.Is4() == addr.Is4() {
				target.HostIP = hostAddr.String()
			}
		}
		g.targets[target] = struct{}{}
	}
}

// render returns a policy's groups by name, and what they cannot say.
func (p *Planner) render(policy *policy) (groups map[string]*group, lost []string) {
	source := policy.source
	if source.Audit {
		return nil, []string{"the format has no audit mode, so the policy is neither enforced nor audited"}
	}
	if source.Fault != "" {
		lost = append(lost, source.Fault)
	}
	main := newGroup()
	if source.Ingress != nil {
		main.isolation = append(main.isolation, networkingv1.PolicyTypeIngress)
	}
	if source.Egress != nil {
		main.isolation = append(main.isolation, networkingv1.PolicyTypeEgress)
	}
	for pod := range p.sets[policy.subject].members {
		main.addTarget(pod)
	}
	for name := range p.sets[policy.subject].splits {
		lost = append(lost, fmt.Sprintf("it selects only some of the pods named %s-*, and AWS's agent gives those on one node the same rules", name.Name))
	}
	groups = map[string]*group{p.parentName(policy.key): main}
	lost = slices.Concat(lost, p.renderIngress(policy, main, groups), p.renderEgress(policy, main))

	crowded, prefixes := false, 0
	for _, g := range groups {
		for _, side := range [...]entries{g.ingress, g.egress} {
			prefixes = max(prefixes, len(side))
			for _, ports := range side {
				crowded = crowded || len(ports) > agentPorts
			}
		}
	}
	if crowded {
		lost = append(lost, fmt.Sprintf("a peer has more than %d ports or ranges, and AWS's agent ignores the rest", agentPorts))
	}
	if prefixes > agentPrefixes {
		lost = append(lost, fmt.Sprintf("it has more than the %d prefixes that AWS's agent can hold", agentPrefixes))
	}
	return groups, lost
}

// parentName is the policy's name, unless that is too long or means something else.
func (p *Planner) parentName(key Key) string {
	if key.Kind != translate.KindNetworkPolicy || len(key.Name) > maxParent || p.foreign[named(key.Namespace, key.Name)] > 0 {
		return alias(key, "")
	}
	return key.Name
}

func alias(key Key, variant string) string {
	hash := sha256.Sum256(fmt.Append(nil, key, variant))
	return fmt.Sprintf("%s.%x", strings.TrimRight(fmt.Sprintf("%.200s", key.Name), ".-"), hash[:8])
}

func (p *Planner) allowPeers(side entries, r *rule, more ports) {
	if len(more) == 0 {
		return
	}
	for _, prefix := range r.prefixes {
		side.allow(prefix, more)
	}
	for _, id := range r.sets {
		for pod := range p.sets[id].members {
			side.allowPod(pod, more)
		}
	}
}

// renderIngress gives the main group what all targets allow. Targets on which a
// named port has a number of its own get that in a further group.
func (p *Planner) renderIngress(policy *policy, main *group, groups map[string]*group) (lost []string) {
	declared, common, lost := p.declaredPorts(policy)
	for i := range policy.ingress {
		r := &policy.ingress[i]
		p.allowPeers(main.ingress, r, r.ports.with(r.resolve(common)...))
	}
	for pod, own := range declared {
		if len(own) == len(common) {
			continue
		}
		name := alias(policy.key, fmt.Sprint(own))
		if groups[name] == nil {
			groups[name] = newGroup(networkingv1.PolicyTypeIngress)
			for i := range policy.ingress {
				p.allowPeers(groups[name].ingress, &policy.ingress[i], policy.ingress[i].resolve(own))
			}
		}
		groups[name].addTarget(pod)
	}
	return lost
}

// declaredPorts returns those of each target's named ports that the ingress
// rules may use, and those that all targets have.
func (p *Planner) declaredPorts(policy *policy) (declared map[*resolve.Pod][]v1alpha1.NamedPort, common []v1alpha1.NamedPort, lost []string) {
	if !slices.ContainsFunc(policy.ingress, func(r rule) bool { return len(r.names) > 0 }) {
		return nil, nil, nil
	}
	intersect := func(a, b []v1alpha1.NamedPort) []v1alpha1.NamedPort {
		return slices.DeleteFunc(slices.Clone(a), func(port v1alpha1.NamedPort) bool { return !slices.Contains(b, port) })
	}
	// Pods that share a stem get the ports that they agree on.
	families := map[string][]v1alpha1.NamedPort{}
	targets := p.sets[policy.subject].members
	for pod := range targets {
		own := slices.DeleteFunc(slices.Clone(pod.Ports), func(port v1alpha1.NamedPort) bool {
			return !slices.ContainsFunc(policy.ingress, func(r rule) bool { return r.asksFor(port) })
		})
		family := stem(pod.Name)
		if agreed, seen := families[family]; seen && !slices.Equal(agreed, own) {
			own = intersect(own, agreed)
			lost = append(lost, fmt.Sprintf("AWS's agent cannot tell the pods named %s-* apart, so a named port on which they differ stays closed", family))
		}
		families[family] = own
	}
	declared = make(map[*resolve.Pod][]v1alpha1.NamedPort, len(targets))
	for pod := range targets {
		own := families[stem(pod.Name)]
		if declared[pod] = own; len(declared) == 1 {
			common = own
		}
		common = intersect(common, own)
	}
	return declared, common, lost
}

func (p *Planner) renderEgress(policy *policy, main *group) (lost []string) {
	for i := range policy.egress {
		r := &policy.egress[i]
		if p.allowPeers(main.egress, r, r.ports); len(r.names) == 0 {
			continue
		}
		for _, id := range r.sets {
			for pod := range p.sets[id].members {
				main.egress.allowPod(pod, r.resolve(pod.Ports))
			}
		}
		if r.everyPod == "" {
			continue
		}
		for pod := range p.sets[r.everyPod].members {
			for _, addr := range pod.Addrs {
				if r.blocks.Contains(addr) {
					main.egress.allow(host(addr), r.resolve(pod.Ports))
				}
			}
		}
	}
	for service, reach := range policy.services {
		for _, entry := range reach.entries {
			main.egress.allow(entry.prefix, entry.ports)
		}
		if reach.partial {
			lost = append(lost, fmt.Sprintf("it allows only some backends of Service %s, so AWS's agent lets nothing through that port of its ClusterIP", service.name))
		}
	}
	return lost
}
