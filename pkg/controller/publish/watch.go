package publish

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/digest"
)

// ErrDeposed is a publisher's error once another leader has raised the term.
var ErrDeposed = errors.New("another controller has taken over")

// history is the high-water marks of all that the watch has shown.
type history struct {
	term, seq int64
	// watched is the last resourceVersion seen, and foreign the last that was
	// not the echo of a write.
	watched, foreign uint64
	// marks are the positions that earlier leaders had reached in the sources.
	marks map[string]uint64
}

// sighting is a record's state at a version; have is nil after a deletion.
type sighting struct {
	version uint64
	have    *stored
}

// ParseVersion reads a resourceVersion. Those of one resource can be compared.
func ParseVersion(resourceVersion string) uint64 {
	version, _ := strconv.ParseUint(resourceVersion, 10, 64) // an empty one comes first
	return version
}

func storedOf(object *v1alpha1.PolicyRecord) *stored {
	spec := object.Spec
	return &stored{
		share: digest.Of(object), spec: &spec,
		encumbered: len(object.Finalizers)+len(object.OwnerReferences) > 0,
	}
}

// Observe takes a record that the watch shows as added or changed.
func (p *Publisher) Observe(now time.Time, object *v1alpha1.PolicyRecord) {
	p.now = now
	version := ParseVersion(object.ResourceVersion)
	p.history.term = max(p.history.term, object.Spec.Term)
	p.history.watched = max(p.history.watched, version)
	p.checkTerm()
	if p.phase != leading {
		for resource, text := range object.Spec.Observed {
			// A mark from after the record's own write came out of a backup.
			if mark := ParseVersion(text); mark <= version {
				p.history.marks[resource] = max(p.history.marks[resource], mark)
			}
		}
	}
	if r := p.record(object.Name); version > r.version {
		p.sight(r, sighting{version, storedOf(object)})
	}
}

// ObserveDeletion takes a deletion that the watch shows.
func (p *Publisher) ObserveDeletion(now time.Time, name, resourceVersion string) {
	p.now = now
	version := ParseVersion(resourceVersion)
	p.history.watched = max(p.history.watched, version)
	if r := p.records[name]; r != nil {
		p.sight(r, sighting{version: version})
	}
}

// Relist takes all of the records as they were at a resourceVersion.
func (p *Publisher) Relist(now time.Time, objects []*v1alpha1.PolicyRecord, resourceVersion string) {
	if version := ParseVersion(resourceVersion); version < p.history.watched && p.err == nil {
		p.err = fmt.Errorf("the records went back from resourceVersion %d to %d, as after a restore of etcd", p.history.watched, version)
	}
	present := sets.New[string]()
	for _, object := range objects {
		present.Insert(object.Name)
		p.Observe(now, object)
	}
	for name := range p.records {
		if !present.Has(name) {
			p.ObserveDeletion(now, name, resourceVersion)
		}
	}
	p.history.watched = max(p.history.watched, ParseVersion(resourceVersion))
	p.doubt(ParseVersion(resourceVersion)) // a record may have come and gone unseen
}

// doubt calls for a checkpoint, since agents may have frozen at a version.
func (p *Publisher) doubt(version uint64) {
	p.history.foreign = max(p.history.foreign, version)
	if p.phase == leading {
		since(&p.uncommitted, p.now)
	}
}

func (p *Publisher) checkTerm() {
	if p.phase >= fenced && p.history.term > p.term && p.err == nil {
		p.err = fmt.Errorf("%w: term %d follows this one's %d", ErrDeposed, p.history.term, p.term)
	}
}

// sight takes in what the watch says of a record. Unless that is an echo, the
// record is checked, and a checkpoint follows to release frozen agents.
func (p *Publisher) sight(r *record, seen sighting) {
	switch {
	case r.writing:
		if r.have == nil && r.early != nil && seen.have == nil {
			p.doubt(seen.version) // it has come and gone during its creation
		}
		r.early = &seen
		return
	case seen.version <= r.version:
		return
	}
	r.version = seen.version
	if r.have != nil || seen.have != nil {
		p.store(r, seen.have)
		r.unsure, r.retryAt, r.conflicted = false, time.Time{}, time.Time{}
		p.doubt(seen.version)
		if seen.have != nil {
			p.history.seq = max(p.history.seq, seen.have.spec.Seq)
		}
		if r.batch != nil {
			p.list(r.batch, addressesIn(r.have))
		}
		if p.phase == leading && r != p.checkpoint {
			p.owe(r)
		}
		p.schedule(r)
	}
	p.forget(r)
}

// forget drops a name that is neither stored nor wanted. A deleted record stays
// until the watch has passed its last version, to tell echoes from news.
func (p *Publisher) forget(r *record) {
	if r.have != nil || r.want != nil || r.batch != nil || r.debt != oweNothing || r == p.checkpoint {
		return
	}
	if s := r.leaves; s != nil {
		r.leaves = nil
		if s.records--; s.records == 0 && s.gone {
			p.pending.addNamespace(p.now, s.name)
		}
	}
	if p.history.watched >= r.version {
		r.dequeue()
		delete(p.records, r.name)
	}
}
