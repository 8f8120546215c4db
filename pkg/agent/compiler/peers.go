package compiler

import (
	"fmt"
	"maps"
	"net/netip"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// namespace holds what is published about one namespace.
type namespace struct {
	name string
	// record names the record that gave the labels, if one is in force.
	record     string
	labels     labels.Set
	batches    map[string]*batch
	identities map[string]*identity
}

func (n *namespace) known() bool { return n.record != "" }

// identity stands for the published pods that no policy can tell apart. It
// does not depend on the local rules, so those can change while the table of
// addresses stays as it is.
type identity struct {
	traits
	number uint32
	key    string
	claims int
}

// traits are all that a rule can ask of a peer, besides its address.
type traits struct {
	namespace *namespace
	sets      []v1alpha1.SetID
	ports     []v1alpha1.NamedPort
}

type batch struct {
	namespace *namespace
	claims    []*claim
}

// claim says that a published pod has an address. Two claims meet while an
// address changes hands between batches.
type claim struct {
	address  table.Key
	pod      v1alpha1.PodID
	name     string
	identity *identity
	older    *claim
}

// peers holds the cluster's pods.
type peers struct {
	namespaces       map[string]*namespace
	namespaceRecords map[string]*namespace
	batches          map[string]*batch
	claims           map[table.Key]*claim
	// neighbourhoods counts the claims in each range that pods are known in.
	neighbourhoods map[netip.Prefix]int
	lastIdentity   uint32
	// coverage is nil after a namespace has come, gone or been relabelled.
	coverage *coverage

	// What changed since the last commit.
	moved map[table.Key]struct{}
	born  []*identity
	// formerOwners has the pod, if any, that an address had before its claims changed.
	formerOwners map[table.Key]v1alpha1.PodID
}

func newPeers() peers {
	return peers{
		namespaces: map[string]*namespace{}, namespaceRecords: map[string]*namespace{}, batches: map[string]*batch{},
		claims: map[table.Key]*claim{}, neighbourhoods: map[netip.Prefix]int{}, moved: map[table.Key]struct{}{},
		formerOwners: map[table.Key]v1alpha1.PodID{},
	}
}

func (p *peers) namespace(name string) *namespace {
	found := p.namespaces[name]
	if found == nil {
		found = &namespace{name: name, batches: map[string]*batch{}, identities: map[string]*identity{}}
		p.namespaces[name], p.coverage = found, nil
	}
	return found
}

// view returns a namespace without keeping one that nothing is known about.
func (p *peers) view(name string) *namespace {
	if found := p.namespaces[name]; found != nil {
		return found
	}
	return &namespace{name: name}
}

func (p *peers) prune(n *namespace) {
	if !n.known() && len(n.batches) == 0 {
		delete(p.namespaces, n.name)
		p.coverage = nil
	}
}

// coverage is the namespaces that any of some scopes covers.
type coverage struct {
	scopes     map[string]scope
	namespaces []*namespace
}

// coveredBy remembers its last answer: most changes of the local rules keep
// their scopes, and should not cost a pass over the cluster.
func (p *peers) coveredBy(scopes map[string]scope) []*namespace {
	if len(scopes) == 0 {
		return nil
	}
	if p.coverage == nil || !maps.EqualFunc(p.coverage.scopes, scopes, func(_, _ scope) bool { return true }) {
		p.coverage = &coverage{scopes: scopes}
		for _, n := range p.namespaces {
			for _, s := range scopes {
				if s.covers(n) {
					p.coverage.namespaces = append(p.coverage.namespaces, n)
					break
				}
			}
		}
	}
	return p.coverage.namespaces
}

// setLabels puts a namespace's record in force.
func (p *peers) setLabels(record, name string, set labels.Set) {
	n := p.namespace(name)
	same := n.known() && maps.Equal(n.labels, set)
	n.record, n.labels, p.namespaceRecords[record] = record, set, n
	if !same {
		p.renew(n)
	}
}

func (p *peers) dropLabels(record string) {
	n := p.namespaceRecords[record]
	delete(p.namespaceRecords, record)
	if n.record == record {
		n.record, n.labels = "", nil
		p.renew(n)
		p.prune(n)
	}
}

// renew gives a namespace's pods new identities. Each address then changes in
// one step, even if its pod's sets change in the same commit.
func (p *peers) renew(n *namespace) {
	p.coverage = nil
	clear(n.identities)
	for _, b := range n.batches {
		for _, c := range b.claims {
			p.assign(c, p.intern(c.identity.traits, c.identity.key))
		}
	}
}

func (p *peers) intern(t traits, key string) *identity {
	found := t.namespace.identities[key]
	if found == nil {
		found = &identity{traits: t, number: p.nextIdentity(), key: key}
		t.namespace.identities[key] = found
		p.born = append(p.born, found)
	}
	return found
}

func (p *peers) nextIdentity() uint32 {
	p.lastIdentity++
	return p.lastIdentity
}

func traitsKey(group *v1alpha1.EndpointGroup) string {
	var key strings.Builder
	for _, set := range group.Sets {
		key.WriteString(string(set))
		key.WriteByte(0)
	}
	key.Write(appendPorts([]byte{1}, group.Ports))
	return key.String()
}

func appendPorts(key []byte, ports []v1alpha1.NamedPort) []byte {
	for _, port := range ports {
		key = append(append(append(key, port.Name...), 0), port.Protocol...)
		key = append(strconv.AppendInt(key, int64(port.Port), 10), 0)
	}
	return key
}

// assign gives a claim an identity, or takes it away.
func (p *peers) assign(c *claim, to *identity) {
	from := c.identity
	if from == to {
		return
	}
	if to != nil {
		to.claims++
	}
	if from != nil {
		if from.claims--; from.claims == 0 && from.namespace.identities[from.key] == from {
			delete(from.namespace.identities, from.key)
		}
	}
	c.identity = to
	p.moved[c.address] = struct{}{}
}

// setBatch replaces a batch. Pods that stay keep their claims, so that a rewrite
// cannot take an address back from its newer owner.
func (p *peers) setBatch(name, namespaceName string, groups []v1alpha1.EndpointGroup) (err error) {
	if old := p.batches[name]; old != nil && old.namespace.name != namespaceName {
		p.dropBatch(name)
	}
	n := p.namespace(namespaceName)
	type owned struct {
		address table.Key
		pod     v1alpha1.PodID
	}
	left := map[owned]*claim{}
	if old := p.batches[name]; old != nil {
		for _, c := range old.claims {
			left[owned{c.address, c.pod}] = c
		}
	}
	next := &batch{namespace: n, claims: make([]*claim, 0, len(left))}
	listed := make(map[owned]bool, len(left))
	for i := range groups {
		var id *identity
		for _, pod := range groups[i].Pods {
			for _, text := range pod.IPs {
				addr, parseErr := netip.ParseAddr(text)
				if parseErr != nil {
					err = fmt.Errorf("pod %q: %w", pod.Name, parseErr)
					continue
				}
				key := owned{table.AddressKey(addr), pod.ID}
				if listed[key] {
					continue
				}
				listed[key] = true
				if id == nil {
					id = p.intern(traits{n, groups[i].Sets, groups[i].Ports}, traitsKey(&groups[i]))
				}
				c := left[key]
				delete(left, key)
				if c == nil {
					c = &claim{address: key.address, pod: pod.ID, name: pod.Name}
					p.link(c)
				}
				p.assign(c, id)
				next.claims = append(next.claims, c)
			}
		}
	}
	for _, c := range left {
		p.unlink(c)
	}
	p.batches[name], n.batches[name] = next, next
	return err
}

func (p *peers) dropBatch(name string) {
	b := p.batches[name]
	for _, c := range b.claims {
		p.unlink(c)
	}
	delete(p.batches, name)
	delete(b.namespace.batches, name)
	p.prune(b.namespace)
}

func (p *peers) link(c *claim) {
	p.rememberOwner(c.address)
	c.older, p.claims[c.address] = p.claims[c.address], c
	p.neighbourhoods[neighbourhood(c.address.Addr())]++
}

func (p *peers) unlink(c *claim) {
	p.rememberOwner(c.address)
	p.assign(c, nil)
	head := p.claims[c.address]
	for at := &head; ; at = &(*at).older {
		if *at == c {
			*at = c.older
			break
		}
	}
	if head == nil {
		delete(p.claims, c.address)
	} else {
		p.claims[c.address] = head
	}
	near := neighbourhood(c.address.Addr())
	if p.neighbourhoods[near]--; p.neighbourhoods[near] == 0 {
		delete(p.neighbourhoods, near)
	}
}

func (p *peers) claimant(address table.Key) v1alpha1.PodID {
	if c := p.claims[address]; c != nil {
		return c.pod
	}
	return ""
}

func (p *peers) rememberOwner(address table.Key) {
	if _, ok := p.formerOwners[address]; !ok {
		p.formerOwners[address] = p.claimant(address)
	}
}

// handovers returns the addresses that have lost an owner, and those that have
// gained one. A pod that only moved between batches is in neither.
func (p *peers) handovers() (withdrawn, published []Ownership) {
	for address, former := range p.formerOwners {
		current := p.claimant(address)
		if former != current && former != "" {
			withdrawn = append(withdrawn, Ownership{address.Addr(), former})
		}
		if former != current && current != "" {
			published = append(published, Ownership{address.Addr(), current})
		}
	}
	return withdrawn, published
}

// owner returns the claim in force on an address. A pod does not count until
// its namespace's labels are known.
func (p *peers) owner(address table.Key) *claim {
	if c := p.claims[address]; c != nil && c.identity.namespace.known() {
		return c
	}
	return nil
}

// neighbourhood returns the range around a pod's address in which unpublished
// pods are likely to be.
func neighbourhood(addr netip.Addr) netip.Prefix {
	if addr.Is4() {
		return netip.PrefixFrom(addr, 16).Masked()
	}
	return netip.PrefixFrom(addr, 48).Masked()
}
