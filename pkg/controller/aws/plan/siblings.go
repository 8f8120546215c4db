package plan

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
)

// stem is a name up to its last dash. AWS's agent gives one set of rules to all
// of a namespace's pods with the same stem.
func stem(name string) string {
	if at := strings.LastIndexByte(name, '-'); at >= 0 {
		return name[:at]
	}
	return name
}

// siblings is the pods that share a stem, and how many of them each set has.
type siblings struct {
	pods sets.Set[*resolve.Pod]
	in   map[v1alpha1.SetID]int
}

// countSibling keeps track of the sets that have only some of a pod's siblings.
func (p *Planner) countSibling(pod *resolve.Pod, before, after podState) {
	name := named(pod.Namespace, stem(pod.Name))
	s := p.siblings[name]
	if s == nil {
		s = &siblings{sets.New[*resolve.Pod](), map[v1alpha1.SetID]int{}}
		p.siblings[name] = s
	}
	for _, id := range before.sets {
		s.in[id]--
	}
	for _, id := range after.sets {
		s.in[id]++
	}
	// A set that the pod is not in is concerned only if it has all the others.
	concerned := slices.Concat(before.sets, after.sets)
	for other := range s.pods.Delete(pod) {
		concerned = append(concerned, p.pods[other].sets...)
		break
	}
	if len(after.addrs) > 0 {
		s.pods.Insert(pod)
	} else if len(s.pods) == 0 {
		delete(p.siblings, name)
	}
	for _, id := range concerned {
		if s.in[id] == 0 {
			delete(s.in, id)
		}
		set, split := p.sets[id], 0 < s.in[id] && s.in[id] < len(s.pods)
		if set == nil || set.splits.Has(name) == split {
			continue
		}
		if set.splits.Delete(name); split {
			set.splits.Insert(name)
		}
		for policy := range set.users {
			if policy.subject == id {
				p.touch(policy.key, routine)
			}
		}
	}
}
