package stage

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
	"sigs.k8s.io/yaml"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

// Replay makes the cluster follow a described one, as its users and kubelets would.
type Replay struct {
	*Scene
	State *reference.Cluster
	// started has a pod for each Pod of the state, by key.
	started map[string]*lab.Pod
}

func (s *Scene) Replay() *Replay {
	r := &Replay{Scene: s, State: &reference.Cluster{}, started: map[string]*lab.Pod{}}
	s.Cleanup(func() { r.Become(&reference.Cluster{}) })
	return r
}

// Become applies the difference between the state and next.
func (r *Replay) Become(next *reference.Cluster) {
	r.Helper()
	before := scenario.Objects(r.State)
	for _, object := range scenario.Objects(next) {
		event := scenario.Event{New: object}
		if i := slices.IndexFunc(before, func(old scenario.Object) bool { return scenario.Key(old) == scenario.Key(object) }); i >= 0 {
			event.Old = before[i]
			before = slices.Delete(before, i, i+1)
		}
		if !reflect.DeepEqual(event.Old, event.New) {
			r.Apply(event)
		}
	}
	for _, object := range slices.Backward(before) {
		r.Apply(scenario.Event{Old: object})
	}
}

func (r *Replay) Apply(event scenario.Event) {
	r.Helper()
	if event.Old != nil && event.New != nil && event.Old.GetUID() != event.New.GetUID() {
		r.Apply(scenario.Event{Old: event.Old})
		event.Old = nil
	}
	r.State = scenario.Apply(r.State, event)
	ctx := context.Background()
	switch object := event.Object().(type) {
	case *corev1.Node:
		_, err := r.Lab.Client.CoreV1().Nodes().Patch(ctx, object.Name, types.JSONPatchType, r.metadataPatch(event.New), metav1.PatchOptions{})
		r.Must(err)
	case *corev1.Namespace:
		// Deleting a namespace is slow, and an empty one has no effect.
		namespaces := r.Lab.Client.CoreV1().Namespaces()
		_, err := namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: object.Name}}, metav1.CreateOptions{})
		if !apierrors.IsAlreadyExists(err) {
			r.Must(err)
		}
		_, err = namespaces.Patch(ctx, object.Name, types.JSONPatchType, r.metadataPatch(event.New), metav1.PatchOptions{})
		r.Must(err)
	case *corev1.Pod:
		r.applyPod(ctx, event, object)
	default:
		if event.New == nil {
			r.Remove(object)
		} else {
			r.Put(object)
		}
	}
}

// metadataPatch sets an object's labels and annotations, or with nil clears them.
func (r *Replay) metadataPatch(object scenario.Object) []byte {
	var labels, annotations map[string]string
	if object != nil {
		labels, annotations = object.GetLabels(), object.GetAnnotations()
	}
	patch, err := json.Marshal([]map[string]any{
		{"op": "add", "path": "/metadata/labels", "value": labels},
		{"op": "add", "path": "/metadata/annotations", "value": annotations},
	})
	r.Must(err)
	return patch
}

func (r *Replay) applyPod(ctx context.Context, event scenario.Event, want *corev1.Pod) {
	r.Helper()
	key := scenario.Key(want)
	pod := r.started[key]
	switch {
	case event.New == nil:
		delete(r.started, key)
		if pod != nil {
			r.Must(pod.Remove(ctx))
		}
		return
	case event.Old == nil:
		pod = r.nodeNamed(want.Spec.NodeName).NewPod(lab.PodSpec{Namespace: want.Namespace, Name: want.Name, Labels: want.Labels,
			Edit: func(object *corev1.Pod) { object.Spec = want.Spec }})
		r.started[key] = pod
		r.Must(pod.Create(ctx))
	default:
		_, err := r.Lab.Client.CoreV1().Pods(want.Namespace).Patch(ctx, want.Name, types.JSONPatchType, r.metadataPatch(want), metav1.PatchOptions{})
		r.Must(err)
	}
	switch phase := want.Status.Phase; phase {
	case pod.Object.Status.Phase:
		if want.DeletionTimestamp != nil && phase == corev1.PodRunning {
			r.Must(pod.Terminate(ctx))
		}
	case corev1.PodRunning:
		if !want.Spec.HostNetwork {
			sandbox, err := pod.NewSandbox()
			r.Must(err)
			sandbox.Runtime.CapabilityArgs["ips"] = scenario.Addresses(want)
		}
		r.Must(pod.Start(ctx))
	default:
		if sandbox := pod.Sandbox(); sandbox != nil {
			r.Must(sandbox.Del(ctx))
			r.Must(sandbox.Close())
		}
		r.Must(pod.SetPhase(ctx, phase))
	}
}

