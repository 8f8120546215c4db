// Package plan decides which of AWS's PolicyEndpoints to write for a resolver's
// policies. A Planner has no client, clock or lock.
package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/translate"
)

// DefaultChunkSize is that of AWS's controller.
const DefaultChunkSize = 200

// Key names a policy.
type Key = resolve.PolicyKey

// Options tune a Planner.
type Options struct {
	// ChunkSize is the most entries in each of an object's lists. Zero means the default.
	ChunkSize int
	// BatchPeriod is how long after a policy's write its pods' changes wait to share the next.
	BatchPeriod time.Duration
}

// Planner follows a resolver, the Services, and the stored objects.
type Planner struct {
	resolver *resolve.Resolver
	options  Options
	now      time.Time

	policies map[Key]*policy
	sets     map[v1alpha1.SetID]*podSet
	pods     map[*resolve.Pod]podState
	siblings map[types.NamespacedName]*siblings
	services
	store
	// changed holds the policies whose objects may be out of date.
	changed map[Key]urgency
}

// urgency is how long a change may wait for its write.
type urgency int

const (
	// routine changes wait for the batch period, and then for the write budget.
	routine urgency = iota
	// closing changes leave something open, so they wait for the batch period alone.
	closing
	urgent
)

// podSet is the pods of one selection, and the policies that make it.
type podSet struct {
	members sets.Set[*resolve.Pod]
	users   sets.Set[*policy]
	// splits are the stems of which it has some pods and not others.
	splits sets.Set[types.NamespacedName]
}

// podState is a pod as the planner last saw it.
type podState struct {
	sets  []v1alpha1.SetID
	addrs []netip.Addr
}

// New returns a planner, which becomes the resolver's one writer.
func New(resolver *resolve.Resolver, options Options) *Planner {
	options.ChunkSize = cmp.Or(options.ChunkSize, DefaultChunkSize)
	resolver.Track()
	return &Planner{
		resolver: resolver, options: options, services: newServices(), store: newStore(),
		policies: map[Key]*policy{}, sets: map[v1alpha1.SetID]*podSet{}, pods: map[*resolve.Pod]podState{}, changed: map[Key]urgency{},
		siblings: map[types.NamespacedName]*siblings{},
	}
}

// Turn says when to Plan a policy.
type Turn struct {
	// Wait lets changes of pods and Services share a write.
	Wait time.Duration
	// Paced says that it then waits for the write budget too.
	Paced bool
}

// Due returns the policies to Plan.
func (p *Planner) Due(now time.Time) map[Key]Turn {
	p.advance(now)
	if len(p.changed) == 0 {
		return nil
	}
	due := make(map[Key]Turn, len(p.changed))
	for key, level := range p.changed {
		turn := Turn{Paced: level == routine}
		if policy := p.policies[key]; policy != nil && level != urgent && !policy.written.IsZero() {
			turn.Wait = max(0, policy.written.Add(p.options.BatchPeriod).Sub(now))
		}
		due[key] = turn
	}
	p.changed = map[Key]urgency{}
	return due
}

func (p *Planner) touch(key Key, level urgency) {
	p.changed[key] = max(p.changed[key], level)
	if policy := p.policies[key]; policy != nil && policy.triggered.IsZero() {
		policy.triggered = p.now
	}
}

func (p *Planner) advance(now time.Time) {
	p.now = now
	for _, name := range p.resolver.TakeNamespaces() {
		if labels, exists := p.resolver.NamespaceLabels(name); exists {
			p.resolver.SetViews(name, labels)
		} else {
			p.resolver.SetViews(name)
		}
	}
	fresh := p.followPolicies()
	for _, pod := range p.resolver.TakePods() {
		p.followPod(pod, true)
	}
	for _, pod := range p.resolver.TakeRetagged() {
		p.followPod(pod, false)
	}
	p.followServices(fresh)
}

