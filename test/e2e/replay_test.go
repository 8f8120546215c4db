package e2e

import (
	"context"
	"encoding/json"
	"net/netip"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

// replay makes the cluster follow a described one, as its users and kubelets would.
type replay struct {
	*scene
	state *reference.Cluster
	// started has a pod for each Pod of the state, by key.
	started map[string]*lab.Pod
}

func (s *scene) replay() *replay {
	r := &replay{scene: s, state: &reference.Cluster{}, started: map[string]*lab.Pod{}}
	s.Cleanup(func() { r.become(&reference.Cluster{}) })
	return r
}

// become applies the difference between the state and next.
func (r *replay) become(next *reference.Cluster) {
	r.Helper()
	before := scenario.Objects(r.state)
	for _, object := range scenario.Objects(next) {
		event := scenario.Event{New: object}
		if i := slices.IndexFunc(before, func(old scenario.Object) bool { return scenario.Key(old) == scenario.Key(object) }); i >= 0 {
			event.Old = before[i]
			before = slices.Delete(before, i, i+1)
		}
		if !reflect.DeepEqual(event.Old, event.New) {
			r.apply(event)
		}
	}
	for _, object := range slices.Backward(before) {
		r.apply(scenario.Event{Old: object})
	}
}

func (r *replay) apply(event scenario.Event) {
	r.Helper()
	if event.Old != nil && event.New != nil && event.Old.GetUID() != event.New.GetUID() {
		r.apply(scenario.Event{Old: event.Old})
		event.Old = nil
	}
	r.state = scenario.Apply(r.state, event)
	ctx := context.Background()
	switch object := event.Object().(type) {
	case *corev1.Node:
		_, err := cluster.Client.CoreV1().Nodes().Patch(ctx, object.Name, types.JSONPatchType, r.metadataPatch(event.New), metav1.PatchOptions{})
		r.must(err)
	case *corev1.Namespace:
		// Deleting a namespace is slow, and an empty one has no effect.
		namespaces := cluster.Client.CoreV1().Namespaces()
		_, err := namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: object.Name}}, metav1.CreateOptions{})
		if !apierrors.IsAlreadyExists(err) {
			r.must(err)
		}
		_, err = namespaces.Patch(ctx, object.Name, types.JSONPatchType, r.metadataPatch(event.New), metav1.PatchOptions{})
		r.must(err)
	case *corev1.Pod:
		r.applyPod(ctx, event, object)
	default:
		if event.New == nil {
			r.remove(object)
		} else {
			r.put(object)
		}
	}
}

// metadataPatch sets an object's labels and annotations, or with nil clears them.
func (r *replay) metadataPatch(object scenario.Object) []byte {
	var labels, annotations map[string]string
	if object != nil {
		labels, annotations = object.GetLabels(), object.GetAnnotations()
	}
	patch, err := json.Marshal([]map[string]any{
		{"op": "add", "path": "/metadata/labels", "value": labels},
		{"op": "add", "path": "/metadata/annotations", "value": annotations},
	})
	r.must(err)
	return patch
}

func (r *replay) applyPod(ctx context.Context, event scenario.Event, want *corev1.Pod) {
	r.Helper()
	key := scenario.Key(want)
	pod := r.started[key]
	switch {
	case event.New == nil:
		delete(r.started, key)
		if pod != nil {
			r.must(pod.Remove(ctx))
		}
		return
	case event.Old == nil:
		pod = nodeNamed(want.Spec.NodeName).NewPod(lab.PodSpec{Namespace: want.Namespace, Name: want.Name, Labels: want.Labels,
			Edit: func(object *corev1.Pod) { object.Spec = want.Spec }})
		r.started[key] = pod
		r.must(pod.Create(ctx))
	default:
		_, err := cluster.Client.CoreV1().Pods(want.Namespace).Patch(ctx, want.Name, types.JSONPatchType, r.metadataPatch(want), metav1.PatchOptions{})
		r.must(err)
	}
	switch phase := want.Status.Phase; {
	case phase == pod.Object.Status.Phase:
		if want.DeletionTimestamp != nil && phase == corev1.PodRunning {
			r.must(pod.Terminate(ctx))
		}
	case phase == corev1.PodRunning:
		if !want.Spec.HostNetwork {
			sandbox, err := pod.NewSandbox()
			r.must(err)
			sandbox.Runtime.CapabilityArgs["ips"] = scenario.Addresses(want)
		}
		r.must(pod.Start(ctx))
	default:
		if sandbox := pod.Sandbox(); sandbox != nil {
			r.must(sandbox.Del(ctx))
			r.must(sandbox.Close())
		}
		r.must(pod.SetPhase(ctx, phase))
	}
}

// endAt returns what has an address, or nil.
func (r *replay) endAt(address netip.Addr) lab.Endpoint {
	if pod := r.state.PodAt(address); pod != nil {
		return r.started[scenario.Key(pod)]
	}
	for _, node := range cluster.Nodes {
		if node.Addr(lab.FamilyOf(address)) == address {
			return node
		}
	}
	if slices.ContainsFunc(lab.OutsideRanges, func(outside netip.Prefix) bool { return outside.Contains(address) }) {
		return cluster.Outside.At(address.String())
	}
	return nil
}

func (r *replay) probe(flow reference.Flow, allowed bool) lab.Probe {
	return lab.Probe{From: r.endAt(flow.From), To: r.endAt(flow.To), Family: lab.FamilyOf(flow.From),
		Protocol: flow.Protocol, Port: int(flow.Port), Want: lab.Allowed(allowed)}
}
