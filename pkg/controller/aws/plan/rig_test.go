package plan_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/controller/aws/plan"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/resolve"
)

// rig is a planner with a store of its own. Its helpers work in the namespace "ns".
type rig struct {
	*testing.T
	options  plan.Options
	trust    bool
	resolver *resolve.Resolver
	planner  *plan.Planner
	now      time.Time
	inputs   []runtime.Object
	stored   map[types.NamespacedName]*awsv1alpha1.PolicyEndpoint
	version  int
	lost     []string
}

func newRig(t *testing.T, options plan.Options) *rig {
	r := &rig{T: t, options: options, now: time.Unix(1, 0), stored: map[types.NamespacedName]*awsv1alpha1.PolicyEndpoint{}}
	r.inputs = []runtime.Object{&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "ns"}}}
	r.restart()
	return r
}

// restart makes a new planner, which has all inputs before it first looks.
func (r *rig) restart() {
	r.resolver = resolve.New()
	r.planner = plan.New(r.resolver, r.options)
	inputs := r.inputs
	r.inputs = nil
	for _, object := range inputs {
		r.apply(object)
	}
	for _, object := range r.stored {
		r.planner.Observe(plan.Trim(object))
	}
}

func nameOf(object any) types.NamespacedName {
	meta := object.(metav1.Object)
	return types.NamespacedName{Namespace: meta.GetNamespace(), Name: meta.GetName()}
}

func (r *rig) forget(object runtime.Object) {
	r.inputs = slices.DeleteFunc(r.inputs, func(other runtime.Object) bool {
		return nameOf(other) == nameOf(object) && fmt.Sprintf("%T", other) == fmt.Sprintf("%T", object)
	})
}

func (r *rig) apply(object runtime.Object) {
	r.forget(object)
	r.inputs = append(r.inputs, object)
	switch object := object.(type) {
	case *corev1.Pod:
		r.resolver.SetPod(object.Namespace, object.Name, plan.TrimPod(object, r.trust))
	case *corev1.Service:
		r.planner.SetService(nameOf(object), plan.TrimService(object))
	case *discoveryv1.EndpointSlice:
		r.planner.SetSlice(r.now, nameOf(object), plan.TrimSlice(object))
	default:
		r.resolver.Apply(object)
	}
}

func (r *rig) remove(object runtime.Object) {
	r.forget(object)
	switch object.(type) {
	case *corev1.Service:
		r.planner.SetService(nameOf(object), nil)
	case *discoveryv1.EndpointSlice:
		r.planner.SetSlice(r.now, nameOf(object), nil)
	default:
		r.resolver.Remove(object)
	}
}

// store is anyone's write, with its watch event.
func (r *rig) store(verb publish.Verb, object *awsv1alpha1.PolicyEndpoint) {
	r.version++
	object.ResourceVersion = fmt.Sprint(r.version)
	if verb == publish.Delete {
		delete(r.stored, nameOf(object))
		r.planner.ObserveDeletion(nameOf(object), object.ResourceVersion)
	} else {
		r.stored[nameOf(object)] = object
		r.planner.Observe(plan.Trim(object))
	}
}

// sync performs all plans, and returns their writes.
func (r *rig) sync() (writes []string) {
	r.Helper()
	for key := range r.planner.Due(r.now) {
		todo := r.planner.Plan(r.now, key)
		if todo.Lost != "" {
			r.lost = append(r.lost, todo.Lost)
		}
		for _, write := range todo.Writes {
			object := write.Object()
			if old := r.stored[nameOf(object)]; (old == nil) != (write.Verb == publish.Create) || old != nil && old.ResourceVersion != object.ResourceVersion {
				r.Fatalf("the %s of %s would conflict", write.Verb, object.Name)
			}
			r.planner.Begin(write)
			r.store(write.Verb, object)
			r.planner.Done(write, object.ResourceVersion, nil)
			writes = append(writes, fmt.Sprint(write.Verb, " ", object.Name))
		}
	}
	if due := r.planner.Due(r.now); len(due) > 0 {
		r.Fatalf("echoes have made %v due", due)
	}
	return writes
}

