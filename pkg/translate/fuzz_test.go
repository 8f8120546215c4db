package translate

import (
	"encoding/json"
	"net/netip"
	"slices"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Whatever a spec says, as either kind of policy, agents can read its blocks and ports.
func FuzzPolicies(f *testing.F) {
	f.Add([]byte(`{"podSelector":{"matchExpressions":[{"key":"a","operator":"In","values":["b"]}]},"ingress":[{
		"from":[{"ipBlock":{"cidr":"010.77.0.0/8","except":["::ffff:10.1.0.0/112","0.0.0.0/1"]}},{"ipBlock":{"cidr":"::ffff:1.2.3.4/90"}},{}],
		"ports":[{"port":"web"},{"port":80,"endPort":70},{"protocol":"UDP"}]}]}`))
	f.Add([]byte(`{"tier":"Admin","subject":{"namespaces":{}},"egress":[{"action":"Deny",
		"to":[{"networks":["::ffff:10.0.0.0/104"]},{"nodes":{}}],"protocols":[{"tcp":{"destinationPort":{"range":{"start":1,"end":65535}}}}]}]}`))
	f.Fuzz(func(t *testing.T, spec []byte) {
		var policies []*v1alpha1.Policy
		if source := new(networkingv1.NetworkPolicy); json.Unmarshal(spec, &source.Spec) == nil {
			policies = append(policies, NetworkPolicy(source))
		}
		if source := new(policyv1beta1.ClusterNetworkPolicy); json.Unmarshal(spec, &source.Spec) == nil {
			policies = append(policies, ClusterNetworkPolicy(source, func(labels.Selector) []netip.Addr { return nil }))
		}
		for _, policy := range policies {
			for _, list := range []*v1alpha1.RuleList{policy.Ingress, policy.Egress} {
				if list != nil {
					checkReadable(t, list.Rules)
				}
			}
		}
	})
}

func checkReadable(t *testing.T, rules []v1alpha1.Rule) {
	for _, rule := range rules {
		for _, block := range rule.Blocks {
			for _, text := range slices.Concat([]string{block.CIDR}, block.Except) {
				if prefix, err := netip.ParsePrefix(text); err != nil || prefix != prefix.Masked() || prefix.Addr().Is4In6() {
					t.Errorf("%q is not a canonical CIDR", text)
				}
			}
		}
		for _, port := range rule.Ports {
			if port.Name == "" && (port.Protocol == "" || port.First < 0 || port.First > port.Last || port.Last > maxPort) {
				t.Errorf("%+v is not a range of ports", port)
			}
		}
	}
}
