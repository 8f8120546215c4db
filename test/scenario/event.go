package scenario

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/test/reference"
)

// Object is a pointer to a Node, Namespace, Pod, NetworkPolicy or ClusterNetworkPolicy.
type Object interface {
	metav1.Object
	runtime.Object
}

// Key tells an object from all others that can exist at the same time.
func Key(object Object) string {
	return fmt.Sprintf("%T %s/%s", object, object.GetNamespace(), object.GetName())
}

// Event is a change to one object. Old is nil for a creation and New for a
// deletion. If their UIDs differ, the object was deleted and made again, which
// is how an informer can see that too.
type Event struct {
	What     string
	Old, New Object
}

// Object returns the object's new state, or its last if it was deleted.
func (e Event) Object() Object { return cmp.Or(e.New, e.Old) }

func (e Event) String() string { return e.What + ": " + Key(e.Object()) }

// Apply returns the cluster that results from an event.
func Apply(cluster *reference.Cluster, event Event) *reference.Cluster {
	return &reference.Cluster{
		Nodes:           applyTo(cluster.Nodes, event),
		Namespaces:      applyTo(cluster.Namespaces, event),
		Pods:            applyTo(cluster.Pods, event),
		Policies:        applyTo(cluster.Policies, event),
		ClusterPolicies: applyTo(cluster.ClusterPolicies, event),
	}
}

func applyTo[T Object](objects []T, event Event) []T {
	changed, ofThisKind := event.Object().(T)
	if !ofThisKind {
		return objects
	}
	objects = slices.DeleteFunc(slices.Clone(objects), func(object T) bool { return Key(object) == Key(changed) })
	if event.New != nil {
		objects = append(objects, changed)
	}
	slices.SortStableFunc(objects, func(a, b T) int { return a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time) })
	return objects
}

// Objects lists a cluster's objects in an order in which they can be created.
func Objects(cluster *reference.Cluster) []Object {
	return slices.Concat(asObjects(cluster.Nodes), asObjects(cluster.Namespaces), asObjects(cluster.Pods),
		asObjects(cluster.Policies), asObjects(cluster.ClusterPolicies))
}

func asObjects[T Object](list []T) []Object {
	objects := make([]Object, len(list))
	for i, object := range list {
		objects[i] = object
	}
	return objects
}

// Next makes one change to the cluster and returns it.
func (g *Generator) Next() Event {
	changes := []func() (Event, bool){
		g.createPod, g.createPod, g.createPod, g.startPod, g.startPod, g.relabelPod, g.relabelPod, g.annotatePod,
		g.terminatePod, g.finishPod, g.deletePod, g.recreatePod,
		g.relabelNamespace, g.relabelNamespace, g.recreateNamespace,
		g.createPolicy, g.createPolicy, g.editPolicy, g.editPolicy, g.editPolicy, g.deletePolicy,
	}
	if g.options.GuardRails {
		changes = append(changes, g.reannotateNamespace, g.relabelNode, g.createPolicy, g.editPolicy, g.deletePolicy)
	}
	if g.options.Audit {
		changes = append(changes, g.switchMode)
	}
	for len(g.queued) == 0 {
		if event, ok := pick(g, changes)(); ok {
			g.queued = append(g.queued, event)
		}
	}
	event := g.queued[0]
	g.queued = g.queued[1:]
	g.cluster = Apply(g.cluster, event)
	return event
}

// edit changes a copy of one of the objects, unless change declines.
func edit[T Object](g *Generator, what string, objects []T, change func(T) bool) (Event, bool) {
	if len(objects) == 0 {
		return Event{}, false
	}
	old := pick(g, objects)
	changed := old.DeepCopyObject().(T)
	return Event{What: what, Old: old, New: changed}, change(changed)
}

func remove[T Object](g *Generator, what string, objects []T) (Event, bool) {
	event, ok := edit(g, what, objects, func(T) bool { return true })
	event.New = nil
	return event, ok
}

func running(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning }

func (g *Generator) createPod() (Event, bool) {
	pod := g.pod(g.meta(pick(g, namespaceNames), ""), pick(g, g.options.Nodes).Name)
	if g.chance(0.1) {
		// Here every port is a host port, and those may not repeat.
		pod.Spec.HostNetwork, pod.Spec.Containers, pod.Spec.InitContainers = true, pod.Spec.Containers[:1], nil
		pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{Name: pick(g, portNames), ContainerPort: pick(g, Ports)}}
	}
	roomy := len(g.cluster.Pods) < len(g.options.Nodes)*(podsPerNode+1)
	return Event{What: "create pod", New: pod}, roomy && (g.chance(0.1) || g.start(pod))
}

func (g *Generator) startPod() (Event, bool) {
	return edit(g, "start pod", g.cluster.Pods, func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodPending && g.start(pod) })
}

func (g *Generator) relabelPod() (Event, bool) {
	return edit(g, "relabel pod", g.cluster.Pods, func(pod *corev1.Pod) bool {
		pod.Labels = g.labels(podLabels)
		return true
	})
}

// annotatePod claims an address and exemptions in ways that must have no effect.
func (g *Generator) annotatePod() (Event, bool) {
	return edit(g, "annotate pod", g.cluster.Pods, func(pod *corev1.Pod) bool {
		pod.Annotations = map[string]string{
			"vpc.amazonaws.com/pod-ips": pick(g, g.Addresses()).String(),
			reference.ModeAnnotation:    reference.AuditMode,
		}
		return true
	})
}

