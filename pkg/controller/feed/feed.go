// Package feed lists and watches resources straight into the controller's own
// structures. Unlike an informer it keeps no copy of the objects, trims each
// page of a list as it arrives, and knows how fresh its consumer is.
package feed

import (
	"context"
	"fmt"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"
)

// catchUpGrace is how long a watch may lag before Reached lists again.
const catchUpGrace = 200 * time.Millisecond

// retry paces attempts. Its cap is also how soon a new CRD is noticed.
var retry = wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 0.2, Steps: 10, Cap: 2 * time.Second}

// Hub is the lock under which feeds call their handlers. It also guards the
// feeds: hold it for every method of a Feed but Run.
type Hub struct {
	sync.Mutex
	changed chan struct{}
}

// NewHub returns an unlocked hub.
func NewHub() *Hub { return &Hub{changed: make(chan struct{}, 1)} }

// Change runs a function under the lock, and then signals Changed.
func (h *Hub) Change(change func()) {
	h.Lock()
	change()
	h.Unlock()
	select {
	case h.changed <- struct{}{}:
	default:
	}
}

// Changed wakes the hub's one consumer.
func (h *Hub) Changed() <-chan struct{} { return h.changed }

// Wait returns when a check, which it runs after each change, passes or the context ends.
func (h *Hub) Wait(ctx context.Context, check func() error) {
	for ctx.Err() == nil && check() != nil {
		select {
		case <-ctx.Done():
		case <-h.changed:
		}
	}
}

// Await waits for a change or an alarm, and reports whether the context lives.
func (h *Hub) Await(ctx context.Context, alarm *time.Timer) bool {
	select {
	case <-ctx.Done():
	case <-h.changed:
	case <-alarm.C:
	}
	return ctx.Err() == nil
}

// SetAlarm makes a timer go off at a time, or with the zero time never.
func SetAlarm(alarm *time.Timer, at time.Time) {
	if alarm.Stop(); !at.IsZero() {
		alarm.Reset(time.Until(at))
	}
}

// Feed follows one resource.
type Feed struct {
	// Resource is the resource's plural name.
	Resource string

	hub      *Hub
	optional bool
	example  runtime.Object
	watch    cache.WatchFuncWithContext
	store    cache.ReflectorStore
	// list reads all objects, and returns the function that hands them over.
	list  func(context.Context) (deliver func(), version string, err error)
	clear func()

	synced, absent bool
	err            error
	// position is the version of the last list or event, and seen also counts bookmarks.
	position, seen string
	catchUp        catchUp
	restart        context.CancelFunc
}

type catchUp int

const (
	notAsked catchUp = iota
	waiting
	relisting
	caughtUp
)

// Run feeds the handler until the context ends.
func (f *Feed) Run(ctx context.Context) {
	delay := retry.DelayWithReset(clock.RealClock{}, time.Minute)
	for ctx.Err() == nil {
		attempt, cancel := context.WithCancel(ctx)
		f.hub.Lock()
		f.restart = cancel
		proves := f.catchUp == relisting
		f.hub.Unlock()

		if err := f.listAndWatch(attempt, proves); attempt.Err() == nil {
			f.hub.Change(func() { f.ended(err, proves) })
			select {
			case <-attempt.Done():
			case <-time.After(delay()):
			}
		}
		cancel()
	}
}

// listAndWatch leaves watching, and resuming a watch, to a reflector.
func (f *Feed) listAndWatch(ctx context.Context, proves bool) error {
	deliver, version, err := f.list(ctx)
	if err != nil {
		return err
	}
	f.hub.Change(func() {
		deliver()
		if f.absent {
			klog.InfoS("The resource is now served", "resource", f.Resource)
		}
		f.position, f.seen, f.absent = version, version, false
		f.listed(proves)
	})
	source := listed{&cache.ListWatch{
		ListWithContextFunc: func(context.Context, metav1.ListOptions) (runtime.Object, error) {
			return &metav1.List{ListMeta: metav1.ListMeta{ResourceVersion: version}}, nil
		},
		WatchFuncWithContext: f.watch,
	}}
	// The logger only hears that lists are not streamed, which is on purpose.
	options := cache.ReflectorOptions{Name: f.Resource, Backoff: &retry, Logger: new(klog.Background().V(3))}
	return cache.NewReflectorWithOptions(source, f.example, f.store, options).ListAndWatchWithContext(ctx)
}

// listed keeps a reflector from streaming a list of its own.
type listed struct{ *cache.ListWatch }

func (listed) IsWatchListSemanticsUnSupported() bool { return true }

func (f *Feed) listed(proves bool) {
	f.synced, f.err = true, nil
	if proves {
		f.catchUp = caughtUp
	}
}

func (f *Feed) ended(err error, proves bool) {
	switch {
	case err == nil:
	case f.optional && apierrors.IsNotFound(err):
		if !f.absent {
			klog.InfoS("The resource is not served; it will be used once its CRD is installed", "resource", f.Resource)
		}
		f.clear()
		f.position, f.absent = "", true
		f.listed(proves)
	default:
		if f.err == nil || f.err.Error() != err.Error() {
			klog.ErrorS(err, "Cannot follow a resource; retrying", "resource", f.Resource)
		}
		f.err = err
	}
}

// Synced returns nil once the handler has had a whole list.
func (f *Feed) Synced() error {
	switch {
	case f.synced:
		return nil
	case f.err != nil:
		return fmt.Errorf("listing %s: %w", f.Resource, f.err)
	}
	return fmt.Errorf("still listing %s", f.Resource)
}

// Position is the resourceVersion of the last thing that the handler was given.
func (f *Feed) Position() string { return f.position }

// Reached reports whether the handler has all that another process had at a
// position. If the watch does not soon show that, a new list settles it, and
// the hub signals.
func (f *Feed) Reached(position string) bool {
	if order, err := resourceversion.CompareResourceVersion(f.seen, position); err == nil && order >= 0 {
		f.catchUp = caughtUp
	}
	if f.catchUp == notAsked {
		f.catchUp = waiting
		time.AfterFunc(catchUpGrace, func() {
			f.hub.Change(func() {
				if !f.Reached(position) {
					f.catchUp = relisting
					if f.restart != nil {
						f.restart()
					}
				}
			})
		})
	}
	return f.catchUp == caughtUp
}
