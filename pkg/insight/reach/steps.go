package reach

import (
	"net/netip"
	"slices"
	"sort"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/portset"
)

// step gives the outcome for the members from start up to the next step's.
type step struct {
	start   int
	outcome *model.Outcome
}

var (
	// absent is the outcome of a member that a state lacks.
	absent      = &model.Outcome{Allowed: portset.None}
	absentSteps = []step{{0, absent}}
	openSteps   = []step{{0, model.Open}}
)

// side is a line in one state.
type side struct {
	*line
	survey *survey
	state  State
	index  int
	// peers has each member as rules see it, with no address if it is absent.
	peers []compiler.Peer

	// The members in each set, with each named port, and by address.
	inSet     map[v1alpha1.SetID][]int
	withPort  map[string]map[v1alpha1.NamedPort][]int
	byAddress []int

	// edges holds, for a rule or a part of one, where it may start or stop matching.
	edges map[any][]int
	steps map[string][]step
}

func (s *survey) side(l *line, index int) *side {
	d := &side{
		line: l, survey: s, state: s.states[index], index: index, peers: make([]compiler.Peer, len(l.members)),
		inSet: map[v1alpha1.SetID][]int{}, withPort: map[string]map[v1alpha1.NamedPort][]int{},
		edges: map[any][]int{}, steps: map[string][]step{},
	}
	for i, m := range l.members {
		peer := d.state.Peer(m.ends[index])
		d.peers[i], d.byAddress = peer, append(d.byAddress, i)
		for _, set := range peer.Sets {
			d.inSet[set] = append(d.inSet[set], i)
		}
		for _, port := range peer.Ports {
			if d.withPort[port.Name] == nil {
				d.withPort[port.Name] = map[v1alpha1.NamedPort][]int{}
			}
			d.withPort[port.Name][port] = append(d.withPort[port.Name][port], i)
		}
	}
	slices.SortFunc(d.byAddress, func(a, b int) int { return d.peers[a].Addr.Compare(d.peers[b].Addr) })
	return d
}

// stepsOf returns what a member's rules make of all members.
func (d *side) stepsOf(member int, direction table.Direction) []step {
	end := d.members[member].ends[d.index]
	switch {
	case !end.Addr.IsValid():
		return absentSteps
	case end.Pod == nil:
		return openSteps
	}
	key := d.state.Profile(end.Pod, direction, d.state.Audit).Key()
	steps, ok := d.steps[key]
	if !ok {
		rules := d.state.Rules(end.Pod, direction, d.state.Audit)
		d.eachStretch(rules, func(start int, peer compiler.Peer) {
			if outcome := rules.Against(peer); len(steps) == 0 {
				steps = append(steps, step{0, outcome})
			} else if steps[len(steps)-1].outcome != outcome {
				steps = append(steps, step{start, outcome})
			}
		})
		d.steps[key] = steps
	}
	return steps
}

// eachStretch visits one of each run of members that some rules treat alike.
func (d *side) eachStretch(rules *model.Rules, visit func(start int, peer compiler.Peer)) {
	edges := []int{0, len(d.peers)}
	for id := 1; id < rules.Len(); id++ {
		if rule := rules.Spec(id); rule != nil {
			edges = append(edges, d.ruleEdges(rule, rules.Direction)...)
		}
	}
	edges = sorted(edges)
	for i, start := range edges[:len(edges)-1] {
		if at := slices.IndexFunc(d.peers[start:edges[i+1]], func(peer compiler.Peer) bool { return peer.Addr.IsValid() }); at >= 0 {
			visit(start, d.peers[start+at])
		}
	}
}

func sorted(numbers []int) []int {
	slices.Sort(numbers)
	return slices.Compact(numbers)
}

func (d *side) cached(key any, find func() []int) []int {
	edges, ok := d.edges[key]
	if !ok {
		edges = sorted(find())
		d.edges[key] = edges
	}
	return edges
}

func (d *side) ruleEdges(rule *v1alpha1.Rule, direction table.Direction) []int {
	type portName string
	return d.cached(rule, func() (edges []int) {
		for _, peer := range rule.Pods {
			edges = append(edges, d.peerEdges(peer)...)
		}
		for _, block := range rule.Blocks {
			for _, prefix := range prefixesOf(block) {
				edges = append(edges, d.cached(prefix, func() []int { return d.prefixEdges(prefix) })...)
			}
		}
		for _, port := range rule.Ports {
			if port.Name != "" && direction == table.Egress {
				edges = append(edges, d.cached(portName(port.Name), func() (edges []int) {
					for _, members := range d.withPort[port.Name] {
						edges = appendRuns(edges, members)
					}
					return edges
				})...)
			}
		}
		return edges
	})
}

func (d *side) peerEdges(peer v1alpha1.PodPeer) []int {
	if peer.Set != "" {
		return d.cached(peer.Set, func() []int { return appendRuns(nil, d.inSet[peer.Set]) })
	}
	type scope struct{ name, selector string }
	return d.cached(scope{peer.Namespace, peer.NamespaceSelector.String()}, func() (edges []int) {
		for _, name := range slices.Sorted(d.state.NamespacesOf(peer.PodSelection)) {
			first, end := d.survey.namespaceGroups(name)
			edges = appendRun(edges, d.starts[first], d.starts[end])
		}
		return edges
	})
}

func (d *side) prefixEdges(prefix netip.Prefix) []int {
	rest := d.byAddress[sort.Search(len(d.byAddress), func(i int) bool { return !d.peers[d.byAddress[i]].Addr.Less(prefix.Addr()) }):]
	inside := rest[:sort.Search(len(rest), func(i int) bool { return !prefix.Contains(d.peers[rest[i]].Addr) })]
	return appendRuns(nil, sorted(slices.Clone(inside)))
}

// appendRuns adds the edges of some members, which are in order.
func appendRuns(edges, members []int) []int {
	var runs []int
	for _, member := range members {
		runs = appendRun(runs, member, member+1)
	}
	return append(edges, runs...)
}

func appendRun(edges []int, start, end int) []int {
	if last := len(edges) - 1; last >= 0 && edges[last] == start {
		return append(edges[:last], end)
	}
	return append(edges, start, end)
}

// EachCase visits each distinct profile that wanted accepts, with peers that
// between them stand for every pod and address.
func EachCase(state State, wanted func(*model.Pod, table.Direction) bool, visit func(*model.Rules, []compiler.Peer)) {
	s := newSurvey(Options{}, state)
	for _, l := range s.lines {
		d, seen := s.side(l, 0), map[string]bool{}
		for _, m := range l.members[:l.starts[s.podGroups]] {
			for _, direction := range directions {
				pod := m.ends[0].Pod
				if key := state.Profile(pod, direction, state.Audit).Key(); !seen[key] && wanted(pod, direction) {
					seen[key] = true
					var peers []compiler.Peer
					rules := state.Rules(pod, direction, state.Audit)
					d.eachStretch(rules, func(_ int, peer compiler.Peer) { peers = append(peers, peer) })
					visit(rules, peers)
				}
			}
		}
	}
}
