// Package publish decides which PolicyRecords to write, and in what order, so
// that agents pass through no state but a true one.
//
// A Publisher is a state machine with no client, clock or lock. Its driver shows
// it the records' watch (Relist, Observe, ObserveDeletion), asks for writes
// (Next), performs any number of them at once, and reports back (Done).
package publish

import (
	"cmp"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/digest"
)

// The defaults of Options.
const (
	DefaultChunkSize   = 32
	DefaultBatchPeriod = time.Second
)

// Options tune a Publisher.
type Options struct {
	// ChunkSize is the most pods in a batch. Zero means the default.
	ChunkSize int
	// BatchPeriod is the longest that a pod's change waits for company.
	BatchPeriod time.Duration
	// Sources tells how fresh the resolver is. Nil means that it is up to date.
	Sources Sources
	// Report, if set, hears the fate of each version of each policy.
	Report func(Outcome)
}

// Sources is what feeds the resolver.
type Sources interface {
	// Positions returns a new map of each resource to the resourceVersion that
	// has been applied.
	Positions() map[string]string
	// Reached reports whether the resolver is at least as fresh as earlier
	// leaders were, by the positions that they left in the records.
	Reached(marks map[string]uint64) bool
	// Complete reports whether the resolver has all that its policies refer to.
	Complete() bool
}

// The resources that a batch's addresses come from, and whose positions it holds.
const (
	PodsResource   = "pods"
	ClaimsResource = "policynodes"
)

type upToDate struct{}

func (upToDate) Positions() map[string]string   { return nil }
func (upToDate) Reached(map[string]uint64) bool { return true }
func (upToDate) Complete() bool                 { return true }

// Outcome is what a checkpoint made of one version of a policy.
type Outcome struct {
	Source v1alpha1.Source
	// Published is false when an earlier version or a stub stands in for it.
	Published bool
	// Audit says that it is out of enforcement.
	Audit bool
	// Fault says why not all of it is enforced as written, if so.
	Fault string
}

type phase int

const (
	standingBy phase = iota
	fencing          // raising the checkpoint's term
	fenced           // waiting to see that, and for the sources
	leading
)

// Publisher keeps the records in step with a resolver, for one term at most.
type Publisher struct {
	resolver *resolve.Resolver
	options  Options
	phase    phase
	err      error
	now      time.Time

	records    map[string]*record
	checkpoint *record
	sum        digest.Sum
	history    history
	term       int64
	fence      uint64 // the resourceVersion of the write that raised the term

	queues  [queueKinds]queue
	retries retryPace

	watchers        int
	budget, ceiling budget

	round *round
	// debts counts the records that the next checkpoint waits for.
	debts    [debtKinds]int
	creating int
	// uncommitted is when something first called for a checkpoint, or zero.
	uncommitted time.Time
	pending     pending
	faults      sets.Set[string]
	refused     map[resolve.PolicyKey]time.Time

	spaces    map[string]*space
	homes     map[*resolve.Pod]*batch
	listed    map[netip.Addr]*batch
	unflushed sets.Set[*record]
	omitted   sets.Set[*resolve.Pod]
}

// New returns a publisher that only follows the watch, until Lead.
func New(resolver *resolve.Resolver, options Options) *Publisher {
	options.ChunkSize = cmp.Or(options.ChunkSize, DefaultChunkSize)
	if options.Sources == nil {
		options.Sources = upToDate{}
	}
	if options.Report == nil {
		options.Report = func(Outcome) {}
	}
	p := &Publisher{
		resolver:  resolver,
		options:   options,
		records:   map[string]*record{},
		budget:    budget{perSecond: WatchBudget},
		ceiling:   budget{perSecond: WatchCeiling},
		history:   history{marks: map[string]uint64{}},
		faults:    sets.New[string](),
		refused:   map[resolve.PolicyKey]time.Time{},
		spaces:    map[string]*space{},
		homes:     map[*resolve.Pod]*batch{},
		listed:    map[netip.Addr]*batch{},
		unflushed: sets.New[*record](),
		omitted:   sets.New[*resolve.Pod](),
	}
	p.checkpoint = p.record(v1alpha1.CheckpointName)
	return p
}

// Lead starts a term. The records must have been listed.
func (p *Publisher) Lead() {
	if p.phase == standingBy {
		p.phase = fencing
	}
}

// Err is set once the publisher has stopped for good.
func (p *Publisher) Err() error { return p.err }

// SetWatchers gives the number of agents, which the write budget is shared by.
func (p *Publisher) SetWatchers(agents int) { p.watchers = agents }

// Stats is a publisher's state in numbers.
type Stats struct {
	Leading                bool
	Term, Seq              int64
	Policies, Faulty, Pods int
	// Omitted is the number of pods that no record can hold.
	Omitted int
	// Backlog is the number of records that are due a write.
	Backlog int
}

