package kernel

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/resolve"
)

// controlPlane is the controller's core behind as much of the Kubernetes API as
// an agent calls. A real API server is too slow for an emulated machine.
type controlPlane struct {
	mu        sync.Mutex
	resolver  *resolve.Resolver
	publisher *publish.Publisher
	store     publish.MemoryStore
	now       time.Time
	reports   map[string]*v1alpha1.PolicyNode
	// logs has the events of each resource and field selector. A list's
	// resourceVersion is the length of its log.
	logs map[string][]event
	// grown is closed when a log grows.
	grown chan struct{}
}

type event struct {
	Type   watch.EventType `json:"type"`
	Object metav1.Object   `json:"object"`
}

var kinds = map[string]metav1.TypeMeta{
	"pods":          {APIVersion: "v1", Kind: "Pod"},
	"policyrecords": {APIVersion: v1alpha1.SchemeGroupVersion.String(), Kind: "PolicyRecord"},
	"policynodes":   {APIVersion: v1alpha1.SchemeGroupVersion.String(), Kind: "PolicyNode"},
}

func newControlPlane() *controlPlane {
	c := &controlPlane{resolver: resolve.New(), now: time.Now(),
		reports: map[string]*v1alpha1.PolicyNode{}, logs: map[string][]event{}, grown: make(chan struct{})}
	c.publisher = publish.New(c.resolver, publish.Options{})
	c.publisher.Lead()
	return c
}

func (c *controlPlane) apply(object runtime.Object) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch object := object.DeepCopyObject().(type) {
	case *corev1.Pod:
		object.TypeMeta = kinds["pods"]
		c.log("pods?spec.nodeName="+object.Spec.NodeName, event{watch.Modified, object})
	case *v1alpha1.PolicyNode:
		c.reports[object.Name] = object
	}
	c.resolver.Apply(object)
	c.publish()
}

func (c *controlPlane) remove(object runtime.Object) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.resolver.Remove(object)
	c.publish()
}

func (c *controlPlane) publish() {
	c.now = c.store.Drain(c.publisher, c.now, func(e publish.Event) {
		record := e.Record.DeepCopy()
		record.TypeMeta = kinds["policyrecords"]
		c.log("policyrecords?", event{e.Type, record})
	})
}

func (c *controlPlane) log(key string, e event) {
	e.Object.SetResourceVersion(strconv.Itoa(len(c.logs[key]) + 1))
	c.logs[key] = append(c.logs[key], e)
	close(c.grown)
	c.grown = make(chan struct{})
}

func (c *controlPlane) report(node string) *v1alpha1.PolicyNode {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.reports[node]
}

func (c *controlPlane) handler() http.Handler {
	const picket = "/apis/picket.dev/v1alpha1/"
	mux := http.NewServeMux()
	mux.HandleFunc("GET /api/v1/{resource}", c.listOrWatch)
	mux.HandleFunc("GET "+picket+"{resource}", c.listOrWatch)
	mux.HandleFunc("GET /api/v1/nodes/{name}", func(w http.ResponseWriter, r *http.Request) {
		answer(w, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.PathValue("name")}})
	})
	// No report is ever found, so an agent creates its own, and then updates it.
	write := func(w http.ResponseWriter, r *http.Request) {
		var report v1alpha1.PolicyNode
		if err := json.NewDecoder(r.Body).Decode(&report); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		c.apply(&report)
		answer(w, &report)
	}
	mux.HandleFunc("GET "+picket+"policynodes/{name}", http.NotFound)
	mux.HandleFunc("POST "+picket+"policynodes", write)
	mux.HandleFunc("PUT "+picket+"policynodes/{name}", write)
	return mux
}

func answer(w http.ResponseWriter, body any) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(body) // The agent has gone.
}

func (c *controlPlane) listOrWatch(w http.ResponseWriter, r *http.Request) {
	query, resource := r.URL.Query(), r.PathValue("resource")
	since := func(version int) ([]event, chan struct{}) {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.logs[resource+"?"+query.Get("fieldSelector")][version:], c.grown
	}
	switch {
	case query.Has("sendInitialEvents"):
		http.Error(w, "list first", http.StatusBadRequest)
	case query.Has("watch"):
		version, _ := strconv.Atoi(query.Get("resourceVersion"))
		w.Header().Set("Content-Type", "application/json")
		for r.Context().Err() == nil {
			events, grown := since(version)
			for _, e := range events {
				answer(w, e)
			}
			version += len(events)
			_ = http.NewResponseController(w).Flush()
			select {
			case <-grown:
			case <-r.Context().Done():
			}
		}
	default:
		events, _ := since(0)
		items := map[string]metav1.Object{}
		for _, e := range events {
			key := e.Object.GetNamespace() + "/" + e.Object.GetName()
			if items[key] = e.Object; e.Type == watch.Deleted {
				delete(items, key)
			}
		}
		answer(w, map[string]any{
			"apiVersion": kinds[resource].APIVersion, "kind": kinds[resource].Kind + "List",
			"metadata": metav1.ListMeta{ResourceVersion: strconv.Itoa(len(events))}, "items": slices.Collect(maps.Values(items)),
		})
	}
}
