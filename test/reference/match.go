package reference

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	netutils "k8s.io/utils/net"
)

// selects reports whether labels meet every term of a selector.
func selects(selector *metav1.LabelSelector, labels map[string]string) bool {
	for key, want := range selector.MatchLabels {
		if value, present := labels[key]; !present || value != want {
			return false
		}
	}
	for _, term := range selector.MatchExpressions {
		value, present := labels[term.Key]
		listed := present && slices.Contains(term.Values, value)
		var met bool
		switch term.Operator {
		case metav1.LabelSelectorOpIn:
			met = listed
		case metav1.LabelSelectorOpNotIn:
			met = !listed
		case metav1.LabelSelectorOpExists:
			met = present
		case metav1.LabelSelectorOpDoesNotExist:
			met = !present
		}
		if !met {
			return false
		}
	}
	return true
}

// namespaceOf returns a pod's namespace, which the cluster must hold.
func (c *Cluster) namespaceOf(pod *corev1.Pod) *corev1.Namespace {
	for _, namespace := range c.Namespaces {
		if namespace.Name == pod.Namespace {
			return namespace
		}
	}
	panic(fmt.Sprintf("pod %s/%s has no namespace", pod.Namespace, pod.Name))
}

// inCIDR reads cidr as API servers did before they became strict: host bits,
// leading zeros and IPv4-mapped forms are all tolerated.
func inCIDR(cidr string, address netip.Addr) bool {
	_, network, err := netutils.ParseCIDRSloppy(cidr)
	return err == nil && network.Contains(address.AsSlice())
}

// toNamedPort reports whether the flow goes to a port that its destination pod
// declares under this name. Init containers count only if they keep running.
func (q question) toNamedPort(name string) bool {
	if q.destination == nil {
		return false
	}
	var ports []corev1.ContainerPort
	for i := range q.destination.Spec.Containers {
		ports = append(ports, q.destination.Spec.Containers[i].Ports...)
	}
	for i := range q.destination.Spec.InitContainers {
		container := &q.destination.Spec.InitContainers[i]
		if container.RestartPolicy != nil && *container.RestartPolicy == corev1.ContainerRestartPolicyAlways {
			ports = append(ports, container.Ports...)
		}
	}
	return slices.ContainsFunc(ports, func(port corev1.ContainerPort) bool {
		return port.Name == name && port.ContainerPort == q.flow.Port && cmp.Or(port.Protocol, corev1.ProtocolTCP) == q.flow.Protocol
	})
}
