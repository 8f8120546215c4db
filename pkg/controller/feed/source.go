package feed

import (
	"context"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
)

const pageSize = 500

// Source says where objects come from.
type Source struct {
	// Resource is the plural name.
	Resource string
	cache.ListerWatcherWithContext
	// Optional makes a resource that is not served count as empty.
	Optional bool
}

// From returns the source of a resource in one namespace, or with "" in all. A
// field selector may narrow it.
func From(client cache.Getter, resource, namespace, fieldSelector string) Source {
	narrow := func(options *metav1.ListOptions) { options.FieldSelector = fieldSelector }
	return Source{Resource: resource, ListerWatcherWithContext: cache.NewFilteredListWatchFromClient(client, resource, namespace, narrow)}
}

// Handler takes a feed's news, under the hub's lock.
type Handler[F any] struct {
	Put     func(key types.NamespacedName, facts F)
	Delete  func(key types.NamespacedName, resourceVersion string)
	Replace func(keys []types.NamespacedName, facts []F, resourceVersion string)
}

// object is a pointer to an API type.
type object[T any] interface {
	*T
	runtime.Object
	metav1.Object
}

// New returns a feed that trims each object, outside the lock, for a handler.
// What trim keeps must not point at the object itself, which may be part of a page.
func New[T, F any, P object[T]](hub *Hub, source Source, trim func(P) F, handler Handler[F]) *Feed {
	f := &Feed{Resource: source.Resource, hub: hub, optional: source.Optional, example: P(new(T)), watch: source.WatchWithContext}
	f.store = &store[T, F, P]{f, trim, handler}
	f.clear = func() { handler.Replace(nil, nil, "") }
	f.list = func(ctx context.Context) (func(), string, error) {
		var keys []types.NamespacedName
		var facts []F
		// With no resourceVersion the list is a consistent read.
		for options := (metav1.ListOptions{Limit: pageSize}); ; {
			page, err := source.ListWithContext(ctx, options)
			if err != nil {
				return nil, "", err
			}
			err = meta.EachListItem(page, func(object runtime.Object) error {
				keys, facts = append(keys, keyOf(object.(P))), append(facts, trim(object.(P)))
				return nil
			})
			header := page.(metav1.ListInterface)
			if options.Continue = header.GetContinue(); options.Continue == "" || err != nil {
				version := header.GetResourceVersion()
				return func() { handler.Replace(keys, facts, version) }, version, err
			}
		}
	}
	return f
}

// store takes a reflector's events.
type store[T, F any, P object[T]] struct {
	*Feed
	trim    func(P) F
	handler Handler[F]
}

func keyOf(object metav1.Object) types.NamespacedName {
	return types.NamespacedName{Namespace: object.GetNamespace(), Name: object.GetName()}
}

func (s *store[T, F, P]) event(object P, deliver func()) error {
	s.hub.Change(func() {
		deliver()
		s.position, s.seen = object.GetResourceVersion(), object.GetResourceVersion()
	})
	return nil
}

func (s *store[T, F, P]) Add(object any) error {
	facts := s.trim(object.(P))
	return s.event(object.(P), func() { s.handler.Put(keyOf(object.(P)), facts) })
}

func (s *store[T, F, P]) Update(object any) error { return s.Add(object) }

func (s *store[T, F, P]) Delete(object any) error {
	last := object.(P)
	return s.event(last, func() { s.handler.Delete(keyOf(last), last.GetResourceVersion()) })
}

func (s *store[T, F, P]) Bookmark(resourceVersion string) error {
	s.hub.Change(func() { s.seen = resourceVersion })
	return nil
}

func (s *store[T, F, P]) Replace([]any, string) error { return nil } // the feed has listed
func (s *store[T, F, P]) Resync() error               { return nil }

// ByKey returns the handler of a consumer that only needs each object's current
// state. It calls set, with the zero F for an object that has gone.
func ByKey[F any](set func(types.NamespacedName, F)) Handler[F] {
	known := sets.New[types.NamespacedName]()
	var h Handler[F]
	h.Put = func(key types.NamespacedName, facts F) {
		known.Insert(key)
		set(key, facts)
	}
	h.Delete = func(key types.NamespacedName, _ string) {
		known.Delete(key)
		set(key, *new(F))
	}
	h.Replace = func(keys []types.NamespacedName, facts []F, _ string) {
		gone := known
		known = make(sets.Set[types.NamespacedName], len(keys))
		for i, key := range keys {
			gone.Delete(key)
			h.Put(key, facts[i])
		}
		for key := range gone {
			h.Delete(key, "")
		}
	}
	return h
}
