// Package selectorindex matches many label selectors against many label sets,
// in either direction, without trying every pair.
package selectorindex

import (
	"iter"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
)

// scanLimit is the size up to which trying everything beats keeping buckets.
// Most namespaces stay below it.
const scanLimit = 16

// term is something that a label set must have: a key with a value, a key with
// any value, or, as the zero term, nothing.
type term struct {
	key, value string
	exact      bool
}

// termsOf yields each term that a label set has.
func termsOf(set labels.Set) iter.Seq[term] {
	return func(yield func(term) bool) {
		for key, value := range set {
			if !yield(term{key, value, true}) || !yield(term{key: key}) {
				return
			}
		}
		yield(term{})
	}
}

type buckets[T comparable] map[term]map[T]struct{}

func (b buckets[T]) add(t term, item T) {
	if b[t] == nil {
		b[t] = map[T]struct{}{}
	}
	b[t][item] = struct{}{}
}

func (b buckets[T]) remove(t term, item T) {
	if delete(b[t], item); len(b[t]) == 0 {
		delete(b, t)
	}
}

// narrowest returns terms of which each label set that the selector matches has
// exactly one. Of the selector's requirements it takes the one whose buckets
// hold least, and prefers a value to a bare key.
func (b buckets[T]) narrowest(selector labels.Selector) []term {
	best, least := []term{{}}, -1
	requirements, _ := selector.Requirements()
	for _, requirement := range requirements {
		switch requirement.Operator() {
		case selection.Exists:
			if least < 0 {
				best = []term{{key: requirement.Key()}}
			}
		case selection.Equals, selection.DoubleEquals, selection.In:
			var terms []term
			size := 0
			for value := range requirement.Values() {
				t := term{requirement.Key(), value, true}
				terms, size = append(terms, t), size+len(b[t])
			}
			if least < 0 || size < least {
				best, least = terms, size
			}
		}
	}
	return best
}

// Selectors finds the selectors that match a label set. The zero value is empty.
type Selectors[T comparable] struct {
	entries map[T]selectorEntry
	buckets buckets[T]
}

type selectorEntry struct {
	selector labels.Selector
	terms    []term
}

// Len is the number of selectors.
func (s *Selectors[T]) Len() int { return len(s.entries) }

// Add files a selector under an item that is not in the index.
func (s *Selectors[T]) Add(item T, selector labels.Selector) {
	if s.entries == nil {
		s.entries = map[T]selectorEntry{}
	}
	s.entries[item] = selectorEntry{selector: selector}
	if s.buckets != nil {
		s.file(item)
	} else if len(s.entries) > scanLimit {
		s.buckets = buckets[T]{}
		for item := range s.entries {
			s.file(item)
		}
	}
}

func (s *Selectors[T]) file(item T) {
	entry := s.entries[item]
	entry.terms = s.buckets.narrowest(entry.selector)
	s.entries[item] = entry
	for _, t := range entry.terms {
		s.buckets.add(t, item)
	}
}

// Remove drops an item's selector.
func (s *Selectors[T]) Remove(item T) {
	for _, t := range s.entries[item].terms {
		s.buckets.remove(t, item)
	}
	delete(s.entries, item)
}

// Matching yields, once each and in no order, the items whose selectors match.
func (s *Selectors[T]) Matching(set labels.Set) iter.Seq[T] {
	return func(yield func(T) bool) {
		if s.buckets == nil {
			for item, entry := range s.entries {
				if entry.selector.Matches(set) && !yield(item) {
					return
				}
			}
			return
		}
		for t := range termsOf(set) {
			for item := range s.buckets[t] {
				if s.entries[item].selector.Matches(set) && !yield(item) {
					return
				}
			}
		}
	}
}
