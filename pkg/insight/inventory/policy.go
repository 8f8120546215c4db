package inventory

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	kjson "sigs.k8s.io/json"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/printable"
	"picket.dev/picket/pkg/translate"
)

// addPolicy takes an object of any other kind. A mistake in a policy would
// change the answers in silence, so a file's policies are read strictly.
func (d *decoder) addPolicy(doc *document, key types.NamespacedName, data []byte) error {
	// What an API server has stored is enforced, valid or not.
	manifest := !d.trusted && doc.Metadata.UID == ""
	switch gvk := doc.GroupVersionKind(); {
	case gvk == networkingv1.SchemeGroupVersion.WithKind(translate.KindNetworkPolicy):
		var read struct {
			networkingv1.NetworkPolicy `json:",inline"`
			// Kubernetes 1.24 to 1.27 had this field.
			Status json.RawMessage `json:"status"`
		}
		if err := d.strictly(data, key, &read); err != nil {
			return err
		}
		policy := &read.NetworkPolicy
		policy.Namespace, policy.Name = key.Namespace, key.Name
		put(d.Policies, key, policy, mergeMeta)
		if manifest {
			return checkPolicy(policy)
		}
	case gvk.Group == policyv1beta1.GroupName && gvk.Kind == translate.KindClusterNetworkPolicy:
		policy := &policyv1beta1.ClusterNetworkPolicy{}
		if err := d.strictly(data, key, policy); err != nil {
			return err
		}
		policy.Name = key.Name
		put(d.ClusterPolicies, key.Name, policy, mergeMeta)
		if manifest {
			return checkClusterPolicy(policy)
		}
	case gvk.Group == networkingv1.GroupName && strings.HasPrefix(strings.ToLower(gvk.Kind), "net"),
		strings.EqualFold(gvk.Kind, translate.KindNetworkPolicy) && (!strings.Contains(gvk.Group, ".") || strings.Contains(gvk.Group, "k8")):
		return fmt.Errorf("apiVersion %q has no such kind: want kind NetworkPolicy of %s", doc.APIVersion, networkingv1.SchemeGroupVersion)
	case strings.HasPrefix(strings.ToLower(gvk.Kind), "clusternet") && strings.Contains(gvk.Group, "k8"):
		return fmt.Errorf("apiVersion %q has no such kind: want kind ClusterNetworkPolicy of %s", doc.APIVersion, policyv1beta1.GroupVersion)
	case strings.HasSuffix(gvk.Kind, translate.KindNetworkPolicy):
		d.Foreign = append(d.Foreign, printable.Text(gvk.GroupKind().String()+" "+key.Name))
	}
	return nil
}

func (d *decoder) strictly(data []byte, key types.NamespacedName, into any) error {
	if d.trusted {
		return unmarshal(data, into)
	}
	flaws, err := kjson.UnmarshalStrict(data, into)
	if key.Name == "" {
		flaws = append(flaws, errors.New("metadata.name is missing"))
	}
	return errors.Join(append(flaws, err, d.flaw)...)
}

// checkPolicy refuses values that an API server would.
func checkPolicy(policy *networkingv1.NetworkPolicy) error {
	var errs []error
	for i, kind := range policy.Spec.PolicyTypes {
		if kind != networkingv1.PolicyTypeIngress && kind != networkingv1.PolicyTypeEgress {
			errs = append(errs, fmt.Errorf("spec.policyTypes[%d]: %q is not Ingress or Egress", i, kind))
		}
	}
	checkPorts := func(direction string, rule int, ports []networkingv1.NetworkPolicyPort) {
		for i, port := range ports {
			if port.Port != nil && port.Port.Type == intstr.String && len(validation.IsValidPortName(port.Port.StrVal)) > 0 {
				errs = append(errs, fmt.Errorf("spec.%s[%d].ports[%d].port: %q is not a port's name; a number takes no quotes", direction, rule, i, port.Port.StrVal))
			}
		}
	}
	for i, rule := range policy.Spec.Ingress {
		checkPorts("ingress", i, rule.Ports)
	}
	for i, rule := range policy.Spec.Egress {
		checkPorts("egress", i, rule.Ports)
	}
	if fault := translate.NetworkPolicy(policy).Fault; fault != "" {
		errs = append(errs, errors.New(printable.Text(fault)))
	}
	return errors.Join(errs...)
}

func checkClusterPolicy(policy *policyv1beta1.ClusterNetworkPolicy) error {
	// The API has domainNames, so they are no mistake. Lint reports them.
	policy = policy.DeepCopy()
	for _, rule := range policy.Spec.Egress {
		for i, peer := range rule.To {
			if len(peer.DomainNames) > 0 {
				rule.To[i].Networks = []policyv1beta1.CIDR{"::/0"}
			}
		}
	}
	if fault := translate.ClusterNetworkPolicy(policy, func(labels.Selector) []netip.Addr { return nil }).Fault; fault != "" {
		return errors.New(printable.Text(fault))
	}
	return nil
}
