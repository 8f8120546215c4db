package compiler

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"

	"go4.org/netipx"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// stage orders policies before their priority does.
type stage int

const (
	stageHold stage = iota
	stageAdmin
	stageNamespace
	stageIsolation
	stageBaseline
)

var (
	stages  = map[v1alpha1.Tier]stage{v1alpha1.TierAdmin: stageAdmin, v1alpha1.TierNamespace: stageNamespace, v1alpha1.TierBaseline: stageBaseline}
	actions = map[v1alpha1.Action]table.Action{v1alpha1.ActionAccept: table.Accept, v1alpha1.ActionDeny: table.Deny, v1alpha1.ActionPass: table.Pass}
)

// policy is one version of a policy. Most never concern a local pod, so they
// are parsed only when they have to be.
type policy struct {
	spec *v1alpha1.Policy
	// id is never reused, and changes whenever the rules do.
	id    uint64
	stage stage

	subject *selection
	rules   *[2][]*rule
	// fault says why the rules are a stub's.
	fault error
	// heavy means that it was cut, or helped to crowd out one that was.
	heavy bool
}

// selection is a parsed v1alpha1.PodSelection. Nil selectors match everything.
type selection struct {
	scope
	pods labels.Selector
}

// scope is the part of a selection that chooses namespaces.
type scope struct {
	name     string
	selector labels.Selector
}

func (s scope) covers(namespace *namespace) bool {
	return (s.name == "" || s.name == namespace.name) &&
		(s.selector == nil || namespace.known() && s.selector.Matches(namespace.labels))
}

type rule struct {
	policy    *policy
	direction table.Direction
	index     int
	name      string
	action    table.Action

	allPeers bool
	pods     []podPeer
	ranges   []netipx.IPRange
	services []interval
	names    []portName
}

type podPeer struct {
	scope scope
	key   peerKey
}

type peerKey struct {
	scope string
	set   v1alpha1.SetID
}

// interval is half open.
type interval struct{ start, end table.Service }

// portName is a named port. An empty protocol stands for any.
type portName struct {
	name     string
	protocol corev1.Protocol
}

func ruleList(spec *v1alpha1.Policy, direction table.Direction) *v1alpha1.RuleList {
	if direction == table.Ingress {
		return spec.Ingress
	}
	return spec.Egress
}

func (p *policy) governs(direction table.Direction) bool { return ruleList(p.spec, direction) != nil }

// anyRestriction reports whether a rule that does not accept passes a test.
func (p *policy) anyRestriction(direction table.Direction, test func(*v1alpha1.Rule) bool) bool {
	if list := ruleList(p.spec, direction); list != nil {
		for i := range list.Rules {
			if list.Rules[i].Action != v1alpha1.ActionAccept && test(&list.Rules[i]) {
				return true
			}
		}
	}
	return false
}

// restricts reports whether the policy can deny its subjects anything.
func (p *policy) restricts(direction table.Direction) bool {
	return p.stage == stageNamespace && p.governs(direction) ||
		p.anyRestriction(direction, func(*v1alpha1.Rule) bool { return true })
}

// shunsPods reports whether being an unknown address, rather than a pod, could
// get a peer past the policy.
func (p *policy) shunsPods() bool {
	byPod := func(rule *v1alpha1.Rule) bool {
		for _, port := range rule.Ports {
			if port.Name != "" {
				return true
			}
		}
		return len(rule.Pods) > 0
	}
	return p.anyRestriction(table.Ingress, byPod) || p.anyRestriction(table.Egress, byPod)
}

func comparePolicies(a, b *policy) int {
	if order := cmp.Or(cmp.Compare(a.stage, b.stage), cmp.Compare(a.spec.Priority, b.spec.Priority)); order != 0 {
		return order
	}
	x, y := &a.spec.Source, &b.spec.Source
	return cmp.Or(cmp.Compare(x.Name, y.Name), cmp.Compare(x.Namespace, y.Namespace), cmp.Compare(x.Kind, y.Kind), cmp.Compare(a.id, b.id))
}

// selects reports whether a pod is a subject. A subject that cannot be read
// takes in every pod that it might have meant.
func (p *policy) selects(namespace *namespace, podLabels labels.Set) bool {
	if p.subject == nil {
		subject, err := parseSelection(&p.spec.Subject)
		if err != nil {
			subject = selection{scope: scope{name: p.spec.Subject.Namespace}}
			p.fail(fmt.Errorf("subject: %w", err))
		}
		p.subject = &subject
	}
	return p.subject.covers(namespace) && (p.subject.pods == nil || p.subject.pods.Matches(podLabels))
}

