// Package reach works out who can reach whom, and what a change does to that.
//
// It never tries every pair. The pods and address ranges that no rule can tell
// apart are one member, and members stand in a line, by namespace. Along it, a
// profile's verdict changes only where one of its peers starts or ends, so the
// compiled rules are asked only there. A sweep then joins the egress steps of
// each member with the ingress steps of all, at the cost of what is open.
package reach

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/pkg/insight/inventory"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/printable"
)

// The kinds of Group that are no workload's.
const (
	KindNamespace = "Namespace"
	KindAddresses = "Addresses"
)

// Group is a row and a column of a matrix.
type Group struct {
	Name      string `json:"name"`
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	// Labels are the namespace's, or those that the workload's pods share.
	Labels labels.Set `json:"labels,omitempty"`
	// Except lists the narrower ranges that are groups of their own.
	Except []netip.Prefix `json:"except,omitempty"`
}

// Options say what to survey.
type Options struct {
	// ByNamespace makes a group of each namespace, not of each workload.
	ByNamespace bool
	// Namespace limits the answer to connections with an end in it.
	Namespace string
}

// State is a cluster to survey.
type State struct {
	*model.Model
	// Audit makes the policies in audit mode count as enforced.
	Audit bool
}

// maxStates is enough for before and after.
const maxStates = 2

// member is some of a group's pods, or an address range, in one family.
type member struct {
	group int
	// ends has one of them for each state, or no address where there is none.
	ends [maxStates]model.End
	// alone means that it is a single pod with no owner, so it has no like to reach.
	alone bool
}

// line is the members of one family, in the order of their groups.
type line struct {
	family  model.Family
	members []member
	// starts has the first member of each group, and then the number of members.
	starts []int
}

// survey is the groups and members of some states.
type survey struct {
	options Options
	states  []State
	ranges  *ranges
	// groups has those of pods first, podGroups in number.
	groups    []Group
	podGroups int
	lines     []*line
}

func newSurvey(options Options, states ...State) *survey {
	models := make([]*model.Model, len(states))
	keys := map[inventory.WorkloadKey]struct{}{}
	var inUse [2]bool
	for i, state := range states {
		models[i] = state.Model
		state.HoldAll()
		for _, w := range state.Workloads {
			keys[w.WorkloadKey] = struct{}{}
			for _, pod := range w.Pods {
				for _, addr := range pod.Addrs {
					inUse[model.FamilyOf(addr)] = inUse[model.FamilyOf(addr)] || !pod.HostNetwork()
				}
			}
		}
	}
	s := &survey{options: options, states: states, ranges: newRanges(models)}
	if inUse == [2]bool{} {
		inUse = [2]bool{true, s.ranges.named[model.IPv6]}
	}
	for family, used := range inUse {
		if used {
			s.lines = append(s.lines, &line{family: model.Family(family)})
		}
	}

	for _, key := range slices.SortedFunc(maps.Keys(keys), model.CompareKeys) {
		s.addWorkload(key)
	}
	s.podGroups = len(s.groups)
	for _, l := range s.lines {
		s.addRanges(l)
	}
	for _, l := range s.lines {
		l.starts = make([]int, len(s.groups)+1)
		for _, m := range l.members {
			l.starts[m.group+1]++
		}
		for i := range s.groups {
			l.starts[i+1] += l.starts[i]
		}
	}
	return s
}