// Stats returns the current numbers.
func (p *Publisher) Stats() Stats {
	stats := Stats{
		Leading: p.phase == leading, Term: p.term, Seq: p.history.seq,
		Policies: p.resolver.Policies(), Faulty: len(p.faults), Pods: len(p.homes), Omitted: len(p.omitted),
	}
	for _, queue := range p.queues[:idleQueue] {
		stats.Backlog += len(queue)
	}
	return stats
}

// Advance takes in the resolver's changes. Next does so too; a driver that has
// no room for another write calls this, so that waits are measured from now.
func (p *Publisher) Advance(now time.Time) {
	p.now = now
	if p.err != nil {
		return
	}
	if p.phase == fenced && p.history.watched >= p.fence && p.options.Sources.Reached(p.history.marks) && p.options.Sources.Complete() {
		p.adopt()
	}
	p.resumeRetries()
	if p.phase != leading {
		return
	}
	p.followPods()
	p.retireIdle()
	p.followPolicies()
	if p.round == nil && !p.checkpoint.writing && !p.pending.since.IsZero() && p.options.Sources.Complete() {
		p.beginRound()
	}
}

// Next returns a write to perform now, or nil.
func (p *Publisher) Next(now time.Time) *Write {
	for {
		p.Advance(now)
		switch {
		case p.err != nil:
			return nil
		case p.phase == fencing:
			return p.fenceWrite()
		case p.phase != leading:
			return nil
		}
		for r := p.pop(); r != nil; r = p.pop() {
			if write := p.plan(r); write != nil {
				return write
			}
		}
		if p.debts[oweWrite]+p.debts[oweDeletion]+p.creating > 0 || !p.checkpoint.free() {
			return nil
		}
		if !p.uncommitted.IsZero() {
			return p.checkpointWrite()
		}
		if p.round == nil {
			return nil
		}
		p.endRound() // it changed no record
	}
}

// pop returns the record whose turn it is, if any. Pod churn comes before the
// round, and what only tidies up comes last.
func (p *Publisher) pop() *record {
	p.budget.refill(p.now)
	p.ceiling.refill(p.now)
	funded := p.budget.funded()
	overdue := func(kind queueKind) bool {
		return p.ceiling.funded() && len(p.queues[kind]) > 0 && !p.queues[kind][0].at.Add(p.options.BatchPeriod).After(p.now)
	}
	// At the ceiling, new pods must not keep a deleted one listed for ever.
	removalFirst := overdue(removalQueue) && overdue(arrivalQueue) && p.queues[removalQueue][0].at.Before(p.queues[arrivalQueue][0].at)
	for _, turn := range [...]struct {
		kind queueKind
		open bool
	}{
		{urgentQueue, true},
		{arrivalQueue, funded && p.ceiling.funded() || overdue(arrivalQueue) && !removalFirst},
		{removalQueue, overdue(removalQueue)},
		{gainQueue, true},
		{factQueue, !p.checkpoint.writing},
		// A deletion freezes the agents, so it directly precedes the checkpoint.
		{deletionQueue, !p.checkpoint.writing && p.debts[oweWrite] == 0},
		{lossQueue, funded && overdue(lossQueue) && p.round == nil},
	} {
		if turn.open && len(p.queues[turn.kind]) > 0 {
			r := p.queues[turn.kind][0]
			r.dequeue()
			return r
		}
	}
	return nil
}

// Wake returns when Next, having returned nil, may have a write even if nothing
// happens until then. It is zero if there is no such time.
func (p *Publisher) Wake() time.Time {
	wake := p.wakeForWrites()
	for _, at := range p.refused {
		since(&wake, at)
	}
	return wake
}

// wakeForWrites leaves out the refused policies, which may be offered for ever.
func (p *Publisher) wakeForWrites() time.Time {
	var wake time.Time
	consider := func(at time.Time) { since(&wake, at) }
	period, allowed := p.options.BatchPeriod, p.ceiling.fundedAt()
	funded := later(p.budget.fundedAt(), allowed)
	for kind, queue := range p.queues {
		if len(queue) == 0 || p.err != nil {
			continue
		}
		switch at := queue[0].at; queueKind(kind) {
		case arrivalQueue:
			consider(later(at.Add(period), allowed))
			consider(funded)
		case removalQueue:
			consider(later(at.Add(period), allowed))
		case lossQueue:
			if p.round == nil {
				consider(later(at.Add(period), funded))
			}
		case retryQueue:
			consider(later(at, p.retries.next))
		case idleQueue:
			consider(at)
		}
	}
	return wake
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// since keeps the time of the oldest change.
func since(oldest *time.Time, at time.Time) {
	if oldest.IsZero() || !at.IsZero() && at.Before(*oldest) {
		*oldest = at
	}
}
