// Package drain empties a node with kubectl's drain library, and says what holds it up.
package drain

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/kubectl/pkg/drain"

	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
)

// ErrUnfinished means that pods were left when the time ran out.
var ErrUnfinished = errors.New("the drain stopped")

// Options are those of kubectl drain.
type Options struct {
	// Force evicts pods that no controller would replace.
	Force              bool
	DeleteEmptyDirData bool
	// GracePeriodSeconds replaces each pod's own, unless it is negative.
	GracePeriodSeconds int
	Timeout            time.Duration
}

func (o Options) helper(ctx context.Context, client kubernetes.Interface, node *corev1.Node) *drain.Helper {
	helper := &drain.Helper{
		Ctx:                  ctx,
		Client:               client,
		Force:                o.Force,
		DeleteEmptyDirData:   o.DeleteEmptyDirData,
		GracePeriodSeconds:   o.GracePeriodSeconds,
		IgnoreAllDaemonSets:  true,
		EvictErrorRetryDelay: time.Second,
		Out:                  io.Discard,
		ErrOut:               io.Discard,
	}
	if nodeinfo.Unreachable(node) {
		// No kubelet will confirm a pod's end, so its grace period has to do.
		helper.SkipWaitForDeleteTimeoutSeconds = 1
	}
	return helper
}

// Pods returns the pods that a drain would evict. It fails if evicting one would
// lose something that the options do not give up.
func Pods(ctx context.Context, client kubernetes.Interface, node *corev1.Node, options Options) ([]corev1.Pod, error) {
	list, errs := options.helper(ctx, client, node).GetPodsForDeletion(node.Name)
	if len(errs) > 0 {
		return nil, fmt.Errorf("draining %s: %w", node.Name, errors.Join(errs...))
	}
	return list.Pods(), nil
}

// Run cordons a node and evicts its pods, other than static and DaemonSet pods.
func Run(ctx context.Context, client kubernetes.Interface, node *corev1.Node, options Options, out io.Writer) error {
	// A drain that is bound to be refused leaves the node as it was.
	if _, err := Pods(ctx, client, node, options); err != nil {
		return err
	}
	if err := drain.RunCordonOrUncordon(options.helper(ctx, client, node), node.DeepCopy(), true); err != nil {
		return err
	}
	fmt.Fprintf(out, "node/%s cordoned\n", node.Name)
	pods, err := Pods(ctx, client, node, options)
	if err != nil {
		return err
	}
	if len(pods) > 0 && nodeinfo.Unreachable(node) {
		fmt.Fprintf(out, "node/%s is unreachable: each pod counts as gone when its grace period ends\n", node.Name)
	}

	limited, cancel := context.WithTimeout(ctx, options.Timeout)
	defer cancel()
	progress := newProgress(out, pods)
	helper := options.helper(limited, watchedClient{client, progress}, node)
	helper.OnPodDeletionOrEvictionFinished = func(pod *corev1.Pod, _ bool, err error) {
		if err == nil {
			progress.gone(pod.Namespace, pod.Name)
		}
	}
	switch err := helper.DeleteOrEvictPods(pods); {
	case err == nil:
		fmt.Fprintf(out, "node/%s drained\n", node.Name)
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("interrupted: %s stays cordoned", node.Name)
	case limited.Err() != nil:
		return fmt.Errorf("%w after %s, and %s stays cordoned:\n  %s",
			ErrUnfinished, options.Timeout, node.Name, strings.Join(progress.remaining(), "\n  "))
	default:
		return err
	}
}