func (p *Planner) followPolicies() (fresh []*policy) {
	var superseded []*policy
	for _, key := range p.resolver.TakePolicies() {
		if old := p.policies[key]; old != nil {
			superseded = append(superseded, old)
			delete(p.policies, key)
		}
		if source := p.resolver.Policy(key); source != nil {
			next := newPolicy(key, source)
			p.policies[key], fresh = next, append(fresh, next)
			p.resolver.Hold(next.held)
			for _, selection := range next.selections() {
				if p.sets[selection.Set] == nil {
					p.sets[selection.Set] = &podSet{sets.New[*resolve.Pod](), sets.New[*policy](), sets.New[types.NamespacedName]()}
				}
				p.sets[selection.Set].users.Insert(next)
			}
		}
		p.touch(key, urgent)
	}
	// Last, so that a set that passes from one policy to another keeps its members.
	for _, old := range superseded {
		p.resolver.Release(old.held)
		for _, selection := range old.selections() {
			if set := p.sets[selection.Set]; set != nil && set.users.Delete(old).Len() == 0 {
				delete(p.sets, selection.Set)
			}
		}
		p.forgetServices(old)
	}
	return fresh
}

// followPod moves a pod between sets. If only its sets may have changed, those
// that it stays in are not concerned.
func (p *Planner) followPod(pod *resolve.Pod, factsChanged bool) {
	before, after := p.pods[pod], podState{}
	if len(pod.Addrs) > 0 {
		after = podState{p.resolver.Sets(pod), pod.Addrs}
		p.pods[pod] = after
	} else {
		delete(p.pods, pod)
	}
	if !factsChanged && slices.Equal(before.sets, after.sets) {
		return
	}
	p.countSibling(pod, before, after)
	for _, id := range slices.Concat(before.sets, after.sets) {
		set := p.sets[id]
		if set == nil {
			continue
		}
		_, member := slices.BinarySearch(after.sets, id)
		if !factsChanged && member == set.members.Has(pod) {
			continue
		}
		if set.members.Delete(pod); member {
			set.members.Insert(pod)
		}
		for policy := range set.users {
			// A new target is open until it is listed, and a relabelled peer keeps its access.
			if member && id == policy.subject || !member && len(after.addrs) > 0 {
				p.touch(policy.key, closing)
			} else {
				p.touch(policy.key, routine)
			}
		}
	}
	for _, addr := range slices.Concat(before.addrs, after.addrs) {
		p.backendChanged(addr)
	}
}

// Policies is the number of policies.
func (p *Planner) Policies() int { return len(p.policies) }

// policy is one version of a source policy, ready to render.
type policy struct {
	key    Key
	source *v1alpha1.Policy
	// held makes the resolver tag pods with every selection, the subject's too.
	held            *v1alpha1.Policy
	subject         v1alpha1.SetID
	ingress, egress []rule

	services           map[*service]reach
	triggered, written time.Time
	lost               string
}

func newPolicy(key Key, source *v1alpha1.Policy) *policy {
	p := &policy{key: key, source: source, held: &v1alpha1.Policy{Ingress: &v1alpha1.RuleList{Rules: make([]v1alpha1.Rule, 1)}}}
	if !source.Audit {
		p.subject = p.hold(source.Subject)
		p.ingress, p.egress = p.rules(source.Ingress, false), p.rules(source.Egress, true)
	}
	return p
}

func (p *policy) selections() []v1alpha1.PodPeer { return p.held.Ingress.Rules[0].Pods }

func (p *policy) hold(selection v1alpha1.PodSelection) v1alpha1.SetID {
	// Here whole namespaces need a set too.
	selection.PodSelector = cmp.Or(selection.PodSelector, &metav1.LabelSelector{})
	id := translate.SetOf(selection)
	p.held.Ingress.Rules[0].Pods = append(p.selections(), v1alpha1.PodPeer{PodSelection: selection, Set: id})
	return id
}

// namespaceOf returns the namespace of a policy's objects.
func namespaceOf(key Key) string { return cmp.Or(key.Namespace, key.Name) }

func named(namespace, name string) types.NamespacedName {
	return types.NamespacedName{Namespace: namespace, Name: name}
}
