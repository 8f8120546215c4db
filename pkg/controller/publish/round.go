package publish

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/translate"
)

// pending is the changes that wait for the next round.
type pending struct {
	since      time.Time
	recovers   bool
	policies   sets.Set[resolve.PolicyKey]
	namespaces sets.Set[string]
}

func (c *pending) addPolicy(now time.Time, key resolve.PolicyKey) {
	since(&c.since, now)
	if c.policies == nil {
		c.policies = sets.New[resolve.PolicyKey]()
	}
	c.policies.Insert(key)
}

func (c *pending) addNamespace(now time.Time, name string) {
	since(&c.since, now)
	if c.namespaces == nil {
		c.namespaces = sets.New[string]()
	}
	c.namespaces.Insert(name)
}

// round takes agents from one snapshot of the policies and namespaces to the
// next. Until it ends, pods are tagged for both.
type round struct {
	since time.Time
	// changes says that the snapshots differ.
	changes bool
	// recovers says that the records did not add up to the checkpoint at takeover.
	recovers   bool
	policies   map[*record]*revision
	namespaces []string
	// superseded are the policies to release at the end.
	superseded []*v1alpha1.Policy
}

func (p *Publisher) followPolicies() {
	for _, key := range p.resolver.TakePolicies() {
		p.pending.addPolicy(p.now, key)
	}
	for _, name := range p.resolver.TakeNamespaces() {
		p.pending.addNamespace(p.now, name)
	}
	for key, at := range p.refused {
		if !at.After(p.now) {
			delete(p.refused, key)
			p.pending.addPolicy(p.now, key)
		}
	}
}

func (p *Publisher) beginRound() {
	changes := p.pending
	p.pending = pending{}
	p.round = &round{since: changes.since, recovers: changes.recovers, policies: make(map[*record]*revision, len(changes.policies))}
	// In the order of their writes, which keeps a large round in the CPU's cache.
	namespaces := sets.List(changes.namespaces)
	for _, key := range slices.SortedFunc(maps.Keys(changes.policies), resolve.PolicyKey.Compare) {
		p.revisePolicy(key)
	}
	for _, name := range namespaces {
		p.reviseNamespace(name)
	}
	for _, pod := range p.resolver.TakeRetagged() {
		if b := p.homes[pod]; b != nil {
			p.owe(b.record)
		}
	}
	// Placing a pod tags it, so this comes once all of the sets are held.
	for _, name := range namespaces {
		p.placeWaiting(p.spaces[name])
	}
	if !p.round.changes {
		return
	}
	// The new policies must not meet pods as they were before those were written.
	for r := range p.unflushed {
		if r.writing && r.batch.need < needRemoval {
			p.setDebt(r, oweWrite)
		} else {
			p.owe(r)
		}
	}
}

// revise changes what a policy's or a namespace's record should hold.
func (p *Publisher) revise(r *record, want *v1alpha1.RecordSpec) {
	r.want = want
	p.round.changes = true
	since(&r.since, p.round.since)
	p.owe(r)
}

func (p *Publisher) reviseNamespace(name string) {
	s, r := p.space(name), p.record(namespaceName(name))
	current, exists := p.resolver.NamespaceLabels(name)
	if s.gone = !exists; s.gone {
		for b := range s.batches {
			p.schedule(b.record)
		}
	}
	var want *v1alpha1.RecordSpec
	p.faults.Delete(r.name)
	switch size := labelBytes(current); {
	case size > MaxRecordBytes:
		// Its old labels, or some of its new ones, could get it past a Deny rule.
		p.faults.Insert(r.name)
		p.options.Report(Outcome{
			Source: v1alpha1.Source{Kind: translate.KindNamespace, Name: name},
			Fault:  fmt.Sprintf("the namespace and its pods are not published, because its labels take %d bytes, and the limit is %d", size, MaxRecordBytes),
		})
	case exists:
		want = &v1alpha1.RecordSpec{Type: v1alpha1.RecordNamespace, Namespace: name, NamespaceLabels: current, Summary: count(len(current), "label")}
	case s.records > 0:
		want = r.want // it outlives the namespace's batches
	}
	s.known = want != nil
	p.round.namespaces = append(p.round.namespaces, name)
	if !sameFact(r.want, want) {
		p.resolver.SetViews(name, views(r.want, want)...)
		p.revise(r, want)
	}
	p.forget(r)
}

func labelBytes(set labels.Set) (size int) {
	for key, value := range set {
		size += len(`"":"",`) + len(key) + len(value)
	}
	return size
}

func views(specs ...*v1alpha1.RecordSpec) []labels.Set {
	var versions []labels.Set
	for _, spec := range specs {
		if spec != nil {
			versions = append(versions, spec.NamespaceLabels)
		}
	}
	return versions
}

func (p *Publisher) checkpointWrite() *Write {
	p.checkpoint.since, p.uncommitted = p.uncommitted, time.Time{}
	return p.issue(p.checkpoint, v1alpha1.RecordSpec{
		Type:       v1alpha1.RecordCheckpoint,
		Summary:    fmt.Sprintf("term %d, seq %d", p.term, p.history.seq+1),
		Seq:        p.history.seq + 1,
		Observed:   p.options.Sources.Positions(),
		Checkpoint: &v1alpha1.Checkpoint{Digest: p.sum.String()},
	})
}

func (p *Publisher) checkpointWritten(spec *v1alpha1.RecordSpec) {
	if p.phase == fencing {
		p.phase, p.fence = fenced, p.checkpoint.version
		p.checkTerm()
		return
	}
	p.history.seq = max(p.history.seq, spec.Seq)
	if p.round != nil {
		p.endRound()
	}
	p.unpark()
}

func (p *Publisher) unpark() {
	for parked := &p.queues[parkedQueue]; len(*parked) > 0; {
		p.schedule((*parked)[0])
	}
}

// closing reports whether a checkpoint is all that is left to write, or nearly.
// A batch that was created now could land on either side of it.
func (p *Publisher) closing() bool {
	return p.checkpoint.writing || !p.uncommitted.IsZero() && p.debts[oweWrite] == 0
}

// endRound lets batches lose the sets that only the old snapshot needed.
func (p *Publisher) endRound() {
	ended := p.round
	p.round = nil
	for _, policy := range ended.superseded {
		p.resolver.Release(policy)
	}
	for _, name := range ended.namespaces {
		var want *v1alpha1.RecordSpec
		if r := p.records[namespaceName(name)]; r != nil {
			want = r.want
		}
		p.resolver.SetViews(name, views(want)...)
		p.tidy(p.spaces[name])
	}
	for _, pod := range p.resolver.TakeRetagged() {
		if b := p.homes[pod]; b != nil {
			p.mark(b, needLoss)
		}
	}
	for r, revision := range ended.policies {
		if revision.outcome.Fault != "" {
			p.faults.Insert(r.name)
		}
		p.options.Report(revision.outcome)
	}
}
