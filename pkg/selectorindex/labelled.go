package selectorindex

import (
	"iter"

	"k8s.io/apimachinery/pkg/labels"
)

// Labelled finds the label sets that a selector matches. It builds its buckets
// when first asked. The zero value is empty.
type Labelled[T comparable] struct {
	sets    map[T]labels.Set
	buckets buckets[T]
}

// Add files labels, which must not change, under an item that is not in the index.
func (l *Labelled[T]) Add(item T, set labels.Set) {
	if l.sets == nil {
		l.sets = map[T]labels.Set{}
	}
	l.sets[item] = set
	if l.buckets != nil {
		l.file(item)
	}
}

func (l *Labelled[T]) file(item T) {
	for t := range termsOf(l.sets[item]) {
		l.buckets.add(t, item)
	}
}

// Remove drops an item's labels.
func (l *Labelled[T]) Remove(item T) {
	if l.buckets != nil {
		for t := range termsOf(l.sets[item]) {
			l.buckets.remove(t, item)
		}
	}
	delete(l.sets, item)
}

// Matching yields, once each and in no order, the items whose labels match.
func (l *Labelled[T]) Matching(selector labels.Selector) iter.Seq[T] {
	return func(yield func(T) bool) {
		if len(l.sets) <= scanLimit {
			for item, set := range l.sets {
				if selector.Matches(set) && !yield(item) {
					return
				}
			}
			return
		}
		if l.buckets == nil {
			l.buckets = buckets[T]{}
			for item := range l.sets {
				l.file(item)
			}
		}
		for _, t := range l.buckets.narrowest(selector) {
			for item := range l.buckets[t] {
				if selector.Matches(l.sets[item]) && !yield(item) {
					return
				}
			}
		}
	}
}
