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

// Item is what is kept of an object.
type Item[F any] struct {
	Key   types.NamespacedName
	Facts F
}

// Handler takes a feed's news, under the hub's lock.
type Handler[F any] interface {
	Put(Item[F])
	Delete(key types.NamespacedName, resourceVersion string)
	Replace(items []Item[F], resourceVersion string)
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
	s := &store[T, F, P]{f, trim, handler}
	f.store = s
	f.clear = func() { handler.Replace(nil, "") }
	f.list = func(ctx context.Context) (func(), string, error) {
		var items []Item[F]
		// With no resourceVersion the list is a consistent read.
		for options := (metav1.ListOptions{Limit: pageSize}); ; {
			page, err := source.ListWithContext(ctx, options)
			if err != nil {
				return nil, "", err
			}
			err = meta.EachListItem(page, func(object runtime.Object) error {
				items = append(items, s.item(object.(P)))
				return nil
			})
			header := page.(metav1.ListInterface)
			if options.Continue = header.GetContinue(); options.Continue == "" || err != nil {
				version := header.GetResourceVersion()
				return func() { handler.Replace(items, version) }, version, err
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

func (s *store[T, F, P]) item(object P) Item[F] { return Item[F]{keyOf(object), s.trim(object)} }

func (s *store[T, F, P]) event(object P, deliver func()) error {
	s.hub.Change(func() {
		deliver()
		s.position, s.seen = object.GetResourceVersion(), object.GetResourceVersion()
	})
	return nil
}

func (s *store[T, F, P]) Add(object any) error {
	item := s.item(object.(P))
	return s.event(object.(P), func() { s.handler.Put(item) })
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

// Keyed is a handler for a consumer that only needs each object's current state.
type Keyed[F any] struct {
	set  func(types.NamespacedName, F)
	keys sets.Set[types.NamespacedName]
}

// ByKey returns a handler that calls set, with the zero F for an object that has gone.
func ByKey[F any](set func(types.NamespacedName, F)) *Keyed[F] {
	return &Keyed[F]{set, sets.New[types.NamespacedName]()}
}

// Len is the number of objects.
func (k *Keyed[F]) Len() int { return len(k.keys) }

// Put implements Handler.
func (k *Keyed[F]) Put(item Item[F]) {
	k.keys.Insert(item.Key)
	k.set(item.Key, item.Facts)
}

// Delete implements Handler.
func (k *Keyed[F]) Delete(key types.NamespacedName, _ string) {
	k.keys.Delete(key)
	k.set(key, *new(F))
}

// Replace implements Handler.
func (k *Keyed[F]) Replace(items []Item[F], _ string) {
	gone := k.keys
	k.keys = make(sets.Set[types.NamespacedName], len(items))
	for _, item := range items {
		gone.Delete(item.Key)
		k.Put(item)
	}
	for key := range gone {
		k.Delete(key, "")
	}
}
