package inventory

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	kjson "sigs.k8s.io/json"

	"picket.dev/picket/pkg/printable"
)

// document is an object of any kind, read as if it were a pod or a list. Those
// are most of a dump, and so take one pass. Fields that play no part are left
// out, which also keeps a placeholder in one of them from being an error.
type document struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        metadata `json:"metadata"`
	Spec            podSpec  `json:"spec"`
	Status          struct {
		Phase   corev1.PodPhase `json:"phase"`
		PodIP   string          `json:"podIP"`
		PodIPs  []corev1.PodIP  `json:"podIPs"`
		HostIP  string          `json:"hostIP"`
		HostIPs []corev1.HostIP `json:"hostIPs"`
	} `json:"status"`
	Items []json.RawMessage `json:"items"`
}

type metadata struct {
	Name              string                  `json:"name"`
	GenerateName      string                  `json:"generateName"`
	Namespace         string                  `json:"namespace"`
	UID               types.UID               `json:"uid"`
	Labels            map[string]string       `json:"labels"`
	OwnerReferences   []metav1.OwnerReference `json:"ownerReferences"`
	CreationTimestamp metav1.Time             `json:"creationTimestamp"`
	DeletionTimestamp *metav1.Time            `json:"deletionTimestamp"`
	// Continue is a list's.
	Continue string `json:"continue"`
}

func (m *metadata) objectMeta() metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Name: m.Name, Namespace: m.Namespace, UID: m.UID, Labels: m.Labels, OwnerReferences: m.OwnerReferences,
		CreationTimestamp: m.CreationTimestamp, DeletionTimestamp: m.DeletionTimestamp,
	}
}

type podSpec struct {
	NodeName       string           `json:"nodeName"`
	HostNetwork    bool             `json:"hostNetwork"`
	DNSPolicy      corev1.DNSPolicy `json:"dnsPolicy"`
	Containers     []container      `json:"containers"`
	InitContainers []container      `json:"initContainers"`
}

type container struct {
	Ports         []corev1.ContainerPort         `json:"ports"`
	RestartPolicy *corev1.ContainerRestartPolicy `json:"restartPolicy"`
}

func (d *document) pod() *corev1.Pod {
	containers := func(from []container) (to []corev1.Container) {
		for _, c := range from {
			if len(c.Ports) > 0 {
				to = append(to, corev1.Container{Ports: c.Ports, RestartPolicy: c.RestartPolicy})
			}
		}
		return to
	}
	return &corev1.Pod{
		ObjectMeta: d.Metadata.objectMeta(),
		Spec: corev1.PodSpec{
			NodeName: d.Spec.NodeName, HostNetwork: d.Spec.HostNetwork, DNSPolicy: d.Spec.DNSPolicy,
			Containers: containers(d.Spec.Containers), InitContainers: containers(d.Spec.InitContainers),
		},
		Status: corev1.PodStatus{Phase: d.Status.Phase, PodIP: d.Status.PodIP, PodIPs: d.Status.PodIPs, HostIP: d.Status.HostIP, HostIPs: d.Status.HostIPs},
	}
}

// decoder adds JSON documents to an inventory.
type decoder struct {
	*Inventory
	// namespace is for the objects that name none.
	namespace string
	// trusted means that an API server, which may be newer, has checked the policies.
	trusted bool
	// flaw is what strict YAML holds against the document. Only a policy fails on it.
	flaw error
}

var unmarshal = kjson.UnmarshalCaseSensitivePreserveInts

// maxListDepth keeps Lists inside Lists, which are read once for each level, cheap.
const maxListDepth = 8

