package scenario

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"picket.dev/picket/test/reference"
)

// label is a key with the values that it takes.
type label struct {
	key    string
	values []string
}

// "tier" is a label of both pods and namespaces, so that mixing up the two shows.
var (
	podLabels       = []label{{"app", []string{"web", "db", "cache"}}, {"tier", []string{"front", "back"}}, {"canary", []string{""}}}
	namespaceLabels = []label{{"team", []string{"red", "blue"}}, {"tier", []string{"front", "back"}}}
	nodeLabels      = []label{{"zone", []string{"east", "west"}}}
	portNames       = []string{"web", "stats"}
)

func (g *Generator) labels(from []label) map[string]string {
	labels := map[string]string{}
	for _, label := range from {
		if g.chance(0.7) {
			labels[label.key] = pick(g, label.values)
		}
	}
	return labels
}

func (g *Generator) node(place Node) *corev1.Node {
	node := &corev1.Node{ObjectMeta: g.meta("", place.Name)}
	node.Labels = g.labels(nodeLabels)
	for _, address := range place.Addresses {
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: address.String()})
	}
	node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeHostName, Address: place.Name})
	return node
}

func (g *Generator) namespace(name string) *corev1.Namespace {
	namespace := &corev1.Namespace{ObjectMeta: g.meta("", name)}
	g.labelNamespace(namespace)
	g.annotateNamespace(namespace)
	return namespace
}

func (g *Generator) labelNamespace(namespace *corev1.Namespace) {
	namespace.Labels = g.labels(namespaceLabels)
	namespace.Labels[corev1.LabelMetadataName] = namespace.Name
}

func (g *Generator) annotateNamespace(namespace *corev1.Namespace) {
	namespace.Annotations = nil
	if g.options.GuardRails && g.chance(0.3) {
		namespace.Annotations = map[string]string{reference.IsolationAnnotation: pick(g, []string{"yes", "yes", "no"})}
	}
}

// pod returns a pod that waits for its address. Each port name is on a regular
// container, a sidecar, a plain init container or nowhere.
func (g *Generator) pod(meta metav1.ObjectMeta, node string) *corev1.Pod {
	meta.Labels = g.labels(podLabels)
	pod := &corev1.Pod{
		ObjectMeta: meta,
		Spec: corev1.PodSpec{
			NodeName:   node,
			Containers: []corev1.Container{{Name: "main", Image: "server"}, {Name: "second", Image: "server"}},
			InitContainers: []corev1.Container{
				{Name: "sidecar", Image: "server", RestartPolicy: ptr.To(corev1.ContainerRestartPolicyAlways)},
				{Name: "setup", Image: "server"},
			},
		},
		Status: corev1.PodStatus{Phase: corev1.PodPending},
	}
	homes := []*corev1.Container{&pod.Spec.Containers[0], &pod.Spec.Containers[1], &pod.Spec.InitContainers[0], &pod.Spec.InitContainers[1]}
	for _, name := range portNames {
		if g.chance(0.9) {
			home := pick(g, homes)
			home.Ports = append(home.Ports, corev1.ContainerPort{Name: name, ContainerPort: pick(g, Ports), Protocol: g.protocol()})
		}
	}
	return pod
}

// protocol favours TCP, so that named ports often resolve.
func (g *Generator) protocol() corev1.Protocol {
	if g.chance(0.4) {
		return corev1.ProtocolTCP
	}
	return pick(g, protocols)
}

// start gives a pod addresses that no live pod has, though a finished one may
// still show them. It fails if the pod's node is full.
func (g *Generator) start(pod *corev1.Pod) bool {
	node := g.options.Nodes[slices.IndexFunc(g.options.Nodes, func(node Node) bool { return node.Name == pod.Spec.NodeName })]
	if pod.Spec.HostNetwork {
		run(pod, node.Addresses)
		return true
	}
	for _, slot := range g.random.Perm(podsPerNode) {
		if addresses := node.podAddresses(slot); g.cluster.PodAt(addresses[0]) == nil {
			run(pod, addresses)
			return true
		}
	}
	return false
}

func run(pod *corev1.Pod, addresses []netip.Addr) {
	pod.Status = corev1.PodStatus{Phase: corev1.PodRunning, PodIP: addresses[0].String()}
	for _, address := range addresses {
		pod.Status.PodIPs = append(pod.Status.PodIPs, corev1.PodIP{IP: address.String()})
	}
}

// Addresses returns the addresses in a pod's status.
func Addresses(pod *corev1.Pod) []netip.Addr {
	var addresses []netip.Addr
	for _, ip := range pod.Status.PodIPs {
		addresses = append(addresses, netip.MustParseAddr(ip.IP))
	}
	return addresses
}
