package publish

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/controller/resolve"
)

const (
	// bytesPerSlot times the chunk size is the weight at which a batch takes no
	// more pods. By default that keeps a watch event under 4 kB.
	bytesPerSlot = 92
	// An empty batch that is not its namespace's spare goes after one to two of these.
	idlePeriod = 10 * time.Second
)

// space is a namespace's batches.
type space struct {
	name string
	// known says that the namespace has a record, or gets one in this round, and
	// gone that only its batches keep it.
	known, gone bool
	batches     sets.Set[*batch]
	roomy       vacancies
	// spare is the one batch that stays when empty.
	spare     *batch
	nextBatch int
	// records counts the batches, with those that are being deleted.
	records int
	// waiting are the pods that came before their namespace.
	waiting sets.Set[*resolve.Pod]
}

func (p *Publisher) space(name string) *space {
	s := p.spaces[name]
	if s == nil {
		s = &space{name: name, batches: sets.New[*batch](), waiting: sets.New[*resolve.Pod]()}
		p.spaces[name] = s
	}
	return s
}

func (p *Publisher) tidy(s *space) {
	if s != nil && !s.known && s.records+len(s.waiting) == 0 {
		delete(p.spaces, s.name)
	}
}

func (s *space) addBatch(r *record) *batch {
	r.batch = &batch{record: r, space: s}
	s.batches.Insert(r.batch)
	s.records++
	return r.batch
}

func byName(a, b *resolve.Pod) int {
	return cmp.Or(strings.Compare(a.Namespace, b.Namespace), strings.Compare(a.Name, b.Name))
}

// followPods marks the batches of the pods that have changed, and places new ones.
func (p *Publisher) followPods() {
	var arrivals []*resolve.Pod
	for _, pod := range p.resolver.TakePods() {
		b := p.homes[pod]
		for _, addr := range pod.Addrs {
			// Until it is withdrawn, the address has its last owner's access.
			if holder := p.listed[addr]; holder != nil {
				p.mark(holder, needUrgent)
			}
		}
		switch {
		case b == nil && len(pod.Addrs) > 0:
			// At takeover a pod waits for the first round to hold all of the sets.
			if s := p.space(pod.Namespace); s.known && !p.pending.recovers {
				arrivals = append(arrivals, pod)
			} else {
				s.waiting.Insert(pod)
			}
		case b == nil:
			if s := p.spaces[pod.Namespace]; s != nil {
				s.waiting.Delete(pod)
				p.tidy(s)
			}
		case pod.Gone():
			p.evict(pod)
			p.mark(b, needRemoval)
		case len(pod.Addrs) == 0:
			// It keeps its place, in case an address comes back.
			p.mark(b, needRemoval)
		default:
			p.mark(b, needUrgent)
		}
	}
	slices.SortFunc(arrivals, byName)
	for _, pod := range arrivals {
		p.place(p.spaces[pod.Namespace], pod)
	}
}

func (p *Publisher) placeWaiting(s *space) {
	if !s.known || len(s.waiting) == 0 {
		return
	}
	pods := s.waiting.UnsortedList()
	s.waiting = sets.New[*resolve.Pod]()
	slices.SortFunc(pods, byName)
	for _, pod := range pods {
		p.owe(p.place(s, pod).record)
	}
}

// place gives a pod the batch that it will stay in.
func (p *Publisher) place(s *space, pod *resolve.Pod) *batch {
	if len(s.roomy) == 0 {
		p.checkRoom(p.newBatch(s))
	}
	best := s.roomy[0]
	p.admit(best, pod)
	return best
}

func (p *Publisher) newBatch(s *space) *batch {
	for ; ; s.nextBatch++ {
		if name := batchName(s.name, s.nextBatch); p.records[name] == nil {
			return s.addBatch(p.record(name))
		}
	}
}

func (p *Publisher) admit(b *batch, pod *resolve.Pod) {
	tags := p.resolver.Sets(pod)
	b.weight += endpointBytes(pod.Name, spell(pod.Addrs))
	if len(b.pods) > 0 && !slices.ContainsFunc(b.pods, func(other *resolve.Pod) bool {
		return slices.Equal(p.resolver.Sets(other), tags) && slices.Equal(other.Ports, pod.Ports)
	}) {
		b.weight += headerBytes(tags, pod.Ports)
	}
	b.pods = append(b.pods, pod)
	p.homes[pod] = b
	p.mark(b, needArrival)
	p.checkRoom(b)
}

func (p *Publisher) evict(pod *resolve.Pod) {
	b := p.homes[pod]
	delete(p.homes, pod)
	p.omitted.Delete(pod)
	b.weight -= b.weight / len(b.pods) // an estimate until the next write
	b.pods = slices.DeleteFunc(b.pods, func(other *resolve.Pod) bool { return other == pod })
	p.checkRoom(b)
}

func (p *Publisher) checkRoom(b *batch) {
	b.space.roomy.remove(b)
	if len(b.pods) < p.options.ChunkSize && b.weight < max(p.options.ChunkSize, DefaultChunkSize)*bytesPerSlot {
		b.space.roomy.add(b)
	}
}

// retireIdle deletes the batches that have been empty for a while.
func (p *Publisher) retireIdle() {
	for idle := &p.queues[idleQueue]; len(*idle) > 0 && !(*idle)[0].at.After(p.now); {
		r := (*idle)[0]
		r.dequeue()
		b, s := r.batch, r.batch.space
		if !s.gone && (s.spare == nil || s.spare == b || len(s.spare.pods) > 0) {
			s.spare = b
			continue
		}
		if s.spare == b {
			s.spare = nil
		}
		s.batches.Delete(b)
		s.roomy.remove(b)
		r.batch, r.leaves = nil, s
		p.owe(r)
	}
}
