// Package flowstream reads flow records from the agents' logs, through the API
// server, so that its RBAC decides who sees them.
package flowstream

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"picket.dev/picket/pkg/flowlog"
)

const (
	agentSelector = "app.kubernetes.io/name=picket,app.kubernetes.io/component=agent"
	// parallelReads bounds the logs that are read at once, when none is followed.
	parallelReads = 32
	// relistPeriod is how soon a new or restarted agent is followed.
	relistPeriod = 5 * time.Second
)

// Agents is the agents of one cluster.
type Agents struct {
	Client kubernetes.Interface
	// Namespace is Picket's. Pods elsewhere could be anyone's, whatever their labels.
	Namespace string
	// Node, if set, is the only one to read.
	Node string
	// Warn is told of a node whose records are missing.
	Warn func(error)

	// mu serialises the calls of Warn and of the visitors.
	mu sync.Mutex
	// read has, for each agent, the time of the last line that was read, by its node's clock.
	read map[types.UID]time.Time
}

func (a *Agents) list(ctx context.Context) ([]corev1.Pod, error) {
	options := metav1.ListOptions{LabelSelector: agentSelector}
	if a.Node != "" {
		options.FieldSelector = "spec.nodeName=" + a.Node
	}
	list, err := a.Client.CoreV1().Pods(a.Namespace).List(ctx, options)
	switch {
	case err != nil:
		return nil, err
	case len(list.Items) == 0 && a.Node != "":
		return nil, fmt.Errorf("the node %q has no picket-agent pod in the namespace %q", a.Node, a.Namespace)
	case len(list.Items) == 0:
		return nil, fmt.Errorf("the namespace %q has no picket-agent pod: install Picket, or give --picket-namespace", a.Namespace)
	}
	return list.Items, nil
}

// Recent visits the records of the last while, node by node. It fails if no
// node's can be read.
func (a *Agents) Recent(ctx context.Context, since time.Duration, visit func(flowlog.Record)) error {
	pods, err := a.list(ctx)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(parallelReads)
	errs := make([]error, len(pods))
	for i := range pods {
		group.Go(func() error {
			errs[i] = a.readLog(ctx, &pods[i], since, false, visit)
			return nil
		})
	}
	if _ = group.Wait(); !slices.Contains(errs, nil) {
		return errs[0]
	}
	for _, err := range errs {
		if err != nil {
			a.Warn(err)
		}
	}
	return nil
}

// Follow visits records as they come, from where Recent stopped, until the
// context ends or access is refused.
func (a *Agents) Follow(ctx context.Context, since time.Duration, visit func(flowlog.Record)) error {
	start := time.Now()
	group, ctx := errgroup.WithContext(ctx)
	var following, failing sync.Map
	// warn speaks once for each spell of failures.
	warn := func(key types.UID, err error) error {
		if apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) {
			return err
		}
		if err == nil || ctx.Err() != nil {
			failing.Delete(key)
		} else if _, known := failing.LoadOrStore(key, true); !known {
			a.mu.Lock()
			defer a.mu.Unlock()
			a.Warn(err)
		}
		return nil
	}
	group.Go(func() error {
		for {
			began := time.Now()
			pods, err := a.list(ctx)
			if err := warn("", err); err != nil {
				return err
			}
			for i := range pods {
				pod := &pods[i]
				if _, busy := following.LoadOrStore(pod.UID, true); !busy {
					group.Go(func() error {
						defer following.Delete(pod.UID)
						return warn(pod.UID, a.readLog(ctx, pod, since+time.Since(start), true, visit))
					})
				}
			}
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(max(relistPeriod, 20*time.Since(began))):
			}
		}
	})
	return group.Wait()
}

func (a *Agents) readLog(ctx context.Context, pod *corev1.Pod, since time.Duration, follow bool, visit func(flowlog.Record)) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("no records from the node %s: %w", pod.Spec.NodeName, err)
		}
	}()
	options := &corev1.PodLogOptions{Container: "agent", Follow: follow, Timestamps: true}
	a.mu.Lock()
	after := a.read[pod.UID]
	a.mu.Unlock()
	if after.IsZero() {
		options.SinceSeconds = new(int64(max((since+time.Second-1)/time.Second, 1)))
	} else {
		options.SinceTime = &metav1.Time{Time: after}
	}
	log, err := a.Client.CoreV1().Pods(a.Namespace).GetLogs(pod.Name, options).Stream(ctx)
	if err != nil {
		return err
	}
	defer log.Close()
	return eachLine(log, func(line []byte) {
		stamp, text, _ := bytes.Cut(line, []byte(" "))
		record, ok := flowlog.Parse(text)
		// SinceTime is rounded down to a second.
		if logged, err := time.Parse(time.RFC3339Nano, string(stamp)); ok && err == nil && logged.After(after) {
			a.mu.Lock()
			defer a.mu.Unlock()
			if a.read == nil {
				a.read = map[types.UID]time.Time{}
			}
			a.read[pod.UID] = logged
			visit(record)
		}
	})
}

// eachLine passes over lines that are too long to be records.
func eachLine(from io.Reader, visit func([]byte)) error {
	lines := bufio.NewReaderSize(from, 32<<10)
	for whole := true; ; {
		line, cut, err := lines.ReadLine()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if whole && !cut {
			visit(line)
		}
		whole = !cut
	}
}

// Saved visits the records in a saved log, and returns their number.
func Saved(text []byte, visit func(flowlog.Record)) (count int) {
	for line := range bytes.Lines(text) {
		// kubectl logs can put a pod's name and a time before it.
		if at := bytes.IndexByte(line, '{'); at >= 0 {
			if record, ok := flowlog.Parse(line[at:]); ok {
				visit(record)
				count++
			}
		}
	}
	return count
}
