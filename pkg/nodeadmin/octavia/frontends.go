package octavia

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
)

func backends(nodes nodeinfo.Nodes, wanted func(*corev1.Node) bool) []Backend {
	var backends []Backend
	for i := range nodes {
		if node := &nodes[i]; nodeinfo.Serving(node) && wanted(node) {
			backends = append(backends, Backend{node.Name, nodeinfo.Addresses(node)})
		}
	}
	return backends
}

// APIFrontend leads a port to the API servers. Their own port is the target of
// the Service default/kubernetes.
func APIFrontend(port int, kubernetes *corev1.Service, nodes nodeinfo.Nodes) Frontend {
	return Frontend{Name: "picket-api", Port: port, NodePort: kubernetes.Spec.Ports[0].TargetPort.IntValue(), Nodes: backends(nodes, nodeinfo.ControlPlane)}
}

// IngressFrontends lead ports 80 and 443 to a Service's NodePorts: those of its
// ports with the same numbers, or else those named http and https.
func IngressFrontends(service *corev1.Service, nodes nodeinfo.Nodes) ([]Frontend, error) {
	workers := backends(nodes, func(node *corev1.Node) bool {
		return !metav1.HasLabel(node.ObjectMeta, corev1.LabelNodeExcludeBalancers)
	})
	var frontends []Frontend
	for _, web := range []corev1.ServicePort{{Name: "http", Port: 80}, {Name: "https", Port: 443}} {
		nodePort := 0
		for _, port := range service.Spec.Ports {
			if port.Protocol == corev1.ProtocolTCP && (port.Port == web.Port || port.Name == web.Name && nodePort == 0) {
				nodePort = int(port.NodePort)
			}
		}
		if nodePort != 0 {
			frontends = append(frontends, Frontend{Name: "picket-" + web.Name, Port: int(web.Port), NodePort: nodePort, Nodes: workers})
		}
	}
	if len(frontends) == 0 {
		return nil, fmt.Errorf("the Service %s/%s has no NodePort for port 80 or 443, nor for a port named http or https", service.Namespace, service.Name)
	}
	return frontends, nil
}
