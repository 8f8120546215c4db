// Package apply applies and deletes the objects of a manifest, server-side.
package apply

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
)

// Object is an object of any kind.
type Object = unstructured.Unstructured

// Decode returns the objects in a stream of YAML or JSON documents.
func Decode(manifest []byte) ([]*Object, error) {
	decoder := yaml.NewYAMLOrJSONDecoder(bytes.NewReader(manifest), 4096)
	var objects []*Object
	for document := 1; ; document++ {
		var object *Object // An empty document leaves it nil.
		switch err := decoder.Decode(&object); {
		case errors.Is(err, io.EOF):
			return objects, nil
		case err != nil:
			return nil, fmt.Errorf("document %d: %w", document, err)
		case object != nil:
			objects = append(objects, object)
		}
	}
}

// Name names an object as kubectl does, such as daemonset.apps/picket-agent.
func Name(object *Object) string {
	return strings.ToLower(object.GroupVersionKind().GroupKind().String()) + "/" + object.GetName()
}

// Client writes to one cluster.
type Client struct {
	dynamic      dynamic.Interface
	mapper       meta.ResettableRESTMapper
	fieldManager string
}

// New returns a client whose writes belong to the field manager.
func New(config *rest.Config, fieldManager string) (*Client, error) {
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	kinds, err := discovery.NewDiscoveryClientForConfig(config)
	if err != nil {
		return nil, err
	}
	return &Client{client, restmapper.NewDeferredDiscoveryRESTMapper(memory.NewMemCacheClient(kinds)), fieldManager}, nil
}

const crdKind = "CustomResourceDefinition"

// inOrder puts first what others rest on, and late what runs. What makes the API
// server call a workload is last, or it could refuse that very workload for good.
func inOrder(objects []*Object) []*Object {
	rank := map[string]int{
		crdKind: -2, "Namespace": -1,
		"Deployment": 1, "DaemonSet": 1, "StatefulSet": 1, "Pod": 1,
		"APIService": 2, "MutatingWebhookConfiguration": 2, "ValidatingWebhookConfiguration": 2,
	}
	return slices.SortedStableFunc(slices.Values(objects), func(a, b *Object) int { return rank[a.GetKind()] - rank[b.GetKind()] })
}

// Apply applies CRDs and waits until their kinds are served, then applies the
// rest, ending with workloads and then webhooks. It takes over fields that others
// have set, and writes a line to progress for each object. One with no namespace
// goes in "default".
func (c *Client) Apply(ctx context.Context, objects []*Object, progress io.Writer) error {
	for _, object := range inOrder(objects) {
		resource, err := c.Resource(object)
		if err == nil {
			_, err = resource.Apply(ctx, object.GetName(), object, metav1.ApplyOptions{FieldManager: c.fieldManager, Force: true})
		}
		if err == nil && object.GetKind() == crdKind {
			err = c.waitUntilServed(ctx, object)
		}
		if err != nil {
			return fmt.Errorf("applying %s: %w", Name(object), err)
		}
		fmt.Fprintln(progress, Name(object), "applied")
	}
	return nil
}

func (c *Client) waitUntilServed(ctx context.Context, crd *Object) error {
	kind := crd.GroupVersionKind().GroupKind()
	kind.Group, _, _ = unstructured.NestedString(crd.Object, "spec", "group")
	kind.Kind, _, _ = unstructured.NestedString(crd.Object, "spec", "names", "kind")
	var last error
	err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(context.Context) (bool, error) {
		if _, last = c.mapper.RESTMapping(kind); last != nil {
			c.mapper.Reset()
		}
		return last == nil, nil
	})
	return errors.Join(err, last)
}

// Delete deletes the objects in the reverse of Apply's order, and does not wait
// for them to go. Those that are absent are no error.
func (c *Client) Delete(ctx context.Context, objects []*Object, progress io.Writer) error {
	for _, object := range slices.Backward(inOrder(objects)) {
		resource, err := c.Resource(object)
		if err == nil {
			err = resource.Delete(ctx, object.GetName(), metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)})
		}
		switch {
		case err == nil:
			fmt.Fprintln(progress, Name(object), "deleted")
		case !isAbsent(err):
			return fmt.Errorf("deleting %s: %w", Name(object), err)
		}
	}
	return nil
}

// WaitUntilGone returns when none of the objects exists.
func (c *Client) WaitUntilGone(ctx context.Context, objects []*Object) error {
	for _, object := range objects {
		err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(ctx context.Context) (bool, error) {
			resource, err := c.Resource(object)
			if err == nil {
				_, err = resource.Get(ctx, object.GetName(), metav1.GetOptions{})
			}
			if isAbsent(err) {
				return true, nil
			}
			return false, err
		})
		if err != nil {
			return fmt.Errorf("waiting for %s to go: %w", Name(object), err)
		}
	}
	return nil
}

func isAbsent(err error) bool { return apierrors.IsNotFound(err) || meta.IsNoMatchError(err) }

// Resource returns the client for an object's kind and namespace.
func (c *Client) Resource(object *Object) (dynamic.ResourceInterface, error) {
	kind := object.GroupVersionKind()
	mapping, err := c.mapper.RESTMapping(kind.GroupKind(), kind.Version)
	if err != nil {
		return nil, err
	}
	resource := c.dynamic.Resource(mapping.Resource)
	switch {
	case mapping.Scope.Name() == meta.RESTScopeNameRoot:
		return resource, nil
	case object.GetNamespace() == "":
		return resource.Namespace(metav1.NamespaceDefault), nil
	}
	return resource.Namespace(object.GetNamespace()), nil
}
