package lab

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"reflect"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// etcd refuses larger transactions.
const (
	maxTransactionPuts  = 128
	maxTransactionBytes = 1 << 20
)

// Restore writes Nodes, Namespaces, Pods, NetworkPolicies and Picket's kinds
// straight to etcd, with their UIDs and statuses. That is many times quicker
// than creating them, and validates nothing. It returns when all are served.
func (l *Lab) Restore(ctx context.Context, objects []runtime.Object) error {
	type put struct {
		Key   []byte `json:"key"`
		Value []byte `json:"value"`
	}
	var puts []map[string]put
	size, resources := 0, map[schema.GroupVersionResource]bool{}
	for i, object := range objects {
		resource, key, value, err := stored(object)
		if err != nil {
			return err
		}
		resources[resource] = true
		puts, size = append(puts, map[string]put{"requestPut": {[]byte(key), value}}), size+len(value)
		if len(puts) < maxTransactionPuts && size < maxTransactionBytes && i+1 < len(objects) {
			continue
		}
		body, err := json.Marshal(map[string]any{"success": puts})
		if err != nil {
			return err
		}
		if _, err := l.Control.request(ctx, http.MethodPost, etcdURL+"/v3/kv/txn", string(body)); err != nil {
			return err
		}
		puts, size = nil, 0
	}
	return Eventually(ctx, func(ctx context.Context) error {
		for resource := range resources {
			// The server's cache answers this only once it has caught up with etcd.
			if _, err := l.Dynamic.Resource(resource).List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=none"}); err != nil {
				return err
			}
		}
		return nil
	})
}

// stored returns an object as the API server keeps it in etcd.
func stored(object runtime.Object) (resource schema.GroupVersionResource, key string, value []byte, err error) {
	var folder string
	switch object.(type) {
	case *corev1.Node:
		resource, folder = corev1.SchemeGroupVersion.WithResource("nodes"), "minions"
	case *corev1.Namespace:
		resource, folder = corev1.SchemeGroupVersion.WithResource("namespaces"), "namespaces"
	case *corev1.Pod:
		resource, folder = corev1.SchemeGroupVersion.WithResource("pods"), "pods"
	case *networkingv1.NetworkPolicy:
		resource, folder = networkingv1.SchemeGroupVersion.WithResource("networkpolicies"), "networkpolicies"
	case *v1alpha1.PolicyRecord:
		resource, folder = v1alpha1.SchemeGroupVersion.WithResource("policyrecords"), "picket.dev/policyrecords"
	case *v1alpha1.PolicyNode:
		resource, folder = v1alpha1.SchemeGroupVersion.WithResource("policynodes"), "picket.dev/policynodes"
	default:
		return resource, "", nil, fmt.Errorf("cannot restore a %T", object)
	}
	object = object.DeepCopyObject()
	meta := object.(metav1.Object)
	meta.SetResourceVersion("")
	key = path.Join("/registry", folder, meta.GetNamespace(), meta.GetName())
	object.GetObjectKind().SetGroupVersionKind(resource.GroupVersion().WithKind(reflect.TypeOf(object).Elem().Name()))
	if resource.GroupVersion() == v1alpha1.SchemeGroupVersion {
		value, err = json.Marshal(object)
	} else {
		value, err = runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), object)
	}
	return resource, key, value, err
}
