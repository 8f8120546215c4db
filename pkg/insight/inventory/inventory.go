// Package inventory holds the objects that verdicts depend on, read from files
// or from a cluster.
package inventory

import (
	"cmp"
	"encoding/json"
	"iter"
	"maps"
	"reflect"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// Inventory is a cluster, or as much of one as some files show. Its objects are
// shared between copies and never change.
type Inventory struct {
	Namespaces      map[string]*corev1.Namespace
	Nodes           map[string]*corev1.Node
	Pods            map[types.NamespacedName]*corev1.Pod
	Templates       map[WorkloadKey]*Template
	Services        map[types.NamespacedName]*corev1.Service
	Slices          map[types.NamespacedName]*discoveryv1.EndpointSlice
	Policies        map[types.NamespacedName]*networkingv1.NetworkPolicy
	ClusterPolicies map[string]*policyv1beta1.ClusterNetworkPolicy
	// Foreign names the policies of other engines that were passed over.
	Foreign []string
}

// WorkloadKey names a workload. A pod that has no owner is one, of kind Pod.
type WorkloadKey struct{ Namespace, Name, Kind string }

// Template is what a workload's pods are made from.
type Template struct {
	metav1.ObjectMeta
	Selector *metav1.LabelSelector
	Replicas int
	Pod      *corev1.Pod
	// Edited means that it comes from a manifest, and so overrides the running pods.
	Edited bool
	// Replaced is the template that those pods were made from, if it is known.
	Replaced *corev1.Pod
}

// New returns an empty inventory.
func New() *Inventory {
	return &Inventory{
		Namespaces: map[string]*corev1.Namespace{}, Nodes: map[string]*corev1.Node{},
		Pods: map[types.NamespacedName]*corev1.Pod{}, Templates: map[WorkloadKey]*Template{},
		Services: map[types.NamespacedName]*corev1.Service{}, Slices: map[types.NamespacedName]*discoveryv1.EndpointSlice{},
		Policies: map[types.NamespacedName]*networkingv1.NetworkPolicy{}, ClusterPolicies: map[string]*policyv1beta1.ClusterNetworkPolicy{},
	}
}

// Len counts the objects.
func (inv *Inventory) Len() int {
	return len(inv.Namespaces) + len(inv.Nodes) + len(inv.Pods) + len(inv.Templates) + len(inv.Services) +
		len(inv.Slices) + len(inv.Policies) + len(inv.ClusterPolicies)
}

// With returns the inventory as it would be after a change was applied.
func (inv *Inventory) With(change *Inventory) *Inventory {
	next := New()
	next.apply(inv)
	next.apply(change)
	return next
}

func (inv *Inventory) apply(change *Inventory) {
	putAll(inv.Namespaces, change.Namespaces, mergeMeta)
	putAll(inv.Nodes, change.Nodes, mergeMeta)
	putAll(inv.Pods, change.Pods, mergePod)
	putAll(inv.Templates, change.Templates, mergeTemplate)
	putAll(inv.Services, change.Services, mergeService)
	putAll(inv.Slices, change.Slices, mergeMeta)
	putAll(inv.Policies, change.Policies, mergeMeta)
	putAll(inv.ClusterPolicies, change.ClusterPolicies, mergeMeta)
}

func putAll[K comparable, T any](to, from map[K]*T, merge func(old, next *T) *T) {
	for key, object := range from {
		put(to, key, object, merge)
	}
}

func put[K comparable, T any](to map[K]*T, key K, object *T, merge func(old, next *T) *T) {
	if old := to[key]; old != nil {
		object = merge(old, object)
	}
	to[key] = object
}

// mergeMeta keeps, as kubectl apply does, the labels and annotations that the
// object's last manifest did not set.
func mergeMeta[T any, P interface {
	*T
	metav1.Object
}](old, next *T) *T {
	merged := *next
	var applied struct{ Metadata metav1.ObjectMeta }
	last := P(old).GetAnnotations()[corev1.LastAppliedConfigAnnotation]
	if P(next).GetUID() != "" || json.Unmarshal([]byte(last), &applied) != nil {
		return &merged
	}
	P(&merged).SetLabels(Relabel(P(old).GetLabels(), applied.Metadata.Labels, P(next).GetLabels()))
	P(&merged).SetAnnotations(Relabel(P(old).GetAnnotations(), applied.Metadata.Annotations, P(next).GetAnnotations()))
	return &merged
}

// Relabel returns current without the keys of before, and with after.
func Relabel(current, before, after labels.Set) labels.Set {
	result := labels.Merge(current, nil)
	maps.DeleteFunc(result, func(key, _ string) bool { return before.Has(key) })
	maps.Copy(result, after)
	return result
}

// mergePod leaves a pod where it runs.
func mergePod(old, next *corev1.Pod) *corev1.Pod {
	merged := *next
	if next.Status.PodIP == "" && len(next.Status.PodIPs) == 0 {
		merged.Status, merged.Spec.NodeName = old.Status, old.Spec.NodeName
	}
	return &merged
}

func mergeService(old, next *corev1.Service) *corev1.Service {
	merged := *next
	if next.Spec.ClusterIP == "" {
		merged.Spec.ClusterIP, merged.Spec.ClusterIPs, merged.Status = old.Spec.ClusterIP, old.Spec.ClusterIPs, old.Status
	}
	return &merged
}

func mergeTemplate(old, next *Template) *Template {
	merged := *next
	merged.Edited, merged.Replaced = true, cmp.Or(old.Replaced, old.Pod)
	if !next.Edited && !old.Edited && reflect.DeepEqual(old.Pod, next.Pod) {
		return next // the same workload, in two dumps
	}
	return &merged
}

// Owner returns the workload that a pod belongs to.
func (inv *Inventory) Owner(pod *corev1.Pod) WorkloadKey {
	owner := metav1.GetControllerOfNoCopy(pod)
	if owner == nil || owner.Kind == "Node" {
		return WorkloadKey{pod.Namespace, pod.Name, "Pod"}
	}
	key := WorkloadKey{pod.Namespace, owner.Name, owner.Kind}
	if template := inv.Templates[key]; template != nil {
		if owner := metav1.GetControllerOfNoCopy(template); owner != nil {
			return WorkloadKey{pod.Namespace, owner.Name, owner.Kind}
		}
	} else if name, ok := strings.CutSuffix(key.Name, "-"+pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey]); ok && key.Kind == "ReplicaSet" {
		return WorkloadKey{pod.Namespace, name, "Deployment"}
	}
	return key
}

// WorkloadKeys yields the key of each template and of each pod's owner. Keys repeat.
func (inv *Inventory) WorkloadKeys() iter.Seq[WorkloadKey] {
	return func(yield func(WorkloadKey) bool) {
		for key := range inv.Templates {
			if !yield(key) {
				return
			}
		}
		for _, pod := range inv.Pods {
			if !yield(inv.Owner(pod)) {
				return
			}
		}
	}
}