// add takes an object or a list, and returns the list's continue token. Items of
// a typed list, such as a PodList, have the list's type.
func (d *decoder) add(data []byte, implied metav1.TypeMeta, depth int) (string, error) {
	doc := &document{TypeMeta: implied}
	// What does not fit a pod may be fine in another kind.
	misfit := unmarshal(data, doc)
	kind, isList := strings.CutSuffix(doc.Kind, "List")
	switch syntax, _ := kjson.SyntaxErrorOffset(misfit); {
	case syntax:
		return "", misfit
	case doc.Kind == "" || doc.APIVersion == "":
		return "", errors.New("not a Kubernetes object: it needs a kind and an apiVersion")
	case isList && depth == maxListDepth:
		return "", fmt.Errorf("lists are nested more than %d deep", maxListDepth)
	case isList:
		for i, item := range doc.Items {
			if _, err := d.add(item, metav1.TypeMeta{APIVersion: doc.APIVersion, Kind: kind}, depth+1); err != nil {
				return "", fmt.Errorf("items[%d]: %w", i, err)
			}
		}
		return doc.Metadata.Continue, nil
	}
	doc.Metadata.Namespace = cmp.Or(doc.Metadata.Namespace, d.namespace)
	doc.Metadata.Name = cmp.Or(doc.Metadata.Name, doc.Metadata.GenerateName)
	if err := d.addObject(doc, misfit, data); err != nil {
		return "", fmt.Errorf("%s %q: %w", printable.Text(doc.Kind), doc.Metadata.Name, err)
	}
	return "", nil
}

func (d *decoder) addObject(doc *document, misfit error, data []byte) error {
	key := types.NamespacedName{Namespace: doc.Metadata.Namespace, Name: doc.Metadata.Name}
	switch kind := doc.GroupVersionKind().GroupKind(); kind {
	case schema.GroupKind{Kind: "Pod"}:
		put(d.Pods, key, doc.pod(), mergePod)
		return misfit
	case schema.GroupKind{Kind: "Namespace"}:
		return decodeInto(d.Namespaces, key.Name, data, mergeMeta)
	case schema.GroupKind{Kind: "Node"}:
		return decodeInto(d.Nodes, key.Name, data, mergeMeta)
	case schema.GroupKind{Kind: "Service"}:
		return decodeInto(d.Services, key, data, mergeService)
	case schema.GroupKind{Group: discoveryv1.GroupName, Kind: "EndpointSlice"}:
		return decodeInto(d.Slices, key, data, mergeMeta)
	default:
		if workloadKinds[kind] {
			return d.addWorkload(doc, data)
		}
		return d.addPolicy(doc, key, data)
	}
}

func decodeInto[K comparable, T any](to map[K]*T, key K, data []byte, merge func(old, next *T) *T) error {
	object := new(T)
	err := unmarshal(data, object)
	put(to, key, object, merge)
	return err
}

var workloadKinds = map[schema.GroupKind]bool{
	{Group: "apps", Kind: "Deployment"}: true, {Group: "apps", Kind: "StatefulSet"}: true,
	{Group: "apps", Kind: "DaemonSet"}: true, {Group: "apps", Kind: "ReplicaSet"}: true,
	{Group: "batch", Kind: "Job"}: true, {Group: "batch", Kind: "CronJob"}: true,
	{Kind: "ReplicationController"}: true, {Group: "argoproj.io", Kind: "Rollout"}: true,
}

type workloadSpec struct {
	Replicas    *int            `json:"replicas"`
	Selector    json.RawMessage `json:"selector"`
	Template    document        `json:"template"`
	JobTemplate *workload       `json:"jobTemplate"`
}

type workload struct {
	Spec workloadSpec `json:"spec"`
}

func (d *decoder) addWorkload(doc *document, data []byte) error {
	w := &workload{}
	if err := unmarshal(data, w); err != nil {
		return err
	}
	spec := &cmp.Or(w.Spec.JobTemplate, w).Spec
	template := &Template{ObjectMeta: doc.Metadata.objectMeta(), Replicas: ptr.Deref(spec.Replicas, 1), Pod: spec.Template.pod(), Edited: doc.Metadata.UID == ""}
	// A Job's selector is new for each run, and a ReplicationController's has another form.
	if doc.GroupVersionKind().Group == "apps" && spec.Selector != nil {
		if err := unmarshal(spec.Selector, &template.Selector); err != nil {
			return fmt.Errorf("spec.selector: %w", err)
		}
	}
	put(d.Templates, WorkloadKey{template.Namespace, template.Name, doc.Kind}, template, mergeTemplate)
	return nil
}
