package model

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/insight/inventory"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/pkg/printable"
)

// Backend is where a Service sends a connection: a pod, or else an address.
type Backend struct {
	Pod  *Pod
	Addr netip.Addr
	Port uint16
}

// ClusterIPs returns a Service's own addresses.
func ClusterIPs(service *corev1.Service) []netip.Addr {
	return parseAddrs(append(slices.Clip(service.Spec.ClusterIPs), service.Spec.ClusterIP))
}

func parseAddrs(texts []string) (addrs []netip.Addr) {
	for _, text := range texts {
		if addr, ok := podinfo.ParseAddr(text); ok && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// ProtocolOf returns a Service port's protocol, which a manifest may leave out.
func ProtocolOf(port corev1.ServicePort) corev1.Protocol {
	return cmp.Or(port.Protocol, corev1.ProtocolTCP)
}

// ServiceAt returns the Service that takes connections to an address and port,
// with that port's number in the Service, or nil.
func (m *Model) ServiceAt(addr netip.Addr, protocol corev1.Protocol, port uint16) (*corev1.Service, uint16) {
	isNode := m.NodeAt(addr) != ""
	for _, service := range m.Services {
		if slices.Contains(ClusterIPs(service), addr) {
			return service, port
		}
		outer := slices.Clone(service.Spec.ExternalIPs)
		for _, ingress := range service.Status.LoadBalancer.Ingress {
			if ptr.Deref(ingress.IPMode, corev1.LoadBalancerIPModeVIP) == corev1.LoadBalancerIPModeVIP {
				outer = append(outer, ingress.IP)
			}
		}
		isOuter := slices.Contains(parseAddrs(outer), addr)
		for _, p := range service.Spec.Ports {
			if ProtocolOf(p) == protocol && (isOuter && p.Port == int32(port) || isNode && p.NodePort == int32(port)) {
				return service, uint16(p.Port)
			}
		}
	}
	return nil, 0
}

// Selected returns the pods behind a Service that has a selector.
func (m *Model) Selected(service *corev1.Service) (pods []*Pod) {
	if len(service.Spec.Selector) == 0 {
		return nil
	}
	selector := labels.SelectorFromValidatedSet(service.Spec.Selector)
	for _, w := range m.In(service.Namespace) {
		for _, pod := range w.Active() {
			if selector.Matches(pod.Labels) {
				pods = append(pods, pod)
			}
		}
	}
	return pods
}

// Backends returns where a Service sends one of its ports.
func (m *Model) Backends(service *corev1.Service, protocol corev1.Protocol, number uint16) ([]Backend, error) {
	name := "Service " + printable.Name(service.Namespace, service.Name)
	if service.Spec.Type == corev1.ServiceTypeExternalName {
		return nil, fmt.Errorf("%s is another name for %q: ask about its address", name, service.Spec.ExternalName)
	}
	// A headless Service only names its pods, so nothing translates the port.
	headless := service.Spec.ClusterIP == corev1.ClusterIPNone
	port := corev1.ServicePort{Port: int32(number)}
	if !headless {
		var offered []string
		for _, p := range service.Spec.Ports {
			offered = append(offered, fmt.Sprintf("%s/%d", printable.Text(string(ProtocolOf(p))), p.Port))
		}
		at := slices.Index(offered, fmt.Sprintf("%s/%d", protocol, number))
		if at < 0 {
			return nil, fmt.Errorf("%s has no port %s/%d, only %s", name, protocol, number, strings.Join(offered, ", "))
		}
		port = service.Spec.Ports[at]
	}

	var backends []Backend
	for _, pod := range m.Selected(service) {
		target := cmp.Or(port.TargetPort.IntVal, port.Port)
		if port.TargetPort.Type == intstr.String {
			target = pod.PortNamed(port.TargetPort.StrVal, protocol)
		}
		if target != 0 {
			backends = append(backends, Backend{Pod: pod, Port: uint16(target)})
		}
	}
	for _, slice := range m.Slices {
		if len(service.Spec.Selector) > 0 || slice.Namespace != service.Namespace || slice.Labels[discoveryv1.LabelServiceName] != service.Name {
			continue
		}
		target := int32(number)
		for _, p := range slice.Ports {
			if !headless && ptr.Deref(p.Name, "") == port.Name {
				target = ptr.Deref(p.Port, target)
			}
		}
		for _, endpoint := range slice.Endpoints {
			for _, addr := range parseAddrs(endpoint.Addresses) {
				backends = append(backends, Backend{Addr: addr, Port: uint16(target)})
			}
		}
	}
	if len(backends) == 0 {
		return nil, fmt.Errorf("%s has no backend for %s/%d, whatever the policies say", name, protocol, number)
	}
	slices.SortStableFunc(backends, func(a, b Backend) int { return a.Addr.Compare(b.Addr) })
	return backends, nil
}

// PortNamed returns the number of a named port, or 0. An empty protocol is any.
func (p *Pod) PortNamed(name string, protocol corev1.Protocol) int32 {
	for _, port := range p.Ports {
		if port.Name == name && (protocol == "" || port.Protocol == protocol) {
			return port.Port
		}
	}
	return 0
}

// Active returns the pods that have an address, or if none has, all.
func (w *Workload) Active() []*Pod {
	waiting := func(pod *Pod) bool { return len(pod.Addrs) == 0 }
	if !slices.ContainsFunc(w.Pods, waiting) {
		return w.Pods
	}
	if active := slices.DeleteFunc(slices.Clone(w.Pods), waiting); len(active) > 0 {
		return active
	}
	return w.Pods
}

// The usual names of the cluster's DNS.
const (
	dnsNamespace = "kube-system"
	dnsName      = "kube-dns"
)

// DNS returns the backends of the cluster's DNS over UDP. Where the files do not
// show it, a pod with the usual labels stands in.
func (m *Model) DNS() []Backend {
	if service := m.Services[types.NamespacedName{Namespace: dnsNamespace, Name: dnsName}]; service != nil {
		if backends, err := m.Backends(service, corev1.ProtocolUDP, 53); err == nil && backends[0].Pod != nil {
			return backends
		}
	}
	usual := &corev1.Service{Spec: corev1.ServiceSpec{ClusterIP: corev1.ClusterIPNone, Selector: labels.Set{"k8s-app": dnsName}}}
	usual.Namespace = dnsNamespace
	if backends, err := m.Backends(usual, corev1.ProtocolUDP, 53); err == nil {
		return backends
	}
	pod := &Pod{
		Workload: &Workload{WorkloadKey: inventory.WorkloadKey{Namespace: dnsNamespace, Name: dnsName}}, Name: dnsName,
		Labels: usual.Spec.Selector, Ports: []v1alpha1.NamedPort{{Name: "dns", Protocol: corev1.ProtocolUDP, Port: 53}}, Object: &corev1.Pod{},
	}
	pod.twin = pod
	m.enter("/"+dnsName, pod)
	return []Backend{{Pod: pod, Port: 53}}
}
