package workload

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"picket.dev/picket/test/lab"
)

// Load puts the cluster in a lab's API server. Its pods have no sandboxes.
func (c *Cluster) Load(ctx context.Context, l *lab.Lab) error {
	// The API server has made its own.
	namespaces := slices.DeleteFunc(slices.Clone(c.Namespaces), func(n *corev1.Namespace) bool { return n.Name == System })
	if err := l.Restore(ctx, appendAll(appendAll(appendAll(nil, c.Nodes), namespaces), c.Policies)); err != nil {
		return err
	}
	// Managed fields are half of a real pod, and only the API server writes them.
	first, err := CreatePod(ctx, l.Client, c.Pods[0])
	if err != nil {
		return err
	}
	if first, err = ReportPod(ctx, l.Client, first); err != nil {
		return err
	}
	c.Pods[0].UID = first.UID
	for _, pod := range c.Pods {
		pod.ManagedFields = first.ManagedFields
	}
	if err := l.Restore(ctx, appendAll(nil, c.Pods[1:])); err != nil {
		return err
	}
	// Services go through the API server, which allocates their addresses.
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for _, service := range c.Services {
		group.Go(func() error {
			_, err := l.Client.CoreV1().Services(service.Namespace).Create(ctx, service, metav1.CreateOptions{})
			return err
		})
	}
	return group.Wait()
}

// CreatePod creates a generated pod, which is then Pending. The result has the
// status that ReportPod is to write.
func CreatePod(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod) (*corev1.Pod, error) {
	stored, err := client.CoreV1().Pods(pod.Namespace).Create(ctx, pod, metav1.CreateOptions{FieldManager: "kube-controller-manager"})
	if err != nil {
		return nil, err
	}
	stored.Status = pod.Status
	return stored, nil
}

// ReportPod writes a pod's status, as kubelet does once the pod has started.
func ReportPod(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod) (*corev1.Pod, error) {
	return client.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, pod, metav1.UpdateOptions{FieldManager: "kubelet"})
}
