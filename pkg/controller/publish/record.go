package publish

import (
	"container/heap"
	"crypto/sha256"
	"fmt"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/digest"
	"picket.dev/picket/pkg/translate"
)

// record is all that is known about one name: what is stored under it, what
// should be, and where its next write stands.
type record struct {
	name string
	// have is nil while nothing is stored.
	have *stored
	// version is the last resourceVersion known. It comes from this publisher's
	// own writes or from the watch, never from a read: that way a deposed leader
	// meets its successor's term before it learns a version to overwrite.
	version uint64
	// early is the last thing that the watch showed during a write.
	early *sighting

	// A record should hold want, or batch, or with neither should not exist.
	want  *v1alpha1.RecordSpec
	batch *batch
	// leaves is the namespace of a batch that is being deleted.
	leaves *space

	debt debt
	// covered says that the write in flight pays the debt.
	covered bool
	since   time.Time
	writing bool
	// unsure says that have may be out of date, after a failed write.
	unsure   bool
	failures int
	retryAt  time.Time
	// conflicted is when writes began to conflict with no word from the watch.
	conflicted time.Time

	queue *queue
	index int
	at    time.Time
}

type stored struct {
	share digest.Sum
	spec  *v1alpha1.RecordSpec
	// encumbered says that somebody added a finalizer or an owner.
	encumbered bool
}

// debt is what a record must undergo before the next checkpoint.
type debt int

const (
	oweNothing debt = iota
	oweWrite
	oweDeletion
	debtKinds
)

func (r *record) free() bool { return !r.writing && r.retryAt.IsZero() }

func (p *Publisher) record(name string) *record {
	r := p.records[name]
	if r == nil {
		r = &record{name: name}
		p.records[name] = r
	}
	return r
}

func (p *Publisher) store(r *record, have *stored) {
	if r.have != nil {
		p.sum -= r.have.share
	}
	if r.have = have; have != nil {
		p.sum += have.share
	}
}

// owe makes the next checkpoint wait until a record is as it should be.
func (p *Publisher) owe(r *record) {
	kind := oweWrite
	if r.want == nil && r.batch == nil {
		kind = oweDeletion
	}
	p.setDebt(r, kind)
	r.covered = false
	since(&r.since, p.now)
	p.schedule(r)
}

func (p *Publisher) setDebt(r *record, kind debt) {
	if r.debt != oweNothing {
		p.debts[r.debt]--
	}
	if r.debt = kind; kind != oweNothing {
		p.debts[kind]++
	}
}

// schedule puts a record in the one queue where it belongs, if any.
func (p *Publisher) schedule(r *record) {
	r.dequeue()
	kind, at := factQueue, r.since
	switch b := r.batch; {
	case r.writing:
		return
	case !r.retryAt.IsZero():
		kind, at = retryQueue, r.retryAt
	case b == nil && r.debt == oweNothing:
		return
	case b == nil && r.debt == oweDeletion:
		kind = deletionQueue
	case b == nil:
	case b.need == needUrgent, b.need == needArrival && r.debt == oweWrite:
		kind = urgentQueue
	case r.debt == oweWrite:
		kind = gainQueue
	case b.need == needArrival:
		kind = arrivalQueue
	case b.need == needRemoval:
		kind = removalQueue
	case b.need == needLoss:
		kind = lossQueue
	case len(b.pods) > 0, b.space.spare == b && !b.space.gone:
		return
	case b.space.gone:
		kind, at = idleQueue, p.now
	default:
		// Rounding lets idle batches share a checkpoint.
		kind, at = idleQueue, p.now.Truncate(idlePeriod).Add(2*idlePeriod)
	}
	p.enqueue(r, kind, at)
}

type queueKind int

const (
	urgentQueue queueKind = iota
	arrivalQueue
	removalQueue
	gainQueue
	factQueue
	deletionQueue
	lossQueue
	// parkedQueue holds new batches while a checkpoint is being closed.
	parkedQueue
	retryQueue
	idleQueue
	queueKinds
)

// queue is a heap of records, oldest first.
type queue []*record

func (p *Publisher) enqueue(r *record, kind queueKind, at time.Time) {
	r.queue, r.at = &p.queues[kind], at
	heap.Push(r.queue, r)
}

func (r *record) dequeue() {
	if r.queue != nil {
		heap.Remove(r.queue, r.index)
		r.queue = nil
	}
}

func (q queue) Len() int { return len(q) }

func (q queue) Less(i, j int) bool {
	if order := q[i].at.Compare(q[j].at); order != 0 {
		return order < 0
	}
	return q[i].name < q[j].name
}

func (q queue) Swap(i, j int) {
	q[i], q[j] = q[j], q[i]
	q[i].index, q[j].index = i, j
}

func (q *queue) Push(item any) {
	r := item.(*record)
	r.index = len(*q)
	*q = append(*q, r)
}

func (q *queue) Pop() any { return popLast((*[]*record)(q)) }

// PolicyName returns the name of a policy's record. A namespace's name has no
// dot, so no two policies share one.
func PolicyName(key resolve.PolicyKey) string {
	prefix, rest := "np", key.Namespace+"."+key.Name
	switch key.Kind {
	case translate.KindClusterNetworkPolicy:
		prefix, rest = "cnp", key.Name
	case translate.KindNamespace:
		prefix, rest = "isolation", key.Name
	}
	if len(prefix)+1+len(rest) <= validation.DNS1123SubdomainMaxLength {
		return prefix + "." + rest
	}
	hash := sha256.Sum256([]byte(rest))
	name := fmt.Sprintf("%s-%x.%s", prefix, hash[:16], rest)
	return strings.TrimRight(name[:validation.DNS1123SubdomainMaxLength], ".-")
}

func namespaceName(namespace string) string { return "ns." + namespace }

func batchName(namespace string, number int) string {
	return "pods." + namespace + "." + strconv.Itoa(number)
}

// batchNumber undoes batchName.
func batchNumber(name, namespace string) (int, bool) {
	number, err := strconv.ParseUint(name[strings.LastIndexByte(name, '.')+1:], 10, 31)
	return int(number), err == nil && name == batchName(namespace, int(number))
}
