package model

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/insight/inventory"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/pkg/printable"
)

// maxStandIns bounds the pods that are made up for a StatefulSet.
const maxStandIns = 100

// GeneratedLabels are those that controllers give to pods. They differ between
// replicas, revisions or runs.
var GeneratedLabels = []string{
	appsv1.DefaultDeploymentUniqueLabelKey, appsv1.ControllerRevisionHashLabelKey, appsv1.StatefulSetPodNameLabel, appsv1.PodIndexLabel,
	batchv1.JobNameLabel, batchv1.ControllerUidLabel, batchv1.JobCompletionIndexAnnotation,
	"job-name", "controller-uid", "pod-template-generation", "rollouts-pod-template-hash",
}

// Workload is the pods of one owner, or a pod that has none.
type Workload struct {
	inventory.WorkloadKey
	// Pods are sorted by name. If none is running they stand in for those to come.
	Pods []*Pod
	// namesake means that a workload of another kind has the same name.
	namesake bool
}

// String is a name that the commands accept.
func (w *Workload) String() string {
	if w.namesake {
		return w.LongName()
	}
	return printable.Name(w.Namespace, w.Name)
}

// LongName is NAMESPACE/KIND/NAME.
func (w *Workload) LongName() string {
	return printable.Name(w.Namespace, strings.ToLower(w.Kind)+"/"+w.Name)
}

// CompareKeys orders workloads.
func CompareKeys(a, b inventory.WorkloadKey) int {
	return cmp.Or(strings.Compare(a.Namespace, b.Namespace), strings.Compare(a.Name, b.Name), strings.Compare(a.Kind, b.Kind))
}

// Labels returns those that all of the pods have, less GeneratedLabels.
func (w *Workload) Labels() labels.Set {
	shared := labels.Merge(w.Pods[0].Labels, nil)
	maps.DeleteFunc(shared, func(key, value string) bool {
		return slices.Contains(GeneratedLabels, key) ||
			slices.ContainsFunc(w.Pods, func(pod *Pod) bool { return !pod.Labels.Has(key) || pod.Labels[key] != value })
	})
	return shared
}

// Pod is a live pod, or a stand-in made from a template.
type Pod struct {
	Workload *Workload
	Name     string
	Labels   labels.Set
	Ports    []v1alpha1.NamedPort
	// Addrs are the addresses that it owns. On the host's network, its node's.
	Addrs []netip.Addr
	// Object gives its node, network and DNS settings.
	Object *corev1.Pod

	// resolved is nil on the host's network.
	resolved *resolve.Pod
	// twin is the first of the siblings that have the same labels and ports.
	twin    *Pod
	subject *subject
	// role is as of a number of held policies.
	role      *Role
	roleHolds int
}

func (p *Pod) String() string {
	if p.Name == p.Workload.Name {
		return p.Workload.String()
	}
	return printable.Name(p.Workload.Namespace, p.Name)
}

// HostNetwork reports whether the pod counts as its node.
func (p *Pod) HostNetwork() bool { return p.resolved == nil }

// Addr returns the pod's address of a family, if it has one.
func (p *Pod) Addr(family Family) netip.Addr {
	for _, addr := range p.Addrs {
		if FamilyOf(addr) == family {
			return addr
		}
	}
	return netip.Addr{}
}

