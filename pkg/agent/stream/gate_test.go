package stream

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/digest"
)

// store plays the API server and the controller.
type store struct {
	*testing.T
	gate      Gate
	records   map[string]*v1alpha1.PolicyRecord
	term, seq int64
	uids      int
}

// following returns a gate that has passed a policy and a batch.
func following(t *testing.T) *store {
	s := &store{T: t, records: map[string]*v1alpha1.PolicyRecord{}, term: 2}
	s.write("policy")
	s.write("pods")
	s.checkpoint()
	s.passes(s.gate.Replace(s.list()), "pods policy")
	return s
}

// write makes a record's next version, of the type that its name starts with.
func (s *store) write(name string) *v1alpha1.PolicyRecord {
	record := &v1alpha1.PolicyRecord{Spec: v1alpha1.RecordSpec{Type: v1alpha1.RecordPolicy, Term: s.term}}
	switch {
	case strings.HasPrefix(name, "pods"):
		record.Spec.Type = v1alpha1.RecordEndpoints
	case strings.HasPrefix(name, "labels"):
		record.Spec.Type = v1alpha1.RecordNamespace
	case name == v1alpha1.CheckpointName:
		record.Spec.Type = v1alpha1.RecordCheckpoint
	}
	if old := s.records[name]; old != nil {
		record.ObjectMeta = old.ObjectMeta
	} else {
		s.uids++
		record.Name, record.UID = name, types.UID(strconv.Itoa(s.uids))
	}
	record.Generation++
	s.records[name] = record
	return record
}

func (s *store) checkpoint() *v1alpha1.PolicyRecord {
	var sum digest.Sum
	for _, record := range s.records {
		sum += digest.Of(record)
	}
	s.seq++
	record := s.write(v1alpha1.CheckpointName)
	record.Spec.Seq, record.Spec.Checkpoint = s.seq, &v1alpha1.Checkpoint{Digest: sum.String()}
	return record
}

func (s *store) list() []*v1alpha1.PolicyRecord { return slices.Collect(maps.Values(s.records)) }

func (s *store) put(name string) Change { return s.gate.Put(s.write(name)) }

func (s *store) commit() Change { return s.gate.Put(s.checkpoint()) }

func (s *store) remove(name string) {
	delete(s.records, name)
	s.gate.Delete(name)
}

// passes demands the latest versions of the named records. A deletion is "-name".
func (s *store) passes(change Change, want string) {
	s.Helper()
	var got []string
	for name, record := range change {
		if record != s.records[name] {
			s.Errorf("%s passed in another version than the stored one", name)
		}
		if record == nil {
			name = "-" + name
		}
		got = append(got, name)
	}
	if slices.Sort(got); change == nil || strings.Join(got, " ") != want {
		s.Fatalf("%q passed (a change: %t), want %q", got, change != nil, want)
	}
}

func (s *store) holds(change Change) {
	s.Helper()
	if change != nil {
		s.Fatalf("%q passed, want nothing", slices.Sorted(maps.Keys(change)))
	}
}

func TestNothingPassesBeforeTheFirstCheckpoint(t *testing.T) {
	s := &store{T: t, records: map[string]*v1alpha1.PolicyRecord{}}
	s.holds(s.gate.Replace(nil))
	s.holds(s.put("pods"))
	s.holds(s.put("policy"))
	if s.gate.InForce() != nil || s.gate.Following() {
		t.Error("the gate claims a checkpoint")
	}
	s.passes(s.commit(), "pods policy")
}

func TestAnEmptyClusterHasACheckpointToo(t *testing.T) {
	s := &store{T: t, records: map[string]*v1alpha1.PolicyRecord{}}
	s.passes(s.commit(), "")
}

func TestBatchesPassAtOnceAndTheRestAtACheckpoint(t *testing.T) {
	s := following(t)
	s.holds(s.put("policy"))
	s.holds(s.put("labels"))
	s.passes(s.put("pods"), "pods")
	s.passes(s.put("pods-new"), "pods-new")
	s.holds(s.gate.Put(s.records["pods"])) // a change to metadata alone
	s.holds(s.put("policy"))
	s.passes(s.commit(), "labels policy")
	if got, want := *s.gate.InForce(), (v1alpha1.CheckpointRef{Term: s.term, Seq: s.seq}); got != want {
		t.Errorf("%v is in force, want %v", got, want)
	}
	s.passes(s.commit(), "")
}

func TestADoubtHoldsEverythingUntilTheNextMatch(t *testing.T) {
	for name, test := range map[string]struct {
		doubt func(*store)
		then  string
	}{
		"a policy is deleted":       {func(s *store) { s.remove("policy") }, "-policy pods"},
		"the checkpoint is deleted": {func(s *store) { s.remove(v1alpha1.CheckpointName) }, "pods"},
		"everything is deleted and written again": {func(s *store) {
			for name := range s.records {
				s.remove(name)
			}
			s.holds(s.gate.Replace(nil))
			s.holds(s.put("policy"))
		}, "pods policy"},
		"a checkpoint counts a record that was missed": {func(s *store) {
			missed := s.write("policy")
			s.holds(s.commit())
			s.holds(s.gate.Put(missed))
		}, "pods policy"},
		"a checkpoint has no digest": {func(s *store) { s.holds(s.put(v1alpha1.CheckpointName)) }, "pods"},
		"a deposed leader writes a batch": {func(s *store) {
			s.term--
			s.holds(s.put("pods"))
			s.term++
		}, "pods"},
		"a batch is another object of the same name": {func(s *store) {
			delete(s.records, "pods")
			s.holds(s.put("pods"))
		}, "pods"},
		"a list is from the middle of a round": {func(s *store) {
			s.write("policy")
			s.holds(s.gate.Replace(s.list()))
		}, "pods policy"},
		"a list lacks a record": {func(s *store) {
			delete(s.records, "policy")
			s.holds(s.gate.Replace(s.list()))
		}, "-policy pods"},
	} {
		t.Run(name, func(t *testing.T) {
			s := following(t)
			inForce := *s.gate.InForce()
			test.doubt(s)
			s.holds(s.put("pods"))
			if s.gate.Following() || *s.gate.InForce() != inForce {
				t.Error("the gate has moved on")
			}
			s.passes(s.commit(), test.then)
			s.passes(s.put("pods"), "pods")
		})
	}
}

func TestARestoreOfEtcdIsFollowed(t *testing.T) {
	s := following(t)
	backup := maps.Clone(s.records)
	s.put("policy")
	s.put("pods")
	s.commit()
	s.commit()

	// The same generations now come round again, with other content.
	s.records, s.term, s.seq = backup, 1, 0
	s.write("policy")
	s.write("pods")
	s.checkpoint()
	s.passes(s.gate.Replace(s.list()), "pods policy")
	s.passes(s.put("pods"), "pods")
}

func TestDeletedRecordsAreForgotten(t *testing.T) {
	s := following(t)
	for i := range 100 {
		name := "pods-" + strconv.Itoa(i)
		s.put(name)
		s.remove(name)
		s.passes(s.commit(), "-"+name)
	}
	if len(s.gate.seen) != 2 || len(s.gate.held) != 0 {
		t.Errorf("the gate remembers %d records and holds %d, want 2 and 0", len(s.gate.seen), len(s.gate.held))
	}
}
