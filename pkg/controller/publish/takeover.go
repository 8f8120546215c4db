package publish

import (
	"maps"
	"slices"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/digest"
)

// fenceWrite raises the term and commits nothing: it repeats the old digest. If
// the last leader stopped in mid-round that no longer matches, and agents hold
// still until this leader's first checkpoint. So the selectors of overwritten
// policies, which are lost, are not needed either.
func (p *Publisher) fenceWrite() *Write {
	r := p.checkpoint
	if !r.free() {
		return nil
	}
	// With no checkpoint the records may be what is left of a deletion.
	spec := v1alpha1.RecordSpec{
		Type:       v1alpha1.RecordCheckpoint,
		Summary:    "not committed yet",
		Seq:        p.history.seq,
		Checkpoint: &v1alpha1.Checkpoint{Digest: (^digest.Sum(0)).String()},
	}
	if r.have != nil && r.have.spec.Checkpoint != nil {
		spec = *r.have.spec
	}
	p.term = p.history.term + 1
	return p.issue(r, spec)
}

// adopt takes the stored records for the committed state, and has the first
// round compare all of them with the resolver.
func (p *Publisher) adopt() {
	p.phase = leading
	p.resolver.Track()
	p.pending.since = p.now
	if p.history.foreign > p.fence || p.checkpoint.have.spec.Checkpoint.Digest != p.sum.String() {
		p.uncommitted, p.pending.recovers = p.now, true
	}
	for _, name := range slices.Sorted(maps.Keys(p.records)) {
		r := p.records[name]
		if r == p.checkpoint || r.have == nil {
			continue
		}
		spec := r.have.spec
		number, numbered := batchNumber(name, spec.Namespace)
		switch {
		case spec.Policy != nil && name == PolicyName(resolve.KeyOf(spec.Policy.Source)) && resolve.Sound(spec.Policy):
			r.want = spec
			p.resolver.Hold(spec.Policy)
			p.pending.addPolicy(p.now, resolve.KeyOf(spec.Policy.Source))
		case spec.Type == v1alpha1.RecordNamespace && name == namespaceName(spec.Namespace):
			r.want = spec
			p.space(spec.Namespace).known = true
			p.resolver.SetViews(spec.Namespace, spec.NamespaceLabels)
			p.pending.addNamespace(p.now, spec.Namespace)
		case spec.Type == v1alpha1.RecordEndpoints && numbered:
			p.adoptBatch(r, number)
			p.pending.addNamespace(p.now, spec.Namespace)
		}
		p.owe(r)
	}
}

func (p *Publisher) adoptBatch(r *record, number int) {
	s := p.space(r.have.spec.Namespace)
	s.nextBatch = max(s.nextBatch, number+1)
	b := s.addBatch(r)
	for _, group := range r.have.spec.Endpoints {
		for _, endpoint := range group.Pods {
			if pod := p.resolver.Pod(s.name, endpoint.Name); pod != nil && p.homes[pod] == nil && digest.Pod(pod.UID) == endpoint.ID {
				b.pods = append(b.pods, pod)
				p.homes[pod] = b
			}
		}
	}
	b.weight = weigh(r.have.spec.Endpoints)
	p.checkRoom(b)
	p.list(b, addressesIn(r.have))
}
