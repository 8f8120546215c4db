package inventory

import (
	"context"
	"fmt"
	"path"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

// resource is a list to ask an API server for.
type resource struct {
	path, selector string
	// optional means that no pod's verdict depends on it, so a user need not be
	// allowed to see it.
	optional bool
}

var resources = []resource{
	{path: "/api/v1/namespaces"},
	{path: "/api/v1/pods"},
	{path: "/api/v1/nodes"},
	{path: "/apis/networking.k8s.io/v1/networkpolicies"},
	{path: "/apis/policy.networking.k8s.io/v1beta1/clusternetworkpolicies"},
	{path: "/api/v1/services", optional: true},
	// The other slices only repeat what pods and Services say.
	{path: "/apis/discovery.k8s.io/v1/endpointslices", optional: true, selector: "endpointslice.kubernetes.io/managed-by!=endpointslice-controller.k8s.io"},
	{path: "/apis/apps/v1/deployments", optional: true},
	{path: "/apis/apps/v1/statefulsets", optional: true},
	{path: "/apis/apps/v1/daemonsets", optional: true},
	{path: "/apis/batch/v1/jobs", optional: true},
	{path: "/apis/batch/v1/cronjobs", optional: true},
}

// FromCluster lists a cluster's objects, in all namespaces: a peer can be anywhere.
func FromCluster(ctx context.Context, client rest.Interface) (*Inventory, error) {
	inv := New()
	group, ctx := errgroup.WithContext(ctx)
	parts := make([]*Inventory, len(resources))
	for i, r := range resources {
		parts[i] = New()
		group.Go(func() error {
			err := r.list(ctx, client, &decoder{Inventory: parts[i], trusted: true})
			// ClusterNetworkPolicy's CRD need not be installed.
			if err == nil || r.optional && apierrors.IsForbidden(err) || apierrors.IsNotFound(err) && path.Base(r.path) == "clusternetworkpolicies" {
				return nil
			}
			return fmt.Errorf("listing %s: %w", path.Base(r.path), err)
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for _, part := range parts {
		inv.apply(part)
	}
	return inv, nil
}

func (r resource) list(ctx context.Context, client rest.Interface, d *decoder) error {
	for token := ""; ; {
		result := client.Get().AbsPath(r.path).SetHeader("Accept", "application/json").
			Param("limit", "2000").Param("labelSelector", r.selector).Param("continue", token).Do(ctx)
		if err := result.Error(); err != nil {
			return err
		}
		page, _ := result.Raw() // the same error
		var err error
		if token, err = d.add(page, metav1.TypeMeta{}, 0); err != nil || token == "" {
			return err
		}
	}
}
