package plan

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/translate"
)

// maxLosses bounds what one report names.
const maxLosses = 3

// Plan is what brings one policy's objects up to date.
type Plan struct {
	// Writes are to be performed in order, each between Begin and Done, up to
	// the first that fails. A policy has one plan under way at most.
	Writes []*Write
	// Lost says what the objects cannot express of Source, if that is news.
	Lost   string
	Source v1alpha1.Source
}

// Write is one request to the API server.
type Write struct {
	Verb publish.Verb
	// Triggered is when the oldest change in it was seen.
	Triggered time.Time

	chunk *Chunk
	// gains says that it holds something that its object did not.
	gains bool
}

// Plan compares a policy with its objects.
func (p *Planner) Plan(now time.Time, key Key) (plan Plan) {
	p.advance(now)
	delete(p.changed, key)
	stored := slices.SortedFunc(slices.Values(p.byPolicy[key]), func(a, b *Chunk) int { return strings.Compare(a.name.Name, b.name.Name) })
	policy := p.policies[key]
	if policy == nil {
		for _, chunk := range stored {
			if chunk.ownership == owned {
				plan.Writes = append(plan.Writes, &Write{Verb: publish.Delete, Triggered: now, chunk: chunk})
			}
		}
		return plan
	}

	groups, lost := p.render(policy)
	if text := describe(lost); text != policy.lost {
		policy.lost, plan.Lost, plan.Source = text, text, policy.source.Source
	}
	byParent := map[string][]*Chunk{}
	for name := range groups {
		byParent[name] = nil
	}
	for _, chunk := range stored {
		byParent[chunk.parent] = append(byParent[chunk.parent], chunk)
	}
	for _, name := range slices.Sorted(maps.Keys(byParent)) {
		plan.Writes = append(plan.Writes, p.planGroup(policy, name, groups[name], byParent[name])...)
	}
	// What moves from one object to another is in both before it is in one.
	slices.SortStableFunc(plan.Writes, func(a, b *Write) int { return cmp.Compare(a.turn(), b.turn()) })
	triggered := cmp.Or(policy.triggered, now)
	policy.triggered = time.Time{}
	for _, write := range plan.Writes {
		write.Triggered, policy.written = triggered, now
	}
	return plan
}

func (w *Write) turn() int {
	return slices.Index([]bool{w.Verb == publish.Create, w.gains, w.Verb == publish.Update, true}, true)
}

func describe(lost []string) string {
	lost = sets.List(sets.New(lost...))
	if more := len(lost) - maxLosses; more > 0 {
		lost = append(lost[:maxLosses], fmt.Sprintf("and %d more", more))
	}
	return strings.Join(lost, "; ")
}

// planGroup leaves each item in its object, and fills gaps before it adds
// objects. A nil group is one that should not exist.
func (p *Planner) planGroup(policy *policy, parent string, g *group, stored []*Chunk) (writes []*Write) {
	wanted := g != nil
	if !wanted {
		g = newGroup()
	}
	blank := Chunk{
		key: policy.key, ownership: owned, owner: policy.source.Source.UID,
		parent: parent, selector: cmp.Or(policy.source.Subject.PodSelector, &metav1.LabelSelector{}), isolation: g.isolation,
	}
	var changed, unchanged []*Write
	for _, old := range stored {
		next := blank
		next.name, next.version = old.name, old.version
		write := &Write{Verb: publish.Update, chunk: &next}
		if write.keep(old, g); old.same(&next) {
			unchanged = append(unchanged, write)
		} else {
			changed = append(changed, write)
		}
	}

	rest := g.rest()
	writes = slices.Concat(changed, unchanged)
	for _, write := range writes {
		write.fill(rest, p.options.ChunkSize)
	}
	// AWS's controller and agent both expect a policy to have an object.
	for number := 0; !rest.empty() || wanted && len(writes) == 0; number++ {
		next := blank
		if next.name = named(namespaceOf(policy.key), parent+"-"+strconv.Itoa(number)); p.chunks[next.name] == nil {
			write := &Write{Verb: publish.Create, chunk: &next}
			write.fill(rest, p.options.ChunkSize)
			writes = append(writes, write)
		}
	}

	left := len(writes)
	for _, write := range writes {
		// AWS's agent finds a deleted object's policy by its name, and crashes on
		// some of those that AWS's controller makes. Such an object stays, empty.
		if c := write.chunk; c.empty() && (left > 1 || !wanted) && strings.HasPrefix(c.name.Name, parent+"-") {
			write.Verb = publish.Delete
			left--
		}
	}
	return slices.DeleteFunc(writes, func(w *Write) bool { return w.Verb == publish.Update && p.chunks[w.chunk.name].same(w.chunk) })
}

// keep takes from a group the items that an object already has.
func (w *Write) keep(old *Chunk, g *group) {
	for _, target := range old.targets {
		if _, wanted := g.targets[target]; wanted {
			delete(g.targets, target)
			w.chunk.targets = append(w.chunk.targets, target)
		}
	}
	keep := func(have []entry, wanted entries) []entry {
		kept := make([]entry, 0, len(have))
		for _, e := range have {
			if ports := wanted[e.prefix]; ports != nil {
				delete(wanted, e.prefix)
				kept, w.gains = append(kept, entry{e.prefix, ports}), w.gains || !slices.Equal(ports, e.ports)
			}
		}
		return kept
	}
	w.chunk.ingress, w.chunk.egress = keep(old.ingress, g.ingress), keep(old.egress, g.egress)
}

