package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/scenario"
)

// scene is one test's use of the cluster, which it leaves as it found it.
type scene struct {
	*testing.T
	// ends are what flows can name: pods by their names, and Services.
	pods     map[string]*lab.Pod
	services map[string][]netip.AddrPort
	policies map[string]scenario.Object
	lastHost *byte
}

func newScene(t *testing.T) *scene {
	t.Helper()
	needCluster(t)
	s := &scene{pods: map[string]*lab.Pod{}, services: map[string][]netip.AddrPort{}, lastHost: new(byte(100))}
	return s.within(t)
}

// within returns a scene with the same pods, whose policies end with t.
func (s *scene) within(t *testing.T) *scene {
	inner := *s
	inner.T, inner.policies = t, map[string]scenario.Object{}
	t.Cleanup(func() {
		for _, policy := range inner.policies {
			inner.remove(policy)
		}
	})
	return &inner
}

func (s *scene) run(name string, test func(*scene)) {
	s.Run(name, func(t *testing.T) { test(s.within(t)) })
}

func (s *scene) must(err error) {
	s.Helper()
	lab.Must(s, err)
}

// labelSet parses "a=b,c=d".
func (s *scene) labelSet(text string) map[string]string {
	s.Helper()
	set, err := labels.ConvertSelectorToLabelsMap(text)
	s.must(err)
	return set
}

func (s *scene) namespace(name, labels string) {
	s.Helper()
	s.must(cluster.SetNamespace(s.Context(), name, s.labelSet(labels)))
	s.Cleanup(func() { s.must(cluster.SetNamespace(context.Background(), name, nil)) })
}

// newPod describes the pod "namespace/name" of node 1, 2 or 3. Host numbers count from 101.
func (s *scene) newPod(node int, key, labels string, edits ...func(*lab.PodSpec)) *lab.Pod {
	s.Helper()
	*s.lastHost++
	spec := lab.PodSpec{Labels: s.labelSet(labels), Addrs: podAddrs(cluster.Nodes[node-1], *s.lastHost)}
	spec.Namespace, spec.Name, _ = strings.Cut(key, "/")
	for _, edit := range edits {
		edit(&spec)
	}
	pod := cluster.Nodes[node-1].NewPod(spec)
	s.pods[spec.Name] = pod
	s.Cleanup(func() { s.must(pod.Remove(context.Background())) })
	return pod
}

// pod is newPod for a pod that is running.
func (s *scene) pod(node int, key, labels string, edits ...func(*lab.PodSpec)) *lab.Pod {
	s.Helper()
	pod := s.newPod(node, key, labels, edits...)
	s.must(pod.Start(s.Context()))
	return pod
}

func withPort(name string, protocol lab.Protocol, port int32) func(*lab.PodSpec) {
	return func(spec *lab.PodSpec) {
		spec.Ports = append(spec.Ports, corev1.ContainerPort{Name: name, Protocol: protocol, ContainerPort: port})
	}
}

func withAddressesOf(pod *lab.Pod) func(*lab.PodSpec) {
	return func(spec *lab.PodSpec) { spec.Addrs = []netip.Addr{pod.Addr(lab.IPv4), pod.Addr(lab.IPv6)} }
}

// policy creates or replaces the NetworkPolicy "namespace/name", or the
// ClusterNetworkPolicy "name", from the YAML of its spec.
func (s *scene) policy(key, spec string) scenario.Object {
	s.Helper()
	var policy scenario.Object = &v1beta1.ClusterNetworkPolicy{ObjectMeta: metav1.ObjectMeta{Name: key}}
	if namespace, name, namespaced := strings.Cut(key, "/"); namespaced {
		policy = &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	}
	s.must(yaml.UnmarshalStrict([]byte("spec: {"+strings.ReplaceAll(spec, "\t", " ")+"}"), policy))
	s.put(policy)
	return policy
}

const denyAll = "policyTypes: [Ingress, Egress]"

var clusterPolicies = v1beta1.SchemeGroupVersion.WithResource("clusternetworkpolicies")

func apiFor(policy scenario.Object) (api dynamic.ResourceInterface, apiVersion, kind string) {
	if policy.GetNamespace() == "" {
		return cluster.Dynamic.Resource(clusterPolicies), clusterPolicies.GroupVersion().String(), "ClusterNetworkPolicy"
	}
	resource := networkingv1.SchemeGroupVersion.WithResource("networkpolicies")
	return cluster.Dynamic.Resource(resource).Namespace(policy.GetNamespace()), resource.GroupVersion().String(), "NetworkPolicy"
}

