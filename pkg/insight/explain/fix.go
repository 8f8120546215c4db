package explain

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/suggest"
	"picket.dev/picket/pkg/translate"
)

// addFix adds a policy that would undo a denial, in the tier that made it.
func (e *explainer) addFix(direction table.Direction, denial flowlog.Decision, subject, other end, port uint16) {
	var comments []string
	selector := func(end end) *metav1.LabelSelector {
		selector, also := suggest.Selector(e.Model, end.Pod.Workload)
		if name := end.Pod.Labels[appsv1.StatefulSetPodNameLabel]; name != "" && end.single {
			return &metav1.LabelSelector{MatchLabels: map[string]string{appsv1.StatefulSetPodNameLabel: name}}
		}
		if len(also) > 0 {
			comments = append(comments, fmt.Sprintf("No label tells %s from %s, so this covers both.", end.Pod.Workload, also[0]))
		}
		return selector
	}
	w, otherName := subject.Pod.Workload, other.Addr.String()
	subjects, peer := selector(subject), suggest.AddressPeer(other.Addr)
	if other.Pod != nil {
		peer, otherName = suggest.PodPeer(w.Namespace, other.Pod.Workload.Namespace, selector(other)), other.Pod.Workload.Name
	} else if other.assumed {
		comments = append(comments, "Put the addresses of the nodes in place of "+otherName+".")
	}
	name := suggest.Name("allow", w.Name, [...]string{table.Ingress: "from", table.Egress: "to"}[direction], otherName)
	var ports []networkingv1.NetworkPolicyPort
	if e.Protocol == ICMP {
		comments = append(comments, "A rule cannot name ICMP, so this opens every port.")
	} else {
		ports, name = append(ports, suggest.Port(e.Protocol, port, port)), name+"-"+strconv.Itoa(int(port))
	}

	var fix *suggest.Manifest
	if denial.Reason == compiler.CauseIsolation {
		spec := &networkingv1.NetworkPolicySpec{PodSelector: *subjects}
		suggest.AddRule(spec, direction, []networkingv1.NetworkPolicyPeer{peer}, ports)
		fix = suggest.NetworkPolicy(w.Namespace, name, spec)
	} else {
		rule := policyv1beta1.ClusterNetworkPolicyEgressRule{Action: policyv1beta1.ClusterNetworkPolicyRuleActionAccept, Protocols: clusterProtocols(e.Protocol, port)}
		if other.Pod != nil {
			rule.To = []policyv1beta1.ClusterNetworkPolicyEgressPeer{{Pods: namespacedPod(other.Pod.Workload.Namespace, peer.PodSelector)}}
		} else {
			rule.To = []policyv1beta1.ClusterNetworkPolicyEgressPeer{{Networks: []policyv1beta1.CIDR{policyv1beta1.CIDR(netip.PrefixFrom(other.Addr, other.Addr.BitLen()).String())}}}
		}
		denier := e.ClusterPolicies[denial.Policies[0].Name]
		if fix = exception(denier, name, namespacedPod(w.Namespace, subjects), direction, rule); fix == nil {
			e.note("No other policy can come before that rule of %s: it has to change.", denial.Policies[0])
			return
		}
		comments = append(comments, fmt.Sprintf("An exception to %s, for an administrator to apply.", denial.Policies[0]))
	}

	key, _ := json.Marshal([]any{fix.Metadata.Namespace, fix.Spec}) // plain data
	if e.fixes[string(key)] {
		return
	}
	for base, i := fix.Metadata.Name, 2; e.nameTaken(fix.Metadata.Namespace, fix.Metadata.Name); i++ {
		fix.Metadata.Name = base + "-" + strconv.Itoa(i)
	}
	e.fixes[string(key)], fix.Comments, e.answer.Fix = true, comments, append(e.answer.Fix, fix)
}

func (e *explainer) nameTaken(namespace, name string) bool {
	return e.Policies[types.NamespacedName{Namespace: namespace, Name: name}] != nil || namespace == "" && e.ClusterPolicies[name] != nil ||
		slices.ContainsFunc(e.answer.Fix, func(fix *suggest.Manifest) bool {
			return fix.Metadata.Namespace == namespace && fix.Metadata.Name == name
		})
}

func namespacedPod(namespace string, pods *metav1.LabelSelector) *policyv1beta1.NamespacedPod {
	return &policyv1beta1.NamespacedPod{NamespaceSelector: *suggest.NamespaceSelector(namespace), PodSelector: *pods}
}

func clusterProtocols(protocol corev1.Protocol, number uint16) []policyv1beta1.ClusterNetworkPolicyProtocol {
	port := &policyv1beta1.Port{Number: int32(number)}
	return map[corev1.Protocol][]policyv1beta1.ClusterNetworkPolicyProtocol{
		corev1.ProtocolTCP:  {{TCP: &policyv1beta1.ClusterNetworkPolicyProtocolTCP{DestinationPort: port}}},
		corev1.ProtocolUDP:  {{UDP: &policyv1beta1.ClusterNetworkPolicyProtocolUDP{DestinationPort: port}}},
		corev1.ProtocolSCTP: {{SCTP: &policyv1beta1.ClusterNetworkPolicyProtocolSCTP{DestinationPort: port}}},
	}[protocol]
}

// exception returns a cluster policy with one rule that comes right before
// another, or nil if there can be none. A NetworkPolicy could also undo a
// Baseline rule, but would isolate the pod from all else.
func exception(denier *policyv1beta1.ClusterNetworkPolicy, name string, subject *policyv1beta1.NamespacedPod, direction table.Direction, rule policyv1beta1.ClusterNetworkPolicyEgressRule) *suggest.Manifest {
	spec := &policyv1beta1.ClusterNetworkPolicySpec{
		Tier: denier.Spec.Tier, Priority: max(denier.Spec.Priority-1, 0), Subject: policyv1beta1.ClusterNetworkPolicySubject{Pods: subject},
	}
	// Equal priorities go by name.
	if denier.Spec.Priority == 0 {
		if name = "0-" + name; name >= denier.Name {
			return nil
		}
	}
	switch pods := rule.To[0].Pods; {
	case direction == table.Egress:
		spec.Egress = append(spec.Egress, rule)
	case pods == nil:
		return nil // The API has no ingress by address.
	default:
		from := []policyv1beta1.ClusterNetworkPolicyIngressPeer{{Pods: pods}}
		spec.Ingress = append(spec.Ingress, policyv1beta1.ClusterNetworkPolicyIngressRule{Action: rule.Action, From: from, Protocols: rule.Protocols})
	}
	return &suggest.Manifest{
		TypeMeta: metav1.TypeMeta{APIVersion: policyv1beta1.GroupVersion.String(), Kind: translate.KindClusterNetworkPolicy},
		Metadata: metav1.ObjectMeta{Name: name}, Spec: spec,
	}
}
