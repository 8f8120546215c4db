package drain

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	policyclient "k8s.io/client-go/kubernetes/typed/policy/v1"
)

// progress writes a line each time that a pod's state changes.
type progress struct {
	out  io.Writer
	uids map[string]types.UID

	mu sync.Mutex
	// states has the pods that are still there.
	states map[string]string
}

func podName(namespace, name string) string { return "pod " + namespace + "/" + name }

func newProgress(out io.Writer, pods []corev1.Pod) *progress {
	p := &progress{out: out, uids: map[string]types.UID{}, states: map[string]string{}}
	for _, pod := range pods {
		name := podName(pod.Namespace, pod.Name)
		p.uids[name], p.states[name] = pod.UID, "has had no answer to its eviction"
	}
	return p
}

func (p *progress) set(namespace, name, state string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if pod := podName(namespace, name); p.states[pod] != state {
		p.states[pod] = state
		fmt.Fprintln(p.out, pod, state)
	}
}

func (p *progress) gone(namespace, name string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	pod := podName(namespace, name)
	delete(p.states, pod)
	fmt.Fprintf(p.out, "%s evicted (%d of %d)\n", pod, len(p.uids)-len(p.states), len(p.uids))
}

func (p *progress) remaining() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var lines []string
	for pod, state := range p.states {
		lines = append(lines, pod+" "+state)
	}
	slices.Sort(lines)
	return lines
}

// watchedClient shows each eviction to progress, because the library drops the
// part of a refusal that names the budget.
type watchedClient struct {
	kubernetes.Interface
	progress *progress
}

func (c watchedClient) PolicyV1() policyclient.PolicyV1Interface {
	return watchedPolicy{c.Interface.PolicyV1(), c.progress}
}

type watchedPolicy struct {
	policyclient.PolicyV1Interface
	progress *progress
}

func (c watchedPolicy) Evictions(string) policyclient.EvictionInterface { return c }

func (c watchedPolicy) Evict(ctx context.Context, eviction *policyv1.Eviction) error {
	namespace, name := eviction.Namespace, eviction.Name
	// A retry must not hit a StatefulSet's successor, which has the same name.
	eviction.DeleteOptions.Preconditions = metav1.NewUIDPreconditions(string(c.progress.uids[podName(namespace, name)]))
	// The library retries. The client would too, and keep the reason to itself meanwhile.
	err := c.RESTClient().Post().AbsPath("/api/v1").Namespace(namespace).Resource("pods").Name(name).SubResource("eviction").
		Body(eviction).MaxRetries(0).Do(ctx).Error()
	switch budget, held := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause); {
	case err == nil:
		c.progress.set(namespace, name, "is terminating")
	case held:
		c.progress.set(namespace, name, "is held back: "+budget.Message)
	case apierrors.IsNotFound(err):
		c.progress.gone(namespace, name)
	case apierrors.IsConflict(err) && strings.Contains(err.Error(), "UID in"):
		return nil // The library goes on to wait until the pod's UID is gone.
	case ctx.Err() == nil:
		c.progress.set(namespace, name, "was refused: "+err.Error())
	}
	return err
}