func (m *Model) addWorkloads() {
	for _, object := range m.Pods {
		if object.Status.Phase == corev1.PodSucceeded || object.Status.Phase == corev1.PodFailed {
			continue
		}
		key := m.Owner(object)
		pod := &Pod{Name: object.Name, Labels: object.Labels, Ports: podinfo.NamedPorts(object), Object: object}
		if template := m.Templates[key]; template != nil && template.Edited {
			pod.remake(template)
		}
		m.addPod(key, object.Name, pod)
	}
	for key, template := range m.Templates {
		// What has an owner is a step between that and the pods.
		if m.workloads[key] == nil && (key.Kind != "ReplicaSet" && key.Kind != "Job" || metav1.GetControllerOfNoCopy(template) == nil) {
			m.addStandIns(key, template)
		}
	}

	m.Workloads = slices.SortedFunc(maps.Values(m.workloads), func(a, b *Workload) int { return CompareKeys(a.WorkloadKey, b.WorkloadKey) })
	for i, w := range m.Workloads {
		if before := m.Workloads[max(i-1, 0)]; before != w && before.Name == w.Name && before.Namespace == w.Namespace {
			before.namesake, w.namesake = true, true
		}
		slices.SortFunc(w.Pods, func(a, b *Pod) int { return strings.Compare(a.Name, b.Name) })
		for j, pod := range w.Pods {
			if pod.twin = pod; pod.resolved == nil {
				pod.Addrs = podinfo.Addresses(pod.Object)
				continue
			}
			pod.Addrs = pod.resolved.Addrs
			if before := w.Pods[max(j-1, 0)]; before.resolved != nil && maps.Equal(before.Labels, pod.Labels) && slices.Equal(before.Ports, pod.Ports) {
				pod.twin = before.twin
			}
		}
	}
}

// remake turns a running pod into the one that an edited template would give.
// It keeps what controllers and webhooks have added.
func (p *Pod) remake(template *inventory.Template) {
	oldLabels, oldPorts := labels.Merge(p.Labels, nil), p.Ports
	for _, key := range GeneratedLabels {
		delete(oldLabels, key)
	}
	if template.Replaced != nil {
		oldLabels, oldPorts = template.Replaced.Labels, podinfo.NamedPorts(template.Replaced)
	}
	p.Labels = inventory.Relabel(p.Labels, oldLabels, template.Pod.Labels)
	added := slices.DeleteFunc(slices.Clone(p.Ports), func(port v1alpha1.NamedPort) bool { return slices.Contains(oldPorts, port) })
	p.Ports = append(podinfo.NamedPorts(template.Pod), added...)

	object := *p.Object
	object.Spec.HostNetwork, object.Spec.DNSPolicy = template.Pod.Spec.HostNetwork, template.Pod.Spec.DNSPolicy
	if object.Spec.HostNetwork != p.Object.Spec.HostNetwork {
		object.Status = corev1.PodStatus{}
	}
	p.Object = &object
}

func (m *Model) addStandIns(key inventory.WorkloadKey, template *inventory.Template) {
	add := func(name string, generated labels.Set) {
		pod := &Pod{Name: name, Labels: labels.Merge(template.Pod.Labels, generated), Ports: podinfo.NamedPorts(template.Pod), Object: template.Pod}
		m.addPod(key, key.Kind+"/"+name, pod)
	}
	switch key.Kind {
	case "StatefulSet":
		for i := range min(max(template.Replicas, 1), maxStandIns) {
			name := key.Name + "-" + strconv.Itoa(i)
			add(name, labels.Set{appsv1.StatefulSetPodNameLabel: name, appsv1.PodIndexLabel: strconv.Itoa(i)})
		}
	case "Job":
		add(key.Name, labels.Set{batchv1.JobNameLabel: key.Name, "job-name": key.Name})
	default:
		add(key.Name, nil)
	}
}

// addPod files a pod, under an ID that is unique in its namespace.
func (m *Model) addPod(key inventory.WorkloadKey, id string, pod *Pod) {
	w := m.workloads[key]
	if w == nil {
		w = &Workload{WorkloadKey: key}
		m.workloads[key] = w
	}
	pod.Workload, w.Pods = w, append(w.Pods, pod)
	m.enter(id, pod)
}

func (m *Model) enter(id string, pod *Pod) {
	namespace := pod.Workload.Namespace
	m.addNamespace(namespace)
	if facts := resolve.TrimPod(pod.Object); facts != nil {
		facts.Labels, facts.Ports = pod.Labels, pod.Ports
		m.resolver.SetPod(namespace, id, facts)
		pod.resolved = m.resolver.Pod(namespace, id)
		m.pods[pod.resolved] = pod
	}
}
