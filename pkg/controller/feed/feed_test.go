package feed

import (
	"context"
	"errors"
	"maps"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// server serves nodes, one to a page. The hub guards it.
type server struct {
	*testing.T
	hub     *Hub
	feed    *Feed
	names   []string
	version string
	err     error
	lists   int
	watch   *watch.RaceFreeFakeWatcher
	got     map[string]bool
}

func node(name, version string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: version}}
}

func serve(t *testing.T, err error, names ...string) *server {
	s := &server{T: t, hub: NewHub(), names: names, version: "10", err: err, got: map[string]bool{}}
	source := Source{Resource: "nodes", Optional: true, ListerWatcherWithContext: &cache.ListWatch{
		ListWithContextFunc: func(_ context.Context, options metav1.ListOptions) (runtime.Object, error) {
			s.hub.Lock()
			defer s.hub.Unlock()
			if options.ResourceVersion != "" {
				t.Errorf("a list at version %q may be stale", options.ResourceVersion)
			}
			at := len(options.Continue)
			page := &corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: s.version}, Items: []corev1.Node{*node(s.names[at], "1")}}
			if at+1 < len(s.names) {
				page.Continue = options.Continue + "."
			} else {
				s.lists++
			}
			return page, s.err
		},
		WatchFuncWithContext: func(context.Context, metav1.ListOptions) (watch.Interface, error) {
			s.hub.Lock()
			defer s.hub.Unlock()
			s.watch = watch.NewRaceFreeFake()
			return s.watch, nil
		},
	}}
	s.feed = New(s.hub, source, func(*corev1.Node) bool { return true },
		ByKey(func(key types.NamespacedName, present bool) { s.got[key.Name] = present }))
	go s.feed.Run(t.Context())
	s.then(func() {})
	return s
}

// then makes a change, and gives the feed time for all that follows from it.
func (s *server) then(change func()) {
	s.hub.Change(change)
	time.Sleep(5 * time.Second)
}

func (s *server) expect(want map[string]bool) {
	s.Helper()
	s.hub.Lock()
	defer s.hub.Unlock()
	if err := s.feed.Synced(); err != nil || !maps.Equal(s.got, want) {
		s.Fatalf("the handler has %v (%v), want %v", s.got, err, want)
	}
}

func TestARelistRemovesWhatHasGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serve(t, nil, "a", "b")
		s.then(func() { s.watch.Add(node("c", "11")) })
		s.expect(map[string]bool{"a": true, "b": true, "c": true})
		s.then(func() {
			s.names = []string{"b"}
			s.watch.Error(&apierrors.NewResourceExpired("too old").ErrStatus)
		})
		s.expect(map[string]bool{"a": false, "b": true, "c": false})
	})
}

func TestOnlyAResourceThatIsNotServedCountsAsEmpty(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serve(t, apierrors.NewForbidden(corev1.Resource("nodes"), "", errors.New("no")), "a")
		s.then(func() {
			if err := s.feed.Synced(); !apierrors.IsForbidden(err) {
				t.Errorf("a forbidden resource gives %v", err)
			}
			s.err = apierrors.NewNotFound(corev1.Resource("nodes"), "")
		})
		s.expect(nil)
		s.then(func() { s.err = nil })
		s.expect(map[string]bool{"a": true})
	})
}

func TestCatchingUp(t *testing.T) {
	for name, wantLists := range map[string]int{"by the watch": 1, "by a list": 2} {
		synctest.Test(t, func(t *testing.T) {
			s := serve(t, nil, "a")
			s.then(func() {
				if s.feed.Reached("12") {
					t.Errorf("%s: version 10 has reached 12", name)
				}
				if s.names = []string{"a", "b"}; wantLists == 1 {
					s.watch.Add(node("b", "12"))
				}
			})
			s.expect(map[string]bool{"a": true, "b": true})
			s.then(func() {
				if !s.feed.Reached("12") || s.lists != wantLists {
					t.Errorf("%s: reached is %v after %d lists", name, s.feed.Reached("12"), s.lists)
				}
			})
		})
	}
}