// parsed returns the rules of one direction.
func (p *policy) parsed(direction table.Direction) []*rule {
	if p.rules == nil {
		if err := p.parse(p.spec); err != nil {
			p.fail(err)
		}
	}
	return p.rules[direction]
}

// fail replaces the rules with ones that allow nothing.
func (p *policy) fail(fault error) {
	p.fault = fault
	_ = p.parse(p.spec.Stub(fault.Error())) // a stub has nothing to get wrong
}

func (p *policy) parse(spec *v1alpha1.Policy) error {
	p.rules = new([2][]*rule)
	for _, direction := range directions {
		list := ruleList(spec, direction)
		if list == nil {
			continue
		}
		for i := range list.Rules {
			parsed := &rule{policy: p, direction: direction, index: i}
			if err := parsed.parse(&list.Rules[i]); err != nil {
				return fmt.Errorf("%s rule %d: %w", direction, i, err)
			}
			p.rules[direction] = append(p.rules[direction], parsed)
		}
	}
	return nil
}

func (r *rule) parse(spec *v1alpha1.Rule) (err error) {
	r.name, r.action, r.allPeers = spec.Name, actions[spec.Action], spec.AllPeers
	if r.action == 0 {
		return fmt.Errorf("unknown action %q", spec.Action)
	}
	for i := range spec.Pods {
		peer := &spec.Pods[i]
		if peer.PodSelector != nil && peer.Set == "" {
			return errors.New("a peer has a pod selector and no set")
		}
		parsed := podPeer{scope{name: peer.Namespace}, peerKey{peer.Namespace, peer.Set}}
		if parsed.scope.selector, err = parseSelector(peer.NamespaceSelector); err != nil {
			return err
		}
		if parsed.scope.selector != nil {
			parsed.key.scope += "/" + parsed.scope.selector.String()
		}
		r.pods = append(r.pods, parsed)
	}
	if r.ranges, err = parseBlocks(spec.Blocks); err != nil {
		return err
	}
	if spec.AllPorts {
		r.services = []interval{{0, table.ServiceEnd}}
		return nil
	}
	named := map[portName]bool{}
	for _, port := range spec.Ports {
		switch base := table.ServiceOf(port.Protocol, 0); {
		case port.Name != "":
			if name := (portName{port.Name, port.Protocol}); !named[name] {
				named[name], r.names = true, append(r.names, name)
			}
		case base == 0 || port.First < 0 || port.First > port.Last || port.Last > math.MaxUint16:
			return fmt.Errorf("%q %d-%d is not a range of ports", port.Protocol, port.First, port.Last)
		default:
			r.services = append(r.services, interval{base + table.Service(port.First), base + table.Service(port.Last) + 1})
		}
	}
	return nil
}

func parseSelection(spec *v1alpha1.PodSelection) (selection, error) {
	namespaces, namespacesErr := parseSelector(spec.NamespaceSelector)
	pods, podsErr := parseSelector(spec.PodSelector)
	return selection{scope{spec.Namespace, namespaces}, pods}, errors.Join(namespacesErr, podsErr)
}

func parseSelector(spec *metav1.LabelSelector) (labels.Selector, error) {
	if spec == nil || len(spec.MatchLabels)+len(spec.MatchExpressions) == 0 {
		return nil, nil
	}
	return metav1.LabelSelectorAsSelector(spec)
}

// The tables keep IPv4 here, so no IPv6 block may cover it.
var mappedIPv4 = netip.MustParsePrefix("::ffff:0:0/96")

// parseBlocks returns the union of blocks, each less its own exceptions.
func parseBlocks(blocks []v1alpha1.Block) ([]netipx.IPRange, error) {
	var union netipx.IPSetBuilder
	for _, block := range blocks {
		var one netipx.IPSetBuilder
		prefix, err := netip.ParsePrefix(block.CIDR)
		if err != nil {
			return nil, err
		}
		one.AddPrefix(prefix.Masked())
		for _, text := range block.Except {
			hole, err := netip.ParsePrefix(text)
			if err != nil {
				return nil, err
			}
			one.RemovePrefix(hole.Masked())
		}
		set, err := one.IPSet()
		if err != nil {
			return nil, err
		}
		union.AddSet(set)
	}
	union.RemovePrefix(mappedIPv4)
	set, err := union.IPSet()
	return set.Ranges(), err
}
