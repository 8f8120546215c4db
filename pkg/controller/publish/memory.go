package publish

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
)

// Snapshot returns, sorted by name, the records that a controller would publish
// for a cluster of these objects. It takes what resolve.Resolver.Apply does. A
// pod is published if it has an address and its Namespace is among the objects.
func Snapshot(objects []runtime.Object) []*v1alpha1.PolicyRecord {
	resolver := resolve.New()
	for _, object := range objects {
		resolver.Apply(object)
	}
	var store MemoryStore
	publisher := New(resolver, Options{})
	publisher.Lead()
	store.Drain(publisher, time.Unix(0, 0), nil)
	return store.List()
}

// MemoryStore keeps records as an API server does, with UIDs, generations and
// preconditions. The zero value is empty.
type MemoryStore struct {
	records map[string]*v1alpha1.PolicyRecord
	version uint64
}

// Event is one entry of the records' watch. The record must not be changed.
type Event struct {
	Type   watch.EventType
	Record *v1alpha1.PolicyRecord
}

// ShowTo hands an event to a publisher.
func (e Event) ShowTo(publisher *Publisher, now time.Time) {
	if e.Type == watch.Deleted {
		publisher.ObserveDeletion(now, e.Record.Name, e.Record.ResourceVersion)
	} else {
		publisher.Observe(now, e.Record)
	}
}

// Version is the store's current resourceVersion.
func (s *MemoryStore) Version() string { return strconv.FormatUint(s.version, 10) }

// List returns the records, sorted by name. They must not be changed.
func (s *MemoryStore) List() []*v1alpha1.PolicyRecord {
	return slices.SortedFunc(maps.Values(s.records), func(a, b *v1alpha1.PolicyRecord) int { return strings.Compare(a.Name, b.Name) })
}

// Apply performs a write, a publisher's or anyone's, and returns its event.
func (s *MemoryStore) Apply(verb Verb, object *v1alpha1.PolicyRecord) (Event, error) {
	resource := v1alpha1.Resource("policyrecords")
	old := s.records[object.Name]
	switch {
	case verb == Create && old != nil:
		return Event{}, apierrors.NewAlreadyExists(resource, object.Name)
	case verb != Create && old == nil:
		return Event{}, apierrors.NewNotFound(resource, object.Name)
	case verb != Create && old.ResourceVersion != object.ResourceVersion:
		return Event{}, apierrors.NewConflict(resource, object.Name, errors.New("the record has changed"))
	}
	if s.records == nil {
		s.records = map[string]*v1alpha1.PolicyRecord{}
	}
	s.version++
	record := *object
	event := Event{watch.Modified, &record}
	s.records[record.Name] = &record
	switch verb {
	case Create:
		event.Type, record.UID, record.Generation = watch.Added, types.UID("record-"+s.Version()), 1
	case Update:
		record.UID, record.Generation = old.UID, old.Generation+1
	case Delete:
		event.Type, record = watch.Deleted, *old
		delete(s.records, record.Name)
	}
	record.ResourceVersion = s.Version()
	return event, nil
}

// Drain performs a leading publisher's writes, one at a time and skipping over
// its waits, until it has no more. It shows each event to the publisher and then
// to watcher, if set, and returns the time reached. The publisher must have seen
// all earlier events, or a Relist.
func (s *MemoryStore) Drain(publisher *Publisher, now time.Time, watcher func(Event)) time.Time {
	for {
		write := publisher.Next(now)
		if write == nil {
			wake := publisher.wakeForWrites()
			if wake.IsZero() {
				return now
			}
			now = later(now, wake)
			continue
		}
		event, err := s.Apply(write.Verb, write.Record)
		if err != nil {
			publisher.Done(now, write, metav1.ObjectMeta{}, err)
			continue
		}
		publisher.Done(now, write, event.Record.ObjectMeta, nil)
		event.ShowTo(publisher, now)
		if watcher != nil {
			watcher(event)
		}
	}
}