// rest returns a group's items in order.
func (g *group) rest() *Chunk {
	list := func(side entries) (list []entry) {
		for _, prefix := range slices.SortedFunc(maps.Keys(side), netip.Prefix.Compare) {
			list = append(list, entry{prefix, side[prefix]})
		}
		return list
	}
	targets := slices.SortedFunc(maps.Keys(g.targets), func(a, b awsv1alpha1.Target) int {
		return cmp.Or(strings.Compare(a.Name, b.Name), strings.Compare(a.PodIP, b.PodIP))
	})
	return &Chunk{targets: targets, ingress: list(g.ingress), egress: list(g.egress)}
}

func (w *Write) fill(rest *Chunk, size int) {
	moved := move(&w.chunk.targets, &rest.targets, size) + move(&w.chunk.ingress, &rest.ingress, size) + move(&w.chunk.egress, &rest.egress, size)
	w.gains = w.gains || moved > 0
}

func move[T any](to, from *[]T, size int) int {
	n := max(0, min(size-len(*to), len(*from)))
	*to, *from = append(*to, (*from)[:n]...), (*from)[n:]
	return n
}

func (c *Chunk) empty() bool { return len(c.targets)+len(c.ingress)+len(c.egress) == 0 }

// same reports whether a stored object says what a planned one does.
func (c *Chunk) same(next *Chunk) bool {
	return !c.unclean && c.owner == next.owner && slices.Equal(c.targets, next.targets) &&
		slices.EqualFunc(c.ingress, next.ingress, entry.equal) && slices.EqualFunc(c.egress, next.egress, entry.equal) &&
		slices.Equal(slices.Sorted(slices.Values(c.isolation)), slices.Sorted(slices.Values(next.isolation))) &&
		(c.selector == next.selector || reflect.DeepEqual(c.selector, next.selector))
}

// Object returns what to send. Its resourceVersion is the write's precondition.
func (w *Write) Object() *awsv1alpha1.PolicyEndpoint {
	c, yes := w.chunk, new(true)
	owner := metav1.OwnerReference{
		APIVersion: networkingv1.SchemeGroupVersion.String(), Kind: c.key.Kind, Name: c.key.Name, UID: c.owner, Controller: yes, BlockOwnerDeletion: yes,
	}
	if c.key.Kind == translate.KindNamespace {
		owner.APIVersion, owner.BlockOwnerDeletion = corev1.SchemeGroupVersion.String(), nil
	}
	object := &awsv1alpha1.PolicyEndpoint{
		TypeMeta: metav1.TypeMeta{APIVersion: awsv1alpha1.SchemeGroupVersion.String(), Kind: "PolicyEndpoint"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: c.name.Namespace, Name: c.name.Name, OwnerReferences: []metav1.OwnerReference{owner},
			Annotations: map[string]string{awsv1alpha1.TriggerAnnotation: w.Triggered.UTC().Format(time.RFC3339Nano)},
		},
		Spec: awsv1alpha1.Spec{
			PolicyRef:   awsv1alpha1.PolicyRef{Namespace: c.name.Namespace, Name: c.parent},
			PodSelector: c.selector, PodIsolation: c.isolation, PodSelectorEndpoints: c.targets, Ingress: spell(c.ingress), Egress: spell(c.egress),
		},
	}
	if w.Verb != publish.Create {
		object.ResourceVersion = strconv.FormatUint(c.version, 10)
	}
	if c.parent != c.key.Name {
		object.Labels = map[string]string{AuxiliaryLabel: "true"}
	}
	return object
}

func spell(entries []entry) []awsv1alpha1.Entry {
	list := make([]awsv1alpha1.Entry, len(entries))
	for i, e := range entries {
		if e.prefix.IsSingleIP() {
			list[i].CIDR = e.prefix.Addr().String()
		} else {
			list[i].CIDR = e.prefix.String()
		}
		if e.ports.isAll() {
			continue
		}
		for _, r := range e.ports {
			port := awsv1alpha1.Port{Protocol: r.Protocol, Port: r.First}
			if r.Last > r.First && r.First > 0 {
				port.EndPort = r.Last
			}
			list[i].Ports = append(list[i].Ports, port)
		}
	}
	return list
}

// Begin announces a write, so that its echo is not taken for news.
func (p *Planner) Begin(write *Write) { p.writing[write.chunk.name] = nil }

// Done takes a write's result: the stored resourceVersion, or the error.
func (p *Planner) Done(write *Write, resourceVersion string, err error) {
	name := write.chunk.name
	switch {
	case write.Verb == publish.Delete && err == nil, write.Verb != publish.Create && apierrors.IsNotFound(err):
		p.set(name, nil)
	case err == nil:
		write.chunk.version = publish.ParseVersion(resourceVersion)
		p.set(name, write.chunk)
	}
	heard := p.writing[name]
	delete(p.writing, name)
	for _, hear := range heard {
		hear()
	}
}
