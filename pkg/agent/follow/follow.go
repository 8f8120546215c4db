// Package follow delivers a resource's watch events in order, and keeps no copy
// of the objects. Unlike an informer it shows where a list took a watch's place.
package follow

import (
	"context"
	"math"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"picket.dev/picket/pkg/daemon"
)

// Handler takes the events of objects of type T, one call at a time.
type Handler[T any] struct {
	Put, Delete func(*T)
	// Replace gets all objects, at the start and after a broken watch.
	Replace func([]*T)
	// Trim, if set, shrinks each object before it is kept or handed on. It may see one twice.
	Trim func(*T)
}

// Run follows the objects that a field selector, which may be empty, selects in
// all namespaces. It returns when the context ends.
func Run[T any](ctx context.Context, client cache.Getter, resource, fieldSelector string, handler Handler[T]) {
	RunIn(ctx, client, metav1.NamespaceAll, resource, fieldSelector, handler)
}

// RunIn is Run for one namespace.
func RunIn[T any](ctx context.Context, client cache.Getter, namespace, resource, fieldSelector string, handler Handler[T]) {
	source := cache.NewFilteredListWatchFromClient(client, resource, namespace, func(options *metav1.ListOptions) {
		options.FieldSelector = fieldSelector
		daemon.ConsistentList(options)
	})
	cache.NewReflectorWithOptions(source, new(T), store[T]{handler}, cache.ReflectorOptions{
		Name: resource,
		// The default waits up to a minute, in which no change would take effect.
		Backoff: &wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 3 * time.Second, Steps: math.MaxInt32},
	}).RunWithContext(ctx)
}

type store[T any] struct{ handler Handler[T] }

func (s store[T]) trim(object any) *T {
	if s.handler.Trim != nil {
		s.handler.Trim(object.(*T))
	}
	return object.(*T)
}

// Transformer implements cache.TransformingStore.
func (s store[T]) Transformer() cache.TransformFunc {
	return func(object any) (any, error) { return s.trim(object), nil }
}

func (s store[T]) Add(object any) error { return s.Update(object) }

func (s store[T]) Update(object any) error {
	s.handler.Put(s.trim(object))
	return nil
}

func (s store[T]) Delete(object any) error {
	s.handler.Delete(object.(*T))
	return nil
}

func (s store[T]) Replace(objects []any, _ string) error {
	typed := make([]*T, len(objects))
	for i, object := range objects {
		typed[i] = s.trim(object)
	}
	s.handler.Replace(typed)
	return nil
}

func (store[T]) Resync() error { return nil }
