package removal

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/digest"
	"picket.dev/picket/pkg/printable"
)

// endpoint identifies a published pod.
type endpoint struct {
	namespace string
	id        v1alpha1.PodID
}

// AwaitWithdrawal returns when Picket no longer publishes the node's pods.
// Records do not name nodes, and the pods may have been deleted by an earlier
// run, so it waits for each published pod that does not exist on another node.
func (r *Removal) AwaitWithdrawal(ctx context.Context) error {
	stale, err := r.published(ctx)
	if apierrors.IsNotFound(err) {
		return nil // Picket is not installed.
	} else if err != nil {
		return err
	}
	// Pods are read second, so that a new one cannot pass for stale.
	pods := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return r.Metadata.Resource(corev1.SchemeGroupVersion.WithResource("pods")).List(ctx, options)
	})
	elsewhere := metav1.ListOptions{FieldSelector: fields.OneTermNotEqualSelector("spec.nodeName", r.Name).String()}
	err = pods.EachListItem(ctx, elsewhere, func(object runtime.Object) error {
		pod := object.(*metav1.PartialObjectMetadata)
		delete(stale, endpoint{pod.Namespace, digest.Pod(pod.UID)})
		return nil
	})
	if err != nil {
		return fmt.Errorf("listing pods: %w", err)
	}
	limited, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	waiting := func() string { return printable.Some(slices.Sorted(maps.Values(stale)), 10) }
	err = cli.Poll(limited, r.Out, func(ctx context.Context) (string, error) {
		published, err := r.published(ctx)
		if err != nil {
			return "", err
		}
		if maps.DeleteFunc(stale, func(e endpoint, _ string) bool { return published[e] == "" }); len(stale) == 0 {
			return "", nil
		}
		return "waiting for Picket to withdraw " + waiting(), nil
	})
	if err != nil && limited.Err() != nil {
		return fmt.Errorf("the addresses of %s keep their access. Check that Picket's controller runs, and that no finalizer holds the pods", waiting())
	}
	return err
}

// published describes each pod in the records.
func (r *Removal) published(ctx context.Context) (map[endpoint]string, error) {
	records := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return r.Picket.PicketV1alpha1().PolicyRecords().List(ctx, options)
	})
	batches := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.type", string(v1alpha1.RecordEndpoints)).String()}
	published := map[endpoint]string{}
	err := records.EachListItem(ctx, batches, func(object runtime.Object) error {
		batch := object.(*v1alpha1.PolicyRecord).Spec
		for _, group := range batch.Endpoints {
			for _, pod := range group.Pods {
				published[endpoint{batch.Namespace, pod.ID}] = fmt.Sprintf("%s/%s (%s)", batch.Namespace, pod.Name, strings.Join(pod.IPs, ", "))
			}
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("listing Picket's records: %w", err)
	}
	return published, nil
}
