package publish

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Verb is a kind of write.
type Verb string

// The verbs.
const (
	Create Verb = "create"
	Update Verb = "update"
	Delete Verb = "delete"
)

// Write is one request to the API server. An update or a deletion must carry
// the record's resourceVersion as its precondition.
type Write struct {
	Verb Verb
	// Record shares memory with the publisher, and must not be changed.
	Record *v1alpha1.PolicyRecord

	record *record
	since  time.Time
	need   need
	addrs  []netip.Addr
}

const (
	firstRetry = 20 * time.Millisecond
	lastRetry  = 2 * time.Second
	// After outageFailures in a row, one retry goes out each outageProbe.
	outageFailures = 16
	outageProbe    = 100 * time.Millisecond
	// maxConflict is how long the watch may take to explain a conflict.
	maxConflict = 2 * time.Minute
)

// retryPace keeps thousands of failed writes from hammering a sick server.
type retryPace struct {
	failures int
	next     time.Time
}

// plan returns the write that a record needs, or settles it if there is none.
func (p *Publisher) plan(r *record) *Write {
	switch {
	case r.batch != nil:
		return p.planBatch(r.batch)
	case r.want != nil && !r.holds(r.want):
		return p.issue(r, *r.want)
	case r.want == nil && r.have != nil && r.have.encumbered:
		return p.issue(r, *r.have.spec) // a finalizer would outlast the deletion
	case r.want == nil && r.have != nil:
		write := p.issue(r, v1alpha1.RecordSpec{Type: r.have.spec.Type})
		write.Verb = Delete
		return write
	}
	p.settle(r)
	return nil
}

func (p *Publisher) settle(r *record) {
	p.setDebt(r, oweNothing)
	r.since = time.Time{}
	p.schedule(r)
	p.forget(r)
}

// holds reports whether what is stored is known to say what a spec does.
func (r *record) holds(spec *v1alpha1.RecordSpec) bool {
	return r.have != nil && !r.unsure && !r.have.encumbered && sameFact(r.have.spec, spec)
}

func sameFact(a, b *v1alpha1.RecordSpec) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.Type == b.Type && a.Namespace == b.Namespace &&
		sameGroups(a.Endpoints, b.Endpoints) &&
		(len(a.NamespaceLabels)+len(b.NamespaceLabels) == 0 || equality.Semantic.DeepEqual(a.NamespaceLabels, b.NamespaceLabels)) &&
		(a.Policy == b.Policy || equality.Semantic.DeepEqual(a.Policy, b.Policy))
}

func (p *Publisher) issue(r *record, spec v1alpha1.RecordSpec) *Write {
	spec.Term = p.term
	spec.Triggered = nil
	if !r.since.IsZero() {
		spec.Triggered = &metav1.MicroTime{Time: r.since}
	}
	write := &Write{
		Verb:   Create,
		Record: &v1alpha1.PolicyRecord{ObjectMeta: metav1.ObjectMeta{Name: r.name}, Spec: spec},
		record: r,
		since:  r.since,
	}
	if r.have != nil {
		write.Verb, write.Record.ResourceVersion = Update, strconv.FormatUint(r.version, 10)
	} else {
		p.creating++
	}
	r.writing, r.covered, r.since = true, true, time.Time{}
	return write
}

// Done takes a write's result: the error, or the metadata of the record as it
// was stored, which a deletion does not need.
func (p *Publisher) Done(now time.Time, write *Write, result metav1.ObjectMeta, err error) {
	p.now = now
	r := write.record
	r.writing = false
	if write.Verb == Create {
		p.creating--
	}
	if err == nil {
		p.succeeded(write, result)
	} else {
		p.failed(write, err)
	}
	p.schedule(r)
	if early := r.early; early != nil {
		r.early = nil
		p.sight(r, *early)
	}
	p.forget(r)
}

func (p *Publisher) succeeded(write *Write, result metav1.ObjectMeta) {
	r := write.record
	p.retries = retryPace{}
	r.unsure, r.failures, r.conflicted = false, 0, time.Time{}
	if write.Verb == Delete {
		p.store(r, nil)
	} else {
		r.version = ParseVersion(result.ResourceVersion)
		p.store(r, storedOf(&v1alpha1.PolicyRecord{ObjectMeta: result, Spec: write.Record.Spec}))
	}
	if r == p.checkpoint {
		p.checkpointWritten(&write.Record.Spec)
		return
	}
	if r.batch == nil || write.Verb == Create {
		since(&p.uncommitted, p.now)
		since(&p.uncommitted, write.since)
	}
	if r.covered && (r.debt != oweDeletion || r.have == nil) {
		p.setDebt(r, oweNothing)
	}
	if r.batch != nil {
		p.batchWritten(r.batch, write.addrs)
	}
}

func (p *Publisher) failed(write *Write, err error) {
	r := write.record
	since(&r.since, write.since)
	if refusal(err) && write.Verb != Delete && p.refuse(r, err) {
		return
	}
	r.unsure = true
	r.retryAt = p.now.Add(min(firstRetry<<min(r.failures, 10), lastRetry))
	r.failures++
	p.retries.failures++

	if !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) {
		r.conflicted = time.Time{}
	} else if since(&r.conflicted, p.now); p.now.Sub(r.conflicted) > maxConflict && p.err == nil {
		p.err = fmt.Errorf("for %v the watch has not shown the change to PolicyRecord %s: %w", maxConflict, r.name, err)
	}
	switch {
	case r == p.checkpoint && p.phase == leading:
		since(&p.uncommitted, write.since)
		p.unpark() // the next attempt may have to wait for some of them
	case r.batch != nil:
		r.batch.need = max(r.batch.need, write.need)
		if write.Verb == Create {
			p.owe(r) // it may exist, and the digest has to know
		}
	}
}

// refusal reports whether the server will never take this content.
func refusal(err error) bool {
	return apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsRequestEntityTooLargeError(err) ||
		// etcd's limit comes through as an internal error.
		strings.Contains(err.Error(), "request is too large") || strings.Contains(err.Error(), "message larger than max")
}

func (p *Publisher) resumeRetries() {
	for queue := &p.queues[retryQueue]; len(*queue) > 0 && !later((*queue)[0].at, p.retries.next).After(p.now); {
		r := (*queue)[0]
		r.retryAt = time.Time{}
		p.schedule(r)
		if p.retries.failures >= outageFailures {
			p.retries.next = p.now.Add(outageProbe)
		}
	}
}