func (r *rig) expectWrites(want ...string) {
	r.Helper()
	if got := r.sync(); !slices.Equal(got, want) {
		r.Fatalf("wrote %q, want %q", got, want)
	}
}

func (r *rig) objects() []*awsv1alpha1.PolicyEndpoint {
	return slices.SortedFunc(maps.Values(r.stored), func(a, b *awsv1alpha1.PolicyEndpoint) int { return strings.Compare(a.Name, b.Name) })
}

// expect demands one line for each object, in any order: its targets, then its
// entries, with < for ingress and > for egress.
func (r *rig) expect(want ...string) {
	r.Helper()
	r.sync()
	var got []string
	for _, object := range r.objects() {
		var words []string
		for _, target := range object.Spec.PodSelectorEndpoints {
			words = append(words, target.Name)
		}
		for i, entry := range slices.Concat(object.Spec.Ingress, object.Spec.Egress) {
			word := map[bool]string{true: "<", false: ">"}[i < len(object.Spec.Ingress)] + entry.CIDR
			for _, port := range entry.Ports {
				word += strings.TrimSuffix(fmt.Sprintf(",%s/%d-%d", port.Protocol, port.Port, port.EndPort), "-0")
			}
			words = append(words, word+strings.Join(entry.Except, "!"))
		}
		got = append(got, strings.Join(words, " "))
	}
	if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		r.Fatalf("the objects hold %q, want %q", got, want)
	}
}

func (r *rig) expectLost(text string) {
	r.Helper()
	if len(r.lost) != 1 || !strings.Contains(r.lost[0], text) {
		r.Fatalf("the losses are %q, want one with %q", r.lost, text)
	}
}

func parse[T any](r *rig, format string, args ...any) *T {
	r.Helper()
	object := new(T)
	if err := yaml.UnmarshalStrict(fmt.Appendf(nil, "{"+format+"}", args...), object); err != nil {
		r.Fatal(err)
	}
	return object
}

// pod adds a pod that is also labelled with its name.
func (r *rig) pod(name, ip, labels, spec string, edits ...func(*corev1.Pod)) *corev1.Pod {
	pod := parse[corev1.Pod](r, "metadata: {namespace: ns, name: %s, uid: %[1]s, labels: {name: %[1]s, %s}}, spec: {%s}, status: {hostIP: 192.0.2.1, podIP: %q}", name, labels, spec, ip)
	for _, edit := range edits {
		edit(pod)
	}
	r.apply(pod)
	return pod
}

// policy adds a policy, whose target is the pod "me" unless it says otherwise.
func (r *rig) policy(name, spec string) *networkingv1.NetworkPolicy {
	if !strings.HasPrefix(spec, "podSelector") {
		spec = "podSelector: {matchLabels: {name: me}}, " + spec
	}
	policy := parse[networkingv1.NetworkPolicy](r, "metadata: {namespace: ns, name: %s, uid: policy}, spec: {%s}", name, spec)
	r.apply(policy)
	return policy
}

// service adds a Service, whose ports map to those of its backends.
func (r *rig) service(name, clusterIPs string, ports map[int32]int32, backends ...string) {
	service := parse[corev1.Service](r, "metadata: {namespace: ns, name: %s}, spec: {clusterIPs: [%s]}", name, clusterIPs)
	slice := parse[discoveryv1.EndpointSlice](r, "metadata: {namespace: ns, name: %s, labels: {kubernetes.io/service-name: %[1]s}}", name)
	for front, back := range ports {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{Name: fmt.Sprint(front), Protocol: corev1.ProtocolTCP, Port: front})
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: new(fmt.Sprint(front)), Port: &back})
	}
	for _, backend := range backends {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{backend}})
	}
	r.apply(service)
	r.apply(slice)
}
