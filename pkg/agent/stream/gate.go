// Package stream decides when the records on a watch may take effect, so that
// a node only ever enforces a state that the controller committed.
package stream

import (
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/digest"
)

// Change holds records, by name, that must take effect together. A nil record
// was deleted.
type Change map[string]*v1alpha1.PolicyRecord

// Gate holds records back until it is safe to apply them. Endpoint batches pass
// as they come, and all else at a checkpoint whose digest matches. After
// anything that could mean that records are missing, nothing passes until then.
// Its methods return what passes, or nil. The zero Gate is ready for use.
type Gate struct {
	seen    map[string]version
	sum     digest.Sum
	held    Change
	inForce *v1alpha1.CheckpointRef
	// following is true from a matching checkpoint until the next doubt.
	following bool
}

type version struct {
	uid        types.UID
	generation int64
	share      digest.Sum
	batch      bool
}

// InForce returns the last checkpoint that matched, or nil before the first.
func (g *Gate) InForce() *v1alpha1.CheckpointRef { return g.inForce }

// Following reports whether batches pass as they come.
func (g *Gate) Following() bool { return g.following }

// Put takes a record that was created or updated.
func (g *Gate) Put(record *v1alpha1.PolicyRecord) Change {
	if record.Name == v1alpha1.CheckpointName {
		return g.commit(record)
	}
	previous, known := g.seen[record.Name]
	if known && previous.uid == record.UID && previous.generation == record.Generation {
		return nil
	}
	if g.hold(record); record.Spec.Type != v1alpha1.RecordEndpoints {
		return nil
	}
	// A deposed leader wrote this, or it took the place of another record.
	if g.following && (record.Spec.Term < g.inForce.Term || known && (!previous.batch || previous.uid != record.UID)) {
		g.following = false
	}
	if !g.following {
		return nil
	}
	delete(g.held, record.Name)
	return Change{record.Name: record}
}

// Delete takes a record's deletion. It may be the first of many by someone who
// is not the controller, so it never passes by itself.
func (g *Gate) Delete(name string) {
	g.following = false
	if previous, known := g.seen[name]; known {
		g.sum -= previous.share
		delete(g.seen, name)
		g.held[name] = nil
	}
}

// Replace takes a list of all records. None counts as known already: after a
// restore of etcd, a generation can come round again with other content.
func (g *Gate) Replace(records []*v1alpha1.PolicyRecord) Change {
	g.following = false
	var checkpoint *v1alpha1.PolicyRecord
	listed := make(map[string]bool, len(records))
	for _, record := range records {
		if record.Name == v1alpha1.CheckpointName {
			checkpoint = record
			continue
		}
		listed[record.Name] = true
		g.hold(record)
	}
	for name := range g.seen {
		if !listed[name] {
			g.Delete(name)
		}
	}
	if checkpoint == nil {
		return nil
	}
	return g.commit(checkpoint)
}

// hold keeps a record for the next checkpoint.
func (g *Gate) hold(record *v1alpha1.PolicyRecord) {
	if g.seen == nil {
		g.seen = map[string]version{}
	}
	if g.held == nil {
		g.held = Change{}
	}
	share := digest.Of(record)
	g.sum += share - g.seen[record.Name].share
	g.seen[record.Name] = version{record.UID, record.Generation, share, record.Spec.Type == v1alpha1.RecordEndpoints}
	g.held[record.Name] = record
}

func (g *Gate) commit(checkpoint *v1alpha1.PolicyRecord) Change {
	g.following = checkpoint.Spec.Checkpoint != nil && checkpoint.Spec.Checkpoint.Digest == g.sum.String()
	if !g.following {
		return nil
	}
	// A lower number than before is fine: etcd may have been restored.
	g.inForce = &v1alpha1.CheckpointRef{Term: checkpoint.Spec.Term, Seq: checkpoint.Spec.Seq}
	change := g.held
	g.held = Change{}
	if change == nil {
		return Change{}
	}
	return change
}
