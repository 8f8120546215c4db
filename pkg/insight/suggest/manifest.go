package suggest

import (
	"io"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/printable"
	"picket.dev/picket/pkg/translate"
)

// Manifest is a policy of either kind, for a user to apply.
type Manifest struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        metav1.ObjectMeta `json:"metadata"`
	Spec            any               `json:"spec"`
	// Comments go above it.
	Comments []string `json:"-"`
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

// Name joins words into a valid name for an object.
func Name(words ...string) string {
	name := notInNames.ReplaceAllString(strings.ToLower(strings.Join(words, "-")), "-")
	const suffixRoom = 8
	return strings.Trim(name[:min(len(name), validation.DNS1123SubdomainMaxLength-suffixRoom)], "-")
}

// NetworkPolicy wraps a spec.
func NetworkPolicy(namespace, name string, spec *networkingv1.NetworkPolicySpec) *Manifest {
	return &Manifest{
		TypeMeta: metav1.TypeMeta{APIVersion: networkingv1.SchemeGroupVersion.String(), Kind: translate.KindNetworkPolicy},
		Metadata: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: spec,
	}
}

// AddRule adds a rule unless it is there, and makes the policy govern its direction.
func AddRule(spec *networkingv1.NetworkPolicySpec, direction table.Direction, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
	if direction == table.Ingress {
		spec.Ingress = appendNew(spec.Ingress, networkingv1.NetworkPolicyIngressRule{From: peers, Ports: ports})
	} else {
		spec.Egress = appendNew(spec.Egress, networkingv1.NetworkPolicyEgressRule{To: peers, Ports: ports})
	}
	spec.PolicyTypes = nil
	if len(spec.Ingress) > 0 {
		spec.PolicyTypes = append(spec.PolicyTypes, networkingv1.PolicyTypeIngress)
	}
	if len(spec.Egress) > 0 {
		spec.PolicyTypes = append(spec.PolicyTypes, networkingv1.PolicyTypeEgress)
	}
}

func appendNew[T any](rules []T, rule T) []T {
	if slices.ContainsFunc(rules, func(other T) bool { return equality.Semantic.DeepEqual(other, rule) }) {
		return rules
	}
	return append(rules, rule)
}

// Port returns a rule's port, or a range of them.
func Port(protocol corev1.Protocol, first, last uint16) networkingv1.NetworkPolicyPort {
	port := networkingv1.NetworkPolicyPort{Protocol: &protocol, Port: new(intstr.FromInt32(int32(first)))}
	if last > first {
		port.EndPort = new(int32(last))
	}
	return port
}

// WriteYAML writes manifests as documents.
func WriteYAML(w io.Writer, manifests []*Manifest) error {
	var text strings.Builder
	for _, manifest := range manifests {
		document, err := yaml.Marshal(manifest)
		if err != nil {
			return err
		}
		text.WriteString("---\n")
		for _, comment := range manifest.Comments {
			text.WriteString("# " + printable.Text(comment) + "\n")
		}
		text.Write(document)
	}
	_, err := io.WriteString(w, text.String())
	return err
}