// endAt returns what has an address, or nil.
func (r *Replay) endAt(address netip.Addr) lab.Endpoint {
	if pod := r.State.PodAt(address); pod != nil {
		return r.started[scenario.Key(pod)]
	}
	for _, node := range r.Lab.Nodes {
		if node.Addr(lab.FamilyOf(address)) == address {
			return node
		}
	}
	if slices.ContainsFunc(lab.OutsideRanges, func(outside netip.Prefix) bool { return outside.Contains(address) }) {
		return r.Lab.Outside.At(address.String())
	}
	return nil
}

func (r *Replay) Probe(flow reference.Flow, allowed bool) lab.Probe {
	return lab.Probe{From: r.endAt(flow.From), To: r.endAt(flow.To), Family: lab.FamilyOf(flow.From),
		Protocol: flow.Protocol, Port: int(flow.Port), Want: lab.Allowed(allowed)}
}

// ScenarioOptions returns options for a generator whose clusters the lab can follow.
func (s *Scene) ScenarioOptions(options scenario.Options) scenario.Options {
	options.Outside = lab.Addrs("198.51.100.7", "203.0.113.200", "2001:db8:1::7", "2001:db8:ffff::c8")
	for _, node := range s.Lab.Nodes {
		options.Nodes = append(options.Nodes, scenario.Node{
			Name:      node.Name,
			Addresses: []netip.Addr{node.Addr(lab.IPv4), node.Addr(lab.IPv6)},
			PodRanges: []netip.Prefix{node.PodCIDR(lab.IPv4), node.PodCIDR(lab.IPv6)},
		})
	}
	return options
}

// FlowsAmong returns the flows between those addresses that are in use, with a pod at one end or both.
func (r *Replay) FlowsAmong(addresses []netip.Addr) (flows []reference.Flow) {
	addresses = slices.DeleteFunc(slices.Clone(addresses), func(address netip.Addr) bool { return r.endAt(address) == nil })
	for _, from := range addresses {
		for _, to := range addresses {
			if from == to || from.Is4() != to.Is4() || r.State.PodAt(from) == nil && r.State.PodAt(to) == nil {
				continue
			}
			for _, target := range scenario.Targets(scenario.Ports...) {
				flow := reference.Flow{From: from, To: to, Protocol: target.Protocol, Port: target.Port}
				if node, isNode := r.endAt(from).(*lab.Node); isNode {
					flow.OpenedByNode = node.Name
				}
				flows = append(flows, flow)
			}
		}
	}
	return flows
}

// ExpectTheReference waits until the flows have the reference evaluator's verdicts.
func (r *Replay) ExpectTheReference(flows []reference.Flow) {
	r.Helper()
	var probes []lab.Probe
	for _, flow := range flows {
		probes = append(probes, r.Probe(flow, r.State.Judge(flow).Allowed()))
	}
	r.Settle()
	if err := r.Lab.Expect(r.Context(), probes...); err != nil {
		r.Fatalf("%v\n%s", err, Dump(r.State))
	}
}

// Dump returns objects as YAML, for a failure's message.
func Dump(objects any) string {
	text, err := yaml.Marshal(objects)
	if err != nil {
		return err.Error()
	}
	return string(text)
}