func (s *survey) addWorkload(key inventory.WorkloadKey) {
	var pods [maxStates][]*model.Pod
	group := Group{Kind: key.Kind, Namespace: key.Namespace}
	for i, state := range s.states {
		w := state.Workload(key)
		if w == nil {
			continue
		}
		// A pod on the host's network is its node, and so among the addresses.
		pods[i] = slices.DeleteFunc(slices.Clone(w.Active()), (*model.Pod).HostNetwork)
		if s.options.ByNamespace {
			group.Name, group.Kind, group.Labels = printable.Text(key.Namespace), KindNamespace, state.NamespaceLabels(key.Namespace)
		} else {
			group.Name, group.Labels = w.String(), w.Labels()
		}
	}
	pairs := pair(pods[0], pods[1])
	if len(pairs) == 0 {
		return
	}
	if last := len(s.groups) - 1; !s.options.ByNamespace || last < 0 || s.groups[last].Namespace != key.Namespace {
		s.groups = append(s.groups, group)
	}

	type likeness [maxStates]struct {
		role   *model.Role
		within *addressRange
	}
	for _, l := range s.lines {
		seen := map[likeness]bool{{}: true}
		for _, pods := range pairs {
			next := member{group: len(s.groups) - 1, alone: key.Kind == "Pod"}
			var like likeness
			for i, state := range s.states {
				if pods[i] == nil {
					continue
				}
				if end, ok := state.End(pods[i], l.family); ok {
					next.ends[i], like[i].role, like[i].within = end, state.RoleOf(pods[i]), s.ranges.of(end.Addr)
				}
			}
			if !seen[like] {
				seen[like], l.members = true, append(l.members, next)
			}
		}
	}
}

// pair matches a workload's pods, which are sorted, in two states: by name, and
// the rest in turn, so that a rollout or a change of scale is no change.
func pair(before, after []*model.Pod) (pairs [][maxStates]*model.Pod) {
	all := [maxStates][]*model.Pod{before, after}
	var left [maxStates][]*model.Pod
	for len(before) > 0 && len(after) > 0 {
		switch strings.Compare(before[0].Name, after[0].Name) {
		case 0:
			pairs, before, after = append(pairs, [maxStates]*model.Pod{before[0], after[0]}), before[1:], after[1:]
		case -1:
			left[0], before = append(left[0], before[0]), before[1:]
		default:
			left[1], after = append(left[1], after[0]), after[1:]
		}
	}
	left[0], left[1] = append(left[0], before...), append(left[1], after...)
	for i := range max(len(left[0]), len(left[1])) {
		var next [maxStates]*model.Pod
		for side, pods := range left {
			if len(pods) == 0 {
				pods = all[side]
			}
			if len(pods) > 0 {
				next[side] = pods[i%len(pods)]
			}
		}
		pairs = append(pairs, next)
	}
	return pairs
}

// Outside names the addresses that are no pod's and that no policy names.
func Outside(family model.Family) string { return [...]string{"outside", "outside-ipv6"}[family] }

func (s *survey) addRanges(l *line) {
	for _, r := range s.ranges.list {
		if !r.first.IsValid() || model.FamilyOf(r.first) != l.family || r.prefix.IsSingleIP() && s.states[0].PodAt(r.first) != nil {
			continue
		}
		group := Group{Name: r.prefix.String(), Kind: KindAddresses, Except: r.except}
		if r.prefix.Bits() == 0 {
			group.Name, group.Except = Outside(l.family), nil
		}
		end := model.End{Addr: r.first}
		l.members = append(l.members, member{group: len(s.groups), ends: [maxStates]model.End{end, end}})
		s.groups = append(s.groups, group)
	}
}

// namespaceGroups returns the half-open range of a namespace's groups.
func (s *survey) namespaceGroups(name string) (first, end int) {
	search := func(tie int) int {
		at, _ := slices.BinarySearchFunc(s.groups[:s.podGroups], name, func(g Group, name string) int { return cmp.Or(strings.Compare(g.Namespace, name), tie) })
		return at
	}
	return search(1), search(-1)
}

// targets returns the half-open range of the groups that a group's row covers.
func (s *survey) targets(from int) (first, end int) {
	switch {
	case s.options.Namespace != "" && s.groups[from].Namespace != s.options.Namespace:
		return s.namespaceGroups(s.options.Namespace)
	case from >= s.podGroups:
		return 0, s.podGroups
	}
	return 0, len(s.groups)
}

func (s *survey) err() error {
	for _, state := range s.states {
		if err := state.Err(); err != nil {
			return err
		}
	}
	return nil
}
