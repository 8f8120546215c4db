// Package nodereport keeps a node's PolicyNode as the agent wants it.
package nodereport

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/agent/follow"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	picketclient "picket.dev/picket/pkg/generated/clientset/versioned/typed/picket/v1alpha1"
)

const writeTimeout = 10 * time.Second

// Reporter writes one PolicyNode. Changes that come during a write share the next.
type Reporter struct {
	name   string
	client picketclient.PicketV1alpha1Interface
	nodes  corev1client.NodeInterface
	status func() v1alpha1.NodeStatus
	queue  workqueue.TypedRateLimitingInterface[string]

	mu sync.Mutex
	// stored is the newest version seen, or nil if it has to be read.
	stored *v1alpha1.PolicyNode
}

// New returns a Reporter that asks status for the content at each write.
func New(name string, client picketclient.PicketV1alpha1Interface, nodes corev1client.NodeInterface, status func() v1alpha1.NodeStatus) *Reporter {
	retries := workqueue.NewTypedItemExponentialFailureRateLimiter[string](10*time.Millisecond, 3*time.Second)
	return &Reporter{
		name: name, client: client, nodes: nodes, status: status,
		queue: workqueue.NewTypedRateLimitingQueueWithConfig(retries, workqueue.TypedRateLimitingQueueConfig[string]{Name: "policynode"}),
	}
}

// Within has the status written after no more than a delay, if it has changed.
func (r *Reporter) Within(delay time.Duration) { r.queue.AddAfter(r.name, delay) }

// Run writes, and undoes others' changes, until the context ends.
func (r *Reporter) Run(ctx context.Context) {
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() {
		defer r.queue.ShutDown()
		follow.Run(ctx, r.client.RESTClient(), "policynodes", fields.OneTermEqualSelector("metadata.name", r.name).String(), follow.Handler[v1alpha1.PolicyNode]{
			Put:     r.observe,
			Delete:  func(*v1alpha1.PolicyNode) { r.observe(nil) },
			Replace: func([]*v1alpha1.PolicyNode) { r.observe(nil) },
		})
	})
	r.Within(0)
	for r.work(ctx) {
	}
}

// observe takes a version from the watch, unless it is the echo of a write.
func (r *Reporter) observe(seen *v1alpha1.PolicyNode) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if seen == nil || r.stored == nil || seen.UID != r.stored.UID || seen.Generation > r.stored.Generation {
		r.stored = seen
		r.Within(0)
	}
}

func (r *Reporter) work(ctx context.Context) bool {
	key, shutDown := r.queue.Get()
	if shutDown {
		return false
	}
	defer r.queue.Done(key)
	if err := r.sync(ctx); err != nil && ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Could not write the PolicyNode", "retries", r.queue.NumRequeues(key))
		r.queue.AddRateLimited(key)
	} else {
		r.queue.Forget(key)
	}
	return true
}

func (r *Reporter) sync(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	// Held throughout, so that an echo is not seen before its write has returned.
	r.mu.Lock()
	defer r.mu.Unlock()
	stored, err := r.write(ctx, r.stored)
	if r.stored = nil; err == nil {
		r.stored = stored
	}
	return err
}

func (r *Reporter) write(ctx context.Context, stored *v1alpha1.PolicyNode) (*v1alpha1.PolicyNode, error) {
	if stored == nil {
		var err error
		if stored, err = r.client.PolicyNodes().Get(ctx, r.name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			return r.create(ctx)
		} else if err != nil {
			return nil, err
		}
	}
	next := *stored
	if next.Status = r.statusAfter(stored.Status); equality.Semantic.DeepEqual(next.Status, stored.Status) {
		return stored, nil
	}
	// One empty entry turns field tracking off, which costs more than the write.
	next.ManagedFields = []metav1.ManagedFieldsEntry{{}}
	klog.FromContext(ctx).V(4).Info("Writing the PolicyNode", "claims", len(next.Status.Claims), "checkpoint", next.Status.Checkpoint)
	return r.client.PolicyNodes().Update(ctx, &next, metav1.UpdateOptions{})
}

// create makes the Node the owner, so that the report goes when the node does.
func (r *Reporter) create(ctx context.Context) (*v1alpha1.PolicyNode, error) {
	node, err := r.nodes.Get(ctx, r.name, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("finding the Node that --node-name names: %w", err)
	}
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}
	return r.client.PolicyNodes().Create(ctx, &v1alpha1.PolicyNode{
		ObjectMeta: metav1.ObjectMeta{Name: r.name, OwnerReferences: []metav1.OwnerReference{owner}},
		Status:     r.statusAfter(v1alpha1.NodeStatus{}),
	}, metav1.CreateOptions{})
}

// statusAfter keeps the transition times of the conditions that have not changed.
func (r *Reporter) statusAfter(before v1alpha1.NodeStatus) v1alpha1.NodeStatus {
	status := r.status()
	conditions := slices.Clone(before.Conditions)
	for _, condition := range status.Conditions {
		meta.SetStatusCondition(&conditions, condition)
	}
	status.Conditions = conditions
	return status
}