func (g *Generator) terminatePod() (Event, bool) {
	return edit(g, "terminate pod", g.cluster.Pods, func(pod *corev1.Pod) bool {
		now := g.now()
		pod.DeletionTimestamp = &now
		return running(pod)
	})
}

func (g *Generator) finishPod() (Event, bool) {
	return edit(g, "finish pod", g.cluster.Pods, func(pod *corev1.Pod) bool {
		was := running(pod)
		pod.Status.Phase = pick(g, []corev1.PodPhase{corev1.PodSucceeded, corev1.PodFailed})
		return was
	})
}

func (g *Generator) deletePod() (Event, bool) { return remove(g, "delete pod", g.cluster.Pods) }

// recreatePod keeps the name, and half of the time the node and addresses too.
func (g *Generator) recreatePod() (Event, bool) {
	return edit(g, "recreate pod", g.cluster.Pods, func(pod *corev1.Pod) bool {
		old := *pod
		*pod = *g.pod(g.meta(old.Namespace, old.Name), pick(g, g.options.Nodes).Name)
		if running(&old) && !old.Spec.HostNetwork && g.chance(0.5) {
			pod.Spec.NodeName, pod.Status = old.Spec.NodeName, old.Status
			return true
		}
		return g.start(pod)
	})
}

func (g *Generator) relabelNamespace() (Event, bool) {
	return edit(g, "relabel namespace", g.cluster.Namespaces, func(namespace *corev1.Namespace) bool {
		g.labelNamespace(namespace)
		return true
	})
}

func (g *Generator) reannotateNamespace() (Event, bool) {
	return edit(g, "annotate namespace", g.cluster.Namespaces, func(namespace *corev1.Namespace) bool {
		g.annotateNamespace(namespace)
		return true
	})
}

// recreateNamespace empties a namespace, deletes it and makes it again. That is
// a large change, so it is rare.
func (g *Generator) recreateNamespace() (Event, bool) {
	if !g.chance(0.15) {
		return Event{}, false
	}
	namespace := pick(g, g.cluster.Namespaces)
	for _, object := range Objects(g.cluster) {
		if object.GetNamespace() == namespace.Name {
			g.queued = append(g.queued, Event{What: "empty namespace", Old: object})
		}
	}
	g.queued = append(g.queued, Event{What: "delete namespace", Old: namespace})
	return Event{What: "create namespace", New: g.namespace(namespace.Name)}, true
}

func (g *Generator) relabelNode() (Event, bool) {
	return edit(g, "relabel node", g.cluster.Nodes, func(node *corev1.Node) bool {
		node.Labels = g.labels(nodeLabels)
		return true
	})
}

func (g *Generator) policies() []Object {
	return append(asObjects(g.cluster.Policies), asObjects(g.cluster.ClusterPolicies)...)
}

func (g *Generator) createPolicy() (Event, bool) {
	if g.options.GuardRails && g.chance(0.4) {
		return Event{What: "create policy", New: g.clusterPolicy(g.meta("", ""))}, len(g.cluster.ClusterPolicies) < maxPolicies
	}
	return Event{What: "create policy", New: g.policy(g.meta(pick(g, namespaceNames), ""))}, len(g.cluster.Policies) < maxPolicies
}

// editPolicy replaces one part of a policy, or now and then the whole object.
func (g *Generator) editPolicy() (Event, bool) {
	what, recreate := "edit policy", g.chance(0.15)
	if recreate {
		what = "recreate policy"
	}
	return edit(g, what, g.policies(), func(policy Object) bool {
		policy.SetGeneration(policy.GetGeneration() + 1)
		meta := g.meta(policy.GetNamespace(), policy.GetName())
		switch policy := policy.(type) {
		case *networkingv1.NetworkPolicy:
			fresh, spec := g.policy(meta), &policy.Spec
			switch part := g.random.IntN(4); {
			case recreate:
				*policy = *fresh
			case part == 0:
				spec.PodSelector = fresh.Spec.PodSelector
			case part == 1:
				spec.Ingress = fresh.Spec.Ingress
			case part == 2:
				spec.Egress, spec.PolicyTypes = fresh.Spec.Egress, fresh.Spec.PolicyTypes
			default:
				*spec = fresh.Spec
			}
		case *v1beta1.ClusterNetworkPolicy:
			fresh, spec := g.clusterPolicy(meta), &policy.Spec
			switch part := g.random.IntN(4); {
			case recreate:
				*policy = *fresh
			case part == 0:
				spec.Subject = fresh.Spec.Subject
			case part == 1:
				spec.Tier, spec.Priority = fresh.Spec.Tier, fresh.Spec.Priority
			case part == 2:
				slices.Reverse(spec.Ingress)
				slices.Reverse(spec.Egress)
			default:
				*spec = fresh.Spec
			}
		}
		return true
	})
}

// switchMode changes only an annotation, and so leaves the generation alone.
func (g *Generator) switchMode() (Event, bool) {
	return edit(g, "switch mode", g.policies(), func(policy Object) bool {
		if policy.GetAnnotations() == nil {
			policy.SetAnnotations(map[string]string{reference.ModeAnnotation: reference.AuditMode})
		} else {
			policy.SetAnnotations(nil)
		}
		return true
	})
}

func (g *Generator) deletePolicy() (Event, bool) { return remove(g, "delete policy", g.policies()) }
