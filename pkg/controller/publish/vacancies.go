package publish

import (
	"cmp"
	"container/heap"
	"strings"
)

// vacancies is a heap of the batches that have room, with the best for a new
// pod on top: one that is to be written anyway, or else the emptiest.
type vacancies []*batch

// vacancy is a batch's place in that heap, and its rank when it entered.
type vacancy struct {
	open  bool
	index int
	need  need
	pods  int
}

func (v *vacancies) add(b *batch) {
	b.vacancy = vacancy{open: true, need: min(b.need, needRemoval), pods: len(b.pods)}
	heap.Push(v, b)
}

func (v *vacancies) remove(b *batch) {
	if b.vacancy.open {
		b.vacancy.open = false
		heap.Remove(v, b.vacancy.index)
	}
}

func (v vacancies) Len() int { return len(v) }

func (v vacancies) Less(i, j int) bool {
	a, b := v[i].vacancy, v[j].vacancy
	return cmp.Or(cmp.Compare(b.need, a.need), cmp.Compare(a.pods, b.pods), strings.Compare(v[i].name, v[j].name)) < 0
}

func (v vacancies) Swap(i, j int) {
	v[i], v[j] = v[j], v[i]
	v[i].vacancy.index, v[j].vacancy.index = i, j
}

func (v *vacancies) Push(item any) {
	b := item.(*batch)
	b.vacancy.index = len(*v)
	*v = append(*v, b)
}

func (v *vacancies) Pop() any { return popLast((*[]*batch)(v)) }

func popLast[T any](list *[]*T) *T {
	last := len(*list) - 1
	item := (*list)[last]
	(*list)[last], *list = nil, (*list)[:last]
	return item
}
