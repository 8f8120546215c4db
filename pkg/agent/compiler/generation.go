package compiler

import (
	"encoding/binary"
	"iter"
	"maps"
	"slices"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// generation is the local rules, compiled. It is built aside and switched to in
// one step. After that it only learns what its rules make of new identities.
type generation struct {
	image *table.Image
	// rules are indexed by ID, which is their order of evaluation.
	rules    []activeRule
	profiles []*profile
	numbers  map[string]table.Profile
	// audit means that the audited profiles are among them.
	audit bool

	// The rules by the kind of peer that they have.
	anyPeer, byBlock, byBlockAndName []ruleID
	inNamespace                      map[string][]*peer
	inSelected                       []*peer
	inSet                            map[v1alpha1.SetID][]*peer
	// scopes holds every pod peer's scope that is more than a name.
	scopes map[string]scope
	named  map[string]bool
	// tolled are the peers that have a toll.
	tolled []*peer

	// The port names of all egress rules, and of those in byBlockAndName.
	egressNames, blockNames portNames

	// What has been written, by what it was made from.
	classes, rows, portTables, namedBlocks map[string]table.Offset

	// work counts the steps and words spent, against the budget.
	work, budget int
	// tenantTables is the work of the port tables that hold each tenant's rules.
	// Those repeat the cluster policies' ports, which the tenant answers for.
	tenantTables map[string]int
}

type ruleID int32

type activeRule struct {
	*rule
	profiles []table.Profile
	// cost is the rule's share of the generation's work.
	cost int
}

// peer is a pod peer that some rules share.
type peer struct {
	number int
	scope  scope
	rules  []ruleID
	// toll is the work of one match against a tenant's namespace selector.
	// Administrators pay none: cutting their policies would close every pod.
	toll int
}

func newGeneration(image *table.Image, profiles []*profile, chosen func(*policy) bool, budget int) *generation {
	g := &generation{
		image: image, budget: budget, rules: make([]activeRule, 1), profiles: make([]*profile, 1),
		numbers: map[string]table.Profile{}, inNamespace: map[string][]*peer{}, inSet: map[v1alpha1.SetID][]*peer{},
		scopes: map[string]scope{}, named: map[string]bool{}, egressNames: portNames{}, blockNames: portNames{},
		classes: map[string]table.Offset{}, rows: map[string]table.Offset{},
		portTables: map[string]table.Offset{}, namedBlocks: map[string]table.Offset{}, tenantTables: map[string]int{},
	}
	users := map[*policy]*[2][]table.Profile{}
	var policies []*policy
	for _, profile := range profiles {
		if g.numbers[profile.key] != 0 {
			continue
		}
		number := table.Profile(len(g.profiles))
		g.profiles, g.numbers[profile.key] = append(g.profiles, profile), number
		for _, p := range profile.policies {
			if !chosen(p) {
				continue
			}
			if users[p] == nil {
				users[p] = new([2][]table.Profile)
				policies = append(policies, p)
			}
			users[p][profile.direction] = append(users[p][profile.direction], number)
		}
	}
	slices.SortFunc(policies, comparePolicies)
	peers := map[peerKey]*peer{}
	for _, p := range policies {
		for direction, profiles := range users[p] {
			if len(profiles) > 0 {
				for _, r := range p.parsed(table.Direction(direction)) {
					g.activate(activeRule{rule: r, profiles: profiles}, peers)
				}
			}
		}
	}
	return g
}

func (g *generation) activate(r activeRule, peers map[peerKey]*peer) {
	id := ruleID(len(g.rules))
	g.rules = append(g.rules, r)
	if r.allPeers {
		g.anyPeer = append(g.anyPeer, id)
	} else if len(r.ranges) > 0 {
		g.byBlock = append(g.byBlock, id)
	}
	if r.direction == table.Egress && len(r.names) > 0 {
		g.egressNames.add(r.rule)
		if r.allPeers || len(r.ranges) > 0 {
			g.byBlockAndName = append(g.byBlockAndName, id)
			g.blockNames.add(r.rule)
		}
	}
	for _, pods := range r.pods {
		shared := peers[pods.key]
		if shared == nil {
			shared = &peer{number: len(peers), scope: pods.scope}
			peers[pods.key] = shared
			g.index(pods.key, shared)
			if pods.scope.selector != nil && r.policy.author() != administrators {
				shared.toll, g.tolled = 1+len(pods.key.scope)/selectorBytesPerStep, append(g.tolled, shared)
			}
		}
		shared.rules = append(shared.rules, id)
	}
}

func (g *generation) index(key peerKey, p *peer) {
	switch {
	case key.set != "":
		g.inSet[key.set] = append(g.inSet[key.set], p)
	case p.scope.name != "":
		g.inNamespace[p.scope.name] = append(g.inNamespace[p.scope.name], p)
	default:
		g.inSelected = append(g.inSelected, p)
	}
	if p.scope.name != "" {
		g.named[p.scope.name] = true
	} else {
		g.scopes[key.scope] = p.scope
	}
}

func (g *generation) has(p *profile) bool { return g.numbers[p.key] != 0 }

func (g *generation) overBudget() bool { return g.work > g.budget }

func (g *generation) charge(id ruleID, work int) {
	g.work += work
	g.rules[id].cost += work
}

// chargeTenant notes the work of a port table. Its rules are one profile's, and
// so at most one tenant's.
func (g *generation) chargeTenant(rules []ruleID, work int) {
	for _, id := range rules {
		if author := g.rules[id].policy.author(); author != administrators {
			g.tenantTables[author] += work
			return
		}
	}
}

// chargeTolls pays in advance for some uses of each peer, and reports whether
// the budget allows them.
func (g *generation) chargeTolls(peers []*peer, uses int) bool {
	for _, p := range peers {
		g.charge(p.rules[0], p.toll*uses)
	}
	return !g.overBudget()
}

// concerned returns the namespaces that may hold peers of the rules.
func (g *generation) concerned(p *peers) iter.Seq[*namespace] {
	if len(g.byBlockAndName) > 0 {
		return maps.Values(p.namespaces)
	}
	found := map[*namespace]bool{}
	for _, n := range p.coveredBy(g.scopes) {
		found[n] = true
	}
	for name := range g.named {
		if n := p.namespaces[name]; n != nil {
			found[n] = true
		}
	}
	return maps.Keys(found)
}

// wholeNamespacePeers returns the peers that take in all of a namespace's pods.
func (g *generation) wholeNamespacePeers(n *namespace) []*peer {
	var found []*peer
	for _, candidates := range [][]*peer{g.inNamespace[n.name], g.inSelected} {
		for _, p := range candidates {
			if p.scope.covers(n) {
				found = append(found, p)
			}
		}
	}
	return slices.Clip(found)
}

// asPeer returns what the rules make of a pod, given its namespace's peers.
// Pods that match the same peers are one class, and share their rows.
func (g *generation) asPeer(t traits, matched []*peer) table.Pod {
	for _, set := range t.sets {
		for _, p := range g.inSet[set] {
			if p.scope.covers(t.namespace) {
				matched = append(matched, p)
			}
		}
	}
	var pod table.Pod
	ports := g.egressNames.filter(t.ports)
	if named := g.blockNames.filter(ports); len(named) > 0 {
		pod.NamedBlocks = once(g.namedBlocks, appendPorts(nil, named), func() table.Offset { return g.blocks(g.byBlockAndName, named) })
	}
	if len(matched) == 0 {
		return pod
	}
	key := binary.AppendUvarint(make([]byte, 0, 64), uint64(len(matched)))
	for _, p := range matched {
		key = binary.AppendUvarint(key, uint64(p.number))
	}
	pod.Row = once(g.classes, appendPorts(key, ports), func() table.Offset {
		var rules []ruleID
		for _, p := range matched {
			rules = append(rules, p.rules...)
		}
		slices.Sort(rules)
		return g.row(slices.Compact(rules), ports)
	})
	return pod
}

func (g *generation) asLocal(l *local, t traits) table.Pod {
	pod := g.asPeer(t, g.wholeNamespacePeers(t.namespace))
	for _, direction := range directions {
		if p := l.enforced[direction]; p != nil {
			pod.Enforced[direction] = g.numbers[p.key]
		}
		if p := l.audited[direction]; p != nil {
			pod.Audited[direction] = g.numbers[p.key]
		}
	}
	return pod
}

// once returns what was written for a key, and writes it the first time.
func once(written map[string]table.Offset, key []byte, write func() table.Offset) table.Offset {
	at, ok := written[string(key)]
	if !ok {
		at = write()
		written[string(key)] = at
	}
	return at
}
