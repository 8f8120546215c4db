package compiler

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Local is one interface of a pod on this node.
type Local struct {
	Namespace, Name string
	// ID is empty while the Pod object is unknown. Every policy that could
	// select the pod then isolates it.
	ID     v1alpha1.PodID
	Labels labels.Set
	Ports  []v1alpha1.NamedPort

	// Addresses are those that the cluster knows the pod by. No two Locals may
	// share one.
	Addresses []netip.Addr
	// Aliases are further addresses that only this node knows, such as
	// link-local ones.
	Aliases []netip.Addr

	// Device is the index of the node's end of the veth, or 0. No two Locals may
	// share one.
	Device   int
	MAC      [6]byte
	Bridged  bool
	Forwards bool

	// Started means that the pod may be running. Until then nothing can leak
	// from it, so it needs no hold.
	Started bool
	// Departed means that the Pod is deleted or finished. Other nodes may forget
	// it before this one sees it withdrawn, so it counts as unpublished already.
	Departed bool
}

// local is a Local and what follows from it.
type local struct {
	Local
	number uint32

	// subjectOf lists the policies that select the pod, or may, in order. It is
	// nil when it has to be worked out again.
	subjectOf []*policy
	publication

	enforced, audited [2]*profile
	// profiled is false until the pod first has its profiles.
	profiled bool
	// deviceIn is the table that has the device as it is now.
	deviceIn *table.Hash
}

// profile is the rules of some local pods in one direction. Nil has none.
type profile struct {
	key       string
	direction table.Direction
	policies  []*policy
	// ports are the subject's named ports that its ingress rules use.
	ports []v1alpha1.NamedPort
}

func sameProfile(a, b *profile) bool { return a == b || a != nil && b != nil && a.key == b.key }

var (
	directions = [2]table.Direction{table.Ingress, table.Egress}
	denyAll    = &v1alpha1.RuleList{Rules: []v1alpha1.Rule{{Action: v1alpha1.ActionDeny, AllPeers: true, AllPorts: true}}}
)

func (c *Compiler) builtIn(stage stage, rules *v1alpha1.RuleList) *policy {
	return &policy{id: c.nextPolicyID(), stage: stage, spec: &v1alpha1.Policy{Ingress: rules, Egress: rules}}
}

func (c *Compiler) enforces(p *policy) bool { return !p.spec.Audit && !c.options.Audit }

func everyPolicy(*policy) bool { return true }

// match finds the policies that select a pod.
func (c *Compiler) match(l *local) {
	namespace := c.view(l.Namespace)
	l.subjectOf = []*policy{}
	for _, name := range []string{"", l.Namespace} {
		for p := range c.policiesIn[name] {
			if c.undecidable(l, p) || p.selects(namespace, l.Labels) {
				l.subjectOf = append(l.subjectOf, p)
			}
		}
	}
	slices.SortFunc(l.subjectOf, comparePolicies)
}

// undecidable reports whether a pod, or its namespace, is too unknown to tell
// if a policy selects it.
func (c *Compiler) undecidable(l *local, p *policy) bool {
	return l.ID == "" || p.spec.Subject.NamespaceSelector != nil && !c.view(l.Namespace).known()
}

// profileOf returns a pod's rules in one direction, among the chosen policies.
func (c *Compiler) profileOf(l *local, direction table.Direction, chosen func(*policy) bool) *profile {
	var policies []*policy
	isolated, sealed := false, false
	for _, p := range l.subjectOf {
		switch {
		case !chosen(p) || !p.governs(direction) || isolated && p.stage == stageBaseline:
		case c.undecidable(l, p):
			// Such a policy allows nothing, and denies all that it might.
			sealed = sealed || p.restricts(direction)
		default:
			isolated = isolated || p.stage == stageNamespace
			policies = append(policies, p)
		}
	}
	if sealed {
		policies = nil
	}
	if l.hold != nil {
		policies = append(policies, l.hold)
	}
	if isolated || sealed {
		policies = append(policies, c.isolation)
	}
	if len(policies) == 0 {
		return nil
	}

	result := &profile{direction: direction, policies: policies}
	key := binary.AppendUvarint([]byte{byte(direction)}, uint64(len(policies)))
	names := portNames{}
	for _, p := range policies {
		key = binary.AppendUvarint(key, p.id)
		if direction == table.Ingress && len(l.Ports) > 0 {
			for _, r := range p.parsed(direction) {
				names.add(r)
			}
		}
	}
	result.ports = names.filter(l.Ports)
	result.key = string(appendPorts(key, result.ports))
	return result
}

// reprofile works out a pod's profiles, and reports whether any changed.
func (c *Compiler) reprofile(l *local) (changed bool) {
	for _, direction := range directions {
		enforced, audited := c.profileOf(l, direction, c.enforces), (*profile)(nil)
		if slices.ContainsFunc(l.subjectOf, func(p *policy) bool { return !c.enforces(p) && p.governs(direction) }) {
			audited = c.profileOf(l, direction, everyPolicy)
		}
		changed = changed || !sameProfile(enforced, l.enforced[direction]) || !sameProfile(audited, l.audited[direction])
		l.enforced[direction], l.audited[direction] = enforced, audited
	}
	return changed
}

// Whether the audited profiles are wanted beside the enforced ones.
const withAudit, withoutAudit = true, false

func (l *local) profiles(audit bool) []*profile {
	all := slices.Clone(l.enforced[:])
	if audit {
		all = append(all, l.audited[:]...)
	}
	return slices.DeleteFunc(all, func(p *profile) bool { return p == nil })
}

// traitsOf returns a local pod as a peer. Until it is published it is in no set.
func (c *Compiler) traitsOf(l *local) traits {
	if l.peer != nil {
		return l.peer.traits
	}
	if l.secondary() {
		for _, sibling := range c.locals {
			if sibling.peer != nil && sibling.ID == l.ID && sibling.Namespace == l.Namespace {
				return sibling.peer.traits
			}
		}
	}
	return traits{namespace: c.view(l.Namespace), ports: l.Ports}
}

// secondary reports whether the cluster knows the pod by another interface.
func (l *local) secondary() bool { return len(l.Addresses) == 0 }

func (l *local) keys() []table.Key {
	keys := make([]table.Key, 0, len(l.Addresses)+len(l.Aliases))
	for _, addr := range slices.Concat(l.Addresses, l.Aliases) {
		keys = append(keys, table.AddressKey(addr))
	}
	return keys
}

// portNames is the set of names that some rules use.
type portNames map[string]struct{}

func (n portNames) add(r *rule) {
	for _, name := range r.names {
		n[name.name] = struct{}{}
	}
}

// filter drops the ports that no rule asks for, so that more pods look alike.
func (n portNames) filter(ports []v1alpha1.NamedPort) []v1alpha1.NamedPort {
	var used []v1alpha1.NamedPort
	for _, port := range ports {
		if _, ok := n[port.Name]; ok {
			used = append(used, port)
		}
	}
	return used
}
