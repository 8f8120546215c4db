package removal

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/pager"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/digest"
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
		fmt.Fprintln(r.Out, "Picket is not installed, so it has no address to withdraw")
		return nil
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
	backoff := wait.Backoff{Duration: 250 * time.Millisecond, Factor: 1.5, Cap: 5 * time.Second, Steps: 100}
	err = backoff.DelayFunc().Until(limited, true, true, func(ctx context.Context) (bool, error) {
		if len(stale) == 0 {
			return true, nil
		}
		published, err := r.published(ctx)
		if err == nil {
			maps.DeleteFunc(stale, func(e endpoint, _ string) bool { return published[e] == "" })
		}
		return len(stale) == 0, err
	})
	if err != nil && limited.Err() != nil {
		names := slices.Sorted(maps.Values(stale))
		if len(names) > 10 {
			names = append(names[:10], fmt.Sprintf("and %d more", len(names)-10))
		}
		return fmt.Errorf("these pods' addresses still have their access. Check that Picket's controller runs, and that no finalizer holds the pods:\n  %s",
			strings.Join(names, "\n  "))
	}
	if err == nil {
		fmt.Fprintf(r.Out, "Picket publishes no pod address of %s\n", r.Name)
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
