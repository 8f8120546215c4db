// Package podinfo reads from a Pod the few facts that policy depends on.
package podinfo

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	netutils "k8s.io/utils/net"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Networked reports whether a pod can own addresses. A hostNetwork pod is its
// node, and a finished pod's status names addresses that it has given back.
func Networked(pod *corev1.Pod) bool {
	return !pod.Spec.HostNetwork && pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed
}

// Ready reports whether a pod's Ready condition is true.
func Ready(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// Addresses returns the addresses in a pod's status, sorted.
func Addresses(pod *corev1.Pod) []netip.Addr {
	var addrs []netip.Addr
	add := func(text string) {
		if addr, ok := ParseAddr(text); ok && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	add(pod.Status.PodIP)
	for _, ip := range pod.Status.PodIPs {
		add(ip.IP)
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

// ParseAddr reads an address as leniently as the API server once did, since
// stored objects keep leading zeros and IPv4-mapped forms.
func ParseAddr(text string) (netip.Addr, bool) {
	addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	return addr.Unmap(), ok
}

// NamedPorts returns the named ports of a pod's containers and sidecars, sorted.
func NamedPorts(pod *corev1.Pod) []v1alpha1.NamedPort {
	var ports []v1alpha1.NamedPort
	add := func(container *corev1.Container) {
		for _, port := range container.Ports {
			if port.Name != "" {
				protocol := cmp.Or(port.Protocol, corev1.ProtocolTCP)
				ports = append(ports, v1alpha1.NamedPort{Name: port.Name, Protocol: protocol, Port: port.ContainerPort})
			}
		}
	}
	for i := range pod.Spec.Containers {
		add(&pod.Spec.Containers[i])
	}
	for i := range pod.Spec.InitContainers {
		container := &pod.Spec.InitContainers[i]
		if container.RestartPolicy != nil && *container.RestartPolicy == corev1.ContainerRestartPolicyAlways {
			add(container)
		}
	}
	slices.SortFunc(ports, func(a, b v1alpha1.NamedPort) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Port, b.Port))
	})
	return slices.Compact(ports)
}
