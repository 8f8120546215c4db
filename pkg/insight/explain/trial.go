package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/portset"
	"picket.dev/picket/pkg/printable"
)

// trial is one direction of one connection. The compiled rules say whether
// something matches. This file only finds the words for why not.
type trial struct {
	*explainer
	direction      table.Direction
	subject, other end
	service        table.Service

	rules *model.Rules
	peer  compiler.Peer
	// span holds the first matches.
	span table.Span
}

// Tier is what one tier did.
type Tier struct {
	Tier   v1alpha1.Tier `json:"tier"`
	Result string        `json:"result"`
}

func (t *trial) ruleName(decider compiler.Decider) string {
	return flowlog.Decide(decider, false, nil).Why(t.direction.String())
}

// governing returns the policies that select the pod and count in this direction.
func (t *trial) governing() []*v1alpha1.Policy {
	return slices.DeleteFunc(slices.Clone(t.PoliciesOf(t.subject.Pod)), func(policy *v1alpha1.Policy) bool {
		return model.ListOf(policy, t.direction) == nil || policy.Audit && !t.Audit
	})
}

func (t *trial) tiers(decision flowlog.Decision) (tiers []Tier) {
	verbs := map[v1alpha1.Action]string{v1alpha1.ActionAccept: "allowed by ", v1alpha1.ActionDeny: "denied by ", v1alpha1.ActionPass: "passed on by "}
	decided := false
	for _, tier := range []v1alpha1.Tier{v1alpha1.TierAdmin, v1alpha1.TierNamespace, v1alpha1.TierBaseline} {
		id := t.span.Lower.Rule()
		if tier == v1alpha1.TierAdmin {
			id = t.span.Admin.Rule()
		}
		var names []string
		for _, policy := range t.governing() {
			if policy.Tier == tier {
				names = append(names, printable.Text(policy.Source.Name))
			}
		}
		result := "no policy selects the pod"
		switch decider := t.rules.Decider(id); {
		case decided:
			result = "not reached"
		case decider.Cause == compiler.CauseIsolation && tier == v1alpha1.TierNamespace:
			result, decided = decision.Why(t.direction.String()), true
		case decider.Cause == compiler.CauseRule && decider.Policy.Tier == tier:
			action := t.rules.Spec(id).Action
			result, decided = verbs[action]+t.ruleName(decider), action != v1alpha1.ActionPass
		case len(names) > 0:
			result = "no rule matches in " + printable.Some(names, 3)
		}
		tiers = append(tiers, Tier{tier, result})
	}
	return tiers
}

func (t *trial) noteDoubts() {
	for _, policy := range t.governing() {
		if policy.Fault != "" {
			t.note("%s has a fault: %s.", flowlog.PolicyOf(policy), printable.Text(policy.Fault))
		}
	}
	narrow := func(block v1alpha1.Block) bool { return len(block.Except) > 0 || !strings.HasSuffix(block.CIDR, "/0") }
	for id := 1; t.other.assumed && id < t.rules.Len() && (t.span.Match() == 0 || id <= t.span.Match().Rule()); id++ {
		if rule := t.rules.Spec(id); rule != nil && slices.ContainsFunc(rule.Blocks, narrow) && t.rules.PortsOf(id, t.peer).Has(t.service) {
			t.note("The verdict can depend on the address of %s, which has none yet: %s stood in (--assume-pod-ip).", t.other.name, t.other.Addr)
		}
	}
}

// Miss is an allowing rule that almost matched.
type Miss struct {
	Policy flowlog.Policy `json:"policy"`
	Rule   int            `json:"rule"`
	// Reasons has one entry for each label, address or port that is in the way.
	Reasons []string `json:"reasons"`

	name string
	// distance ranks misses.
	distance int
}

// What adds to a Miss's distance, besides one for each reason.
const (
	// otherKind: the rule is about pods and the peer is an address, or the reverse.
	otherKind = 2
	// unrelated: neither the peer nor the port matches.
	unrelated = 100
)

