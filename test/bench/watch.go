package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/test/lab"
)

var policyRecords = v1alpha1.SchemeGroupVersion.WithResource("policyrecords")

func parseResource(text string) (schema.GroupVersionResource, error) {
	resource, _ := schema.ParseResourceArg(text)
	if resource == nil {
		return schema.GroupVersionResource{}, fmt.Errorf("--peer-resource %q is not RESOURCE.VERSION.GROUP", text)
	}
	return *resource, nil
}

// event is a line of a watch: what each node receives for one write.
type event struct {
	at   time.Time
	line []byte
}

type events []event

// recorder watches what a controller publishes. It knows nothing of the format,
// except that a pod's address appears in it as a JSON string.
type recorder struct {
	mu     sync.Mutex
	events events
	err    error
}

// record starts a watch, once its resource is served. It lasts as long as the context.
func record(ctx context.Context, l *lab.Lab, resource schema.GroupVersionResource) (*recorder, error) {
	var stream io.ReadCloser
	err := lab.Eventually(ctx, func(context.Context) (err error) {
		stream, err = l.Picket.PicketV1alpha1().RESTClient().Get().AbsPath("/apis", resource.Group, resource.Version, resource.Resource).
			SetHeader("Accept", "application/json").Param("watch", "true").Param("resourceVersion", "0").Stream(ctx)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("watching %s: %w", resource.Resource, err)
	}
	r := &recorder{}
	go func() {
		defer stream.Close()
		for lines := bufio.NewReaderSize(stream, 1<<16); ; {
			line, err := lines.ReadBytes('\n')
			now := time.Now()
			r.mu.Lock()
			r.events, r.err = append(r.events, event{now, line}), err
			r.mu.Unlock()
			if err != nil {
				return
			}
		}
	}()
	return r, nil
}

// since returns the events after the first so many.
func (r *recorder) since(mark int) events {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.events[mark:]
}

func (r *recorder) mark() int { return len(r.since(0)) }

// broken says whether the watch has ended, and so missed writes.
func (r *recorder) broken() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err != nil {
		return fmt.Errorf("the watch ended: %w", r.err)
	}
	return nil
}

func (all events) kilobytes() (sum float64) {
	for _, e := range all {
		sum += float64(len(e.line)) / 1000
	}
	return sum
}

func (e event) lists(address string) bool { return bytes.Contains(e.line, []byte(`"`+address+`"`)) }

// first returns when an address was first published, or the zero time.
func (all events) first(address string) time.Time {
	for _, e := range all {
		if e.lists(address) {
			return e.at
		}
	}
	return time.Time{}
}

// last returns when an address entered the last object to gain it.
func (all events) last(address string) (at time.Time, err error) {
	holders := map[[2]string]bool{}
	for _, e := range all {
		if !e.lists(address) {
			continue
		}
		var decoded struct{ Object metav1.PartialObjectMetadata }
		if err := json.Unmarshal(e.line, &decoded); err != nil {
			return at, err
		}
		if name := [2]string{decoded.Object.Namespace, decoded.Object.Name}; !holders[name] {
			holders[name], at = true, e.at
		}
	}
	return at, nil
}
