package stage

import (
	"context"
	"fmt"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/scenario"
)

// Policy creates or replaces the NetworkPolicy "namespace/name", or the
// ClusterNetworkPolicy "name", from the YAML of its spec.
func (s *Scene) Policy(key, spec string) scenario.Object {
	s.Helper()
	var policy scenario.Object = &v1beta1.ClusterNetworkPolicy{ObjectMeta: metav1.ObjectMeta{Name: key}}
	if namespace, name, namespaced := strings.Cut(key, "/"); namespaced {
		policy = &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	}
	s.Must(yaml.UnmarshalStrict([]byte("spec: {"+strings.ReplaceAll(spec, "\t", " ")+"}"), policy))
	s.Put(policy)
	return policy
}

const DenyAll = "policyTypes: [Ingress, Egress]"

var clusterPolicies = schema.GroupVersion(v1beta1.GroupVersion).WithResource("clusternetworkpolicies")

func (s *Scene) apiFor(policy scenario.Object) (api dynamic.ResourceInterface, apiVersion, kind string) {
	if policy.GetNamespace() == "" {
		return s.Lab.Dynamic.Resource(clusterPolicies), clusterPolicies.GroupVersion().String(), "ClusterNetworkPolicy"
	}
	resource := networkingv1.SchemeGroupVersion.WithResource("networkpolicies")
	return s.Lab.Dynamic.Resource(resource).Namespace(policy.GetNamespace()), resource.GroupVersion().String(), "NetworkPolicy"
}

// Put creates or replaces a policy of either kind, which is removed with the scene.
func (s *Scene) Put(policy scenario.Object) {
	s.Helper()
	s.policies[scenario.Key(policy)] = policy
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(policy)
	s.Must(err)
	api, apiVersion, kind := s.apiFor(policy)
	object := &unstructured.Unstructured{Object: map[string]any{"apiVersion": apiVersion, "kind": kind, "spec": fields["spec"]}}
	object.SetName(policy.GetName())
	object.SetAnnotations(policy.GetAnnotations())
	s.Must(retry.RetryOnConflict(retry.DefaultBackoff, func() error {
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

func (s *Scene) Remove(policy scenario.Object) {
	s.Helper()
	delete(s.policies, scenario.Key(policy))
	api, _, _ := s.apiFor(policy)
	if err := api.Delete(context.Background(), policy.GetName(), metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		s.Must(err)
	}
}

// Settle returns when every node enforces a policy that was written after the
// test's own. Without it, an expectation that already held would prove nothing.
func (s *Scene) Settle() {
	s.Helper()
	s.stage.settles++
	port := 1000 + s.stage.settles%2
	gate := s.Policy("sentinel/gate", fmt.Sprintf("ingress: [{ports: [{protocol: UDP, port: %d}]}]", port))
	delete(s.policies, scenario.Key(gate))
	var probes []lab.Probe
	for _, sentinel := range s.stage.sentinels {
		for _, probed := range []int{1000, 1001} {
			probes = append(probes, lab.Probe{From: s.Lab.Outside, To: sentinel, Protocol: lab.UDP, Port: probed, Want: lab.Allowed(probed == port)})
		}
	}
	s.Lab.MustExpect(s, probes...)
}