// put creates or replaces a policy of either kind, which is removed with the scene.
func (s *scene) put(policy scenario.Object) {
	s.Helper()
	s.policies[scenario.Key(policy)] = policy
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(policy)
	s.must(err)
	api, apiVersion, kind := apiFor(policy)
	object := &unstructured.Unstructured{Object: map[string]any{"apiVersion": apiVersion, "kind": kind, "spec": fields["spec"]}}
	object.SetName(policy.GetName())
	object.SetAnnotations(policy.GetAnnotations())
	s.must(retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		stored, err := api.Get(s.Context(), policy.GetName(), metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err):
			_, err = api.Create(s.Context(), object, metav1.CreateOptions{})
		case err == nil:
			object.SetResourceVersion(stored.GetResourceVersion())
			_, err = api.Update(s.Context(), object, metav1.UpdateOptions{})
		}
		return err
	}))
}

func (s *scene) remove(policy scenario.Object) {
	s.Helper()
	delete(s.policies, scenario.Key(policy))
	api, _, _ := apiFor(policy)
	if err := api.Delete(context.Background(), policy.GetName(), metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		s.must(err)
	}
}

// settles counts the calls of settle.
var settles int

// settle returns when every node enforces a policy that was written after the
// test's own. Without it, an expectation that already held would prove nothing.
func (s *scene) settle() {
	s.Helper()
	settles++
	port := 1000 + settles%2
	gate := s.policy("sentinel/gate", fmt.Sprintf("ingress: [{ports: [{protocol: UDP, port: %d}]}]", port))
	delete(s.policies, scenario.Key(gate))
	var probes []lab.Probe
	for _, sentinel := range sentinels {
		for _, probed := range []int{1000, 1001} {
			probes = append(probes, lab.Probe{From: cluster.Outside, To: sentinel, Protocol: lab.UDP, Port: probed, Want: lab.Allowed(probed == port)})
		}
	}
	cluster.MustExpect(s, probes...)
}

// flows are written "from to PROTOCOL[/port] [IPv4|IPv6] [via=Service] [size=bytes]".
// An end is a pod's name, a node's name, "outside" or an outside address.
// Both families are probed unless the flow implies one.
type flows []string

func (s *scene) probes(want lab.Outcome, flows flows) []lab.Probe {
	s.Helper()
	var probes []lab.Probe
	for _, flow := range flows {
		words := strings.Fields(flow)
		protocol, port, _ := strings.Cut(words[2], "/")
		probe := lab.Probe{From: s.end(words[0]), To: s.end(words[1]), Protocol: lab.Protocol(protocol), Want: want}
		if port != "" {
			probe.Port = s.number(port)
		}
		families, via := lab.Families, make([]netip.AddrPort, len(lab.Families))
		for _, word := range words[3:] {
			switch option, value, _ := strings.Cut(word, "="); option {
			case "IPv4":
				families = []lab.Family{lab.IPv4}
			case "IPv6":
				families = []lab.Family{lab.IPv6}
			case "via":
				via = s.services[value]
			case "size":
				probe.Size = s.number(value)
			default:
				s.Fatalf("%q has an unknown option", flow)
			}
		}
		before := len(probes)
		for _, family := range families {
			if probe.From.Addr(family).IsValid() && probe.To.Addr(family).IsValid() {
				probe.Family, probe.Via = family, via[family]
				probes = append(probes, probe)
			}
		}
		if len(probes) == before {
			s.Fatalf("the ends of %q share no family", flow)
		}
	}
	return probes
}

func (s *scene) number(text string) int {
	s.Helper()
	number, err := strconv.Atoi(text)
	s.must(err)
	return number
}

func (s *scene) end(name string) lab.Endpoint {
	switch pod, node := s.pods[name], nodeNamed(name); {
	case pod != nil:
		return pod
	case node != nil:
		return node
	case name == "outside":
		return cluster.Outside
	default:
		return cluster.Outside.At(name)
	}
}

func (s *scene) verdicts(allowed, denied flows) []lab.Probe {
	s.Helper()
	return append(s.probes(lab.Answered, allowed), s.probes(lab.Dropped, denied)...)
}

// expectOpen shows that paths work, before a policy closes some of them.
func (s *scene) expectOpen(paths ...flows) {
	s.Helper()
	var probes []lab.Probe
	for _, flows := range paths {
		probes = append(probes, s.probes(lab.Answered, flows)...)
	}
	cluster.MustExpect(s, probes...)
}

// expect waits for these verdicts under the policies written so far.
func (s *scene) expect(allowed, denied flows) {
	s.Helper()
	s.settle()
	cluster.MustExpect(s, s.verdicts(allowed, denied)...)
}

// check demands these verdicts at the first try.
func (s *scene) check(allowed, denied flows) {
	s.Helper()
	cluster.MustCheck(s, s.verdicts(allowed, denied)...)
}

// behaviour is a set of policies, by key and spec, and what they must do.
type behaviour struct {
	name            string
	policies        map[string]string
	allowed, denied flows
}

func (s *scene) table(behaviours ...behaviour) {
	for _, b := range behaviours {
		s.run(b.name, func(s *scene) {
			s.expectOpen(b.allowed, b.denied)
			for key, spec := range b.policies {
				s.policy(key, spec)
			}
			s.expect(b.allowed, b.denied)
		})
	}
}