func (t *trial) nearestMiss() (nearest *Miss) {
	consider := func(rules *model.Rules, id int, reasons []string) {
		rule, decider := rules.Spec(id), rules.Decider(id)
		if rule == nil || rule.Action != v1alpha1.ActionAccept {
			return
		}
		// Compiling may have tagged the peer with further sets.
		peer := t.Peer(t.other.End)
		peerMatches, ports := rules.MatchesPeer(id, peer), rules.PortsOf(id, peer)
		if !peerMatches {
			reasons = append(reasons, t.peerReasons(rule)...)
		}
		if !ports.Has(t.service) {
			reasons = append(reasons, t.portReason(rule, ports))
		}
		distance := len(reasons)
		if !peerMatches && (t.other.Pod == nil && len(rule.Blocks) == 0 || t.other.Pod != nil && len(rule.Pods) == 0) {
			distance += otherKind
		}
		if !peerMatches && !ports.Has(t.service) {
			distance += unrelated
		}
		// A rule that denies is explanation enough, unless another came close.
		if (distance < unrelated || t.rules.Spec(t.span.Match().Rule()) == nil) && (nearest == nil || distance < nearest.distance) {
			nearest = &Miss{flowlog.PolicyOf(decider.Policy), decider.Index, reasons, t.ruleName(decider), distance}
		}
	}
	// Only a rule before the one that denied could have helped, and none that a Pass skipped.
	for id := 1; id < t.span.Match().Rule(); id++ {
		if policy := t.rules.Decider(id).Policy; t.span.Admin == 0 || id < t.span.Admin.Rule() || policy.Tier != v1alpha1.TierAdmin {
			consider(t.rules, id, nil)
		}
	}
	if t.span.Admin.Denies() {
		return nearest
	}

	// The rule may be right, and its policy select other pods.
	pod := t.subject.Pod
	for _, policy := range t.Resolved {
		if nearest != nil && nearest.distance == 1 {
			break
		}
		if policy.Source.Namespace != pod.Workload.Namespace || policy.Audit && !t.Audit {
			continue
		}
		unmet := unmet(model.Selector(policy.Subject.PodSelector), pod.Labels, "its podSelector wants", t.subject.name)
		if len(unmet) != 1 || !slices.ContainsFunc(model.RulesOf(policy, t.direction), func(rule v1alpha1.Rule) bool { return len(t.peerReasons(&rule)) == 0 }) {
			continue
		}
		rules := t.Suppose(pod, t.direction, policy)
		if ruling := rules.Against(t.Peer(t.other.End)).At(t.service); !ruling.Match.Denies() {
			consider(rules, ruling.Match.Rule(), unmet)
		}
	}
	return nearest
}

// unmet words the requirements that some labels fail.
func unmet(selector labels.Selector, set labels.Set, wants, holder string) (reasons []string) {
	requirements, _ := selector.Requirements()
	for _, requirement := range requirements {
		if requirement.Matches(set) {
			continue
		}
		has := "has no label " + requirement.Key()
		if value, ok := set[requirement.Key()]; ok {
			has = "has " + printable.Text(requirement.Key()+"="+value)
		}
		reasons = append(reasons, fmt.Sprintf("%s %s, but %s %s", wants, requirement.String(), holder, has))
	}
	return reasons
}

// peerReasons words what keeps the other end from the nearest of a rule's peers.
func (t *trial) peerReasons(rule *v1alpha1.Rule) []string {
	if rule.AllPeers {
		return nil
	}
	var options [][]string
	if pod := t.other.Pod; pod != nil {
		for _, peer := range rule.Pods {
			namespace := pod.Workload.Namespace
			reasons := unmet(model.Selector(peer.NamespaceSelector), t.NamespaceLabels(namespace), "it wants a namespace with", printable.Text(namespace))
			if peer.Namespace != "" && peer.Namespace != namespace {
				reasons = append(reasons, fmt.Sprintf("it looks only in the namespace %s, but %s is in %s", printable.Text(peer.Namespace), t.other.name, printable.Text(namespace)))
			}
			options = append(options, append(reasons, unmet(model.Selector(peer.PodSelector), pod.Labels, "it wants pods with", t.other.name)...))
		}
	}
	if len(rule.Blocks) > 0 {
		options = append(options, blockReasons(rule.Blocks, t.other.Addr))
	}
	switch {
	case len(options) > 0:
		return slices.MinFunc(options, func(a, b []string) int { return cmp.Compare(len(a), len(b)) })
	case len(rule.Pods) > 0:
		return []string{fmt.Sprintf("it selects pods, and %s is on no pod's network: that takes an ipBlock", t.other.name)}
	}
	return []string{"it has no peer that can match"}
}

func blockReasons(blocks []v1alpha1.Block, addr netip.Addr) []string {
	holds := func(cidr string) bool {
		prefix, err := netip.ParsePrefix(cidr)
		return err == nil && prefix.Contains(addr)
	}
	var cidrs []string
	var excepted string
	for _, block := range blocks {
		if cidrs = append(cidrs, block.CIDR); !holds(block.CIDR) {
			continue
		}
		at := slices.IndexFunc(block.Except, holds)
		if at < 0 {
			return nil
		}
		excepted = fmt.Sprintf("%s is in %s, but also in its exception %s", addr, block.CIDR, block.Except[at])
	}
	return []string{cmp.Or(excepted, fmt.Sprintf("%s is not in %s", addr, printable.Some(cidrs, 3)))}
}

func (t *trial) portReason(rule *v1alpha1.Rule, resolved portset.Set) string {
	server := t.other
	if t.direction == table.Ingress {
		server = t.subject
	}
	var allows []string
	if resolved != portset.None {
		allows = append(allows, "it allows "+resolved.String()+", not "+portName(t.service.Split()))
	}
	for _, port := range rule.Ports {
		if port.Name != "" && (server.Pod == nil || server.Pod.PortNamed(port.Name, port.Protocol) == 0) {
			allows = append(allows, fmt.Sprintf("%s has no %s named %q", server.name, strings.TrimSpace(string(port.Protocol)+" port"), port.Name))
		}
	}
	return cmp.Or(strings.Join(allows, "; "), "it has no port that can match")
}
