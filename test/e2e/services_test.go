package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"picket.dev/picket/test/lab"
)

// service creates a dual-stack Service in shop, from port 80 to
// target. A flow reaches it with via=NAME, or by NodePort with via=NAME@NODE.
func (s *scene) service(name, selector string, target intstr.IntOrString, protocols ...lab.Protocol) {
	s.Helper()
	service := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.ServiceSpec{
		Type:           corev1.ServiceTypeNodePort,
		IPFamilyPolicy: new(corev1.IPFamilyPolicyRequireDualStack),
		Selector:       s.LabelSet(selector),
	}}
	for _, protocol := range protocols {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{Name: strings.ToLower(string(protocol)), Protocol: protocol, Port: 80, TargetPort: target})
	}
	services := cluster.Client.CoreV1().Services("shop")
	service, err := services.Create(s.Context(), service, metav1.CreateOptions{})
	s.Must(err)
	s.Cleanup(func() { s.Must(services.Delete(context.Background(), name, metav1.DeleteOptions{})) })
	s.Services[name] = nil
	for _, ip := range service.Spec.ClusterIPs {
		s.Services[name] = append(s.Services[name], netip.AddrPortFrom(netip.MustParseAddr(ip), 80))
	}
	for _, node := range cluster.Nodes {
		port := uint16(service.Spec.Ports[0].NodePort)
		s.Services[name+"@"+node.Name] = []netip.AddrPort{netip.AddrPortFrom(node.Addr(lab.IPv4), port), netip.AddrPortFrom(node.Addr(lab.IPv6), port)}
	}
}

// endpoints gives a Service that has no selector a TCP backend.
func (s *scene) endpoints(service string, backend lab.Endpoint, port int32) {
	s.Helper()
	slices := cluster.Client.DiscoveryV1().EndpointSlices("shop")
	for _, family := range lab.Families {
		slice, err := slices.Create(s.Context(), &discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{GenerateName: service, Labels: map[string]string{discoveryv1.LabelServiceName: service}},
			AddressType: discoveryv1.AddressType(family.String()),
			Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{backend.Addr(family).String()}}},
			Ports:       []discoveryv1.EndpointPort{{Name: new("tcp"), Port: &port}},
		}, metav1.CreateOptions{})
		s.Must(err)
		s.Cleanup(func() { s.Must(slices.Delete(context.Background(), slice.Name, metav1.DeleteOptions{})) })
	}
}

// blocks returns peers for exactly these addresses.
func blocks(addresses ...netip.Addr) string {
	var peers []string
	for _, address := range addresses {
		peers = append(peers, fmt.Sprintf("{ipBlock: {cidr: %q}}", netip.PrefixFrom(address, address.BitLen())))
	}
	return "[" + strings.Join(peers, ", ") + "]"
}

func blocksOf(end lab.Endpoint) string { return blocks(end.Addr(lab.IPv4), end.Addr(lab.IPv6)) }

// Each node takes a turn as the one that translates, with its own mode of kube-proxy.
func TestServices(t *testing.T) {
	s := newScene(t)
	for i, node := range cluster.Nodes {
		s.run(describe(node), func(s *scene) { testServices(s, i+1, (i+1)%len(cluster.Nodes)+1) })
	}
}

func testServices(s *scene, here, there int) {
	s.Pod(here, "shop/cart", "app=cart")
	s.Pod(here, "shop/near", "app=price,backs=near,mixed=", withPort("web", lab.TCP, 8080))
	s.Pod(there, "shop/far", "app=price,backs=far,mixed=", withPort("web", lab.TCP, 80))
	s.service("near", "backs=near", intstr.FromInt32(8080), lab.TCP, lab.UDP)
	s.service("far", "backs=far", intstr.FromInt32(8080), lab.TCP, lab.UDP)
	s.service("mixed", "mixed=", intstr.FromString("web"), lab.TCP)
	s.service("external", "", intstr.FromInt32(6443), lab.TCP)
	s.endpoints("external", cluster.Outside, 6443)

	node, other := cluster.Nodes[here-1], cluster.Nodes[there-1]
	names := strings.NewReplacer("HERE", node.Name, "THERE", other.Name)
	at := func(list ...string) (expanded flows) {
		for _, flow := range list {
			expanded = append(expanded, names.Replace(flow))
		}
		return expanded
	}
	translated := at("cart near TCP/8080 via=near", "cart near UDP/8080 via=near", "cart far TCP/8080 via=far", "cart far UDP/8080 via=far")
	external := at("cart outside TCP/6443 via=external")
	nodePort := at("outside near TCP/8080 via=near@HERE")
	forwarded := at("outside near TCP/8080 via=near@THERE")
	const price, cart = "[{podSelector: {matchLabels: {app: price}}}]", "[{podSelector: {matchLabels: {app: cart}}}]"
	clusterIPs := s.Services["external"]
	s.table(
		behaviour{"rules name the backend and its target port", map[string]string{
			"shop/a": egressOf("cart") + "[{to: " + price + ", ports: [{port: 8080}, {port: 8080, protocol: UDP}]}]",
			"shop/b": ingressOf("price") + "[{from: " + cart + ", ports: [{port: 8080}, {port: 8080, protocol: UDP}]}]",
		}, append(at("cart near TCP/8080 via=near@HERE"), translated...), external},
		behaviour{"the Service's port opens no egress", one(egressOf("cart") + "[{ports: [{port: 80}, {port: 80, protocol: UDP}]}]"), at("cart far TCP/80"), translated},
		behaviour{"the Service's port opens no ingress", one(ingressOf("price") + "[{ports: [{port: 80}, {port: 80, protocol: UDP}]}]"), at("cart far TCP/80"), translated},
		behaviour{"a Service with no selector is judged by its endpoint",
			one(egressOf("cart") + "[{to: " + blocksOf(cluster.Outside) + ", ports: [{port: 6443}]}]"), external, translated},
		behaviour{"a block that names a ClusterIP allows nothing",
			one(egressOf("cart") + "[{to: " + blocks(clusterIPs[0].Addr(), clusterIPs[1].Addr()) + "}]"), nil, external},
		behaviour{"a pod reaches itself through its Service", one(denyAll),
			at("near near TCP/8080 via=near", "near near UDP/8080 via=near", "near near TCP/8080 via=near@HERE", "near near TCP/8080"), translated},
		behaviour{"a NodePort is not the node", one(ingressOf("price") + "[{from: " + blocksOf(node) + "}]"),
			at("HERE near TCP/8080 via=near"), append(at("cart near TCP/8080 via=near@HERE"), append(nodePort, forwarded...)...)},
		behaviour{"a NodePort's client is matched before SNAT", one(ingressOf("price") + "[{from: " + blocksOf(cluster.Outside) + "}]"),
			append(at("HERE near TCP/8080 via=near@HERE"), nodePort...), append(at("203.0.113.1 near TCP/8080 via=near@HERE"), forwarded...)},
		behaviour{"a NodePort of another node comes from that node", one(ingressOf("price") + "[{from: " + blocksOf(other) + "}]"), forwarded, nodePort},
		behaviour{"a NodePort is no way round egress rules", one(egressOf("cart") + "[{to: " + blocksOf(node) + "}]"),
			at("cart HERE TCP/443"), at("cart far TCP/8080 via=far@HERE", "cart near TCP/8080 via=near@HERE")},
	)

	s.run("a Service leads only to the backends that rules allow", func(s *scene) {
		s.Must(lab.Serve(s.Pods["near"], lab.TCP, 8080))
		s.Must(lab.Serve(s.Pods["far"], lab.TCP, 80))
		reached := func(ctx context.Context) map[string]bool {
			var probes []lab.Probe
			for i := range 80 {
				probes = append(probes, lab.Probe{From: s.Pods["cart"], Via: s.Services["mixed"][i%2]})
			}
			results, err := cluster.Probe(ctx, probes...)
			s.Must(err)
			servers := map[string]bool{}
			for _, result := range results {
				servers[result.Server] = true
			}
			return servers
		}
		s.Must(lab.Eventually(s.Context(), func(ctx context.Context) error {
			if servers := reached(ctx); !servers["shop/near"] || !servers["shop/far"] {
				return fmt.Errorf("the Service leads only to %v", servers)
			}
			return nil
		}))
		s.Policy("shop/policy", egressOf("cart")+"[{ports: [{port: 80}]}]")
		s.Expect(at("cart far TCP/80"), at("cart near TCP/8080"))
		if servers := reached(s.Context()); servers["shop/near"] || !servers["shop/far"] {
			s.Errorf("the Service led to %v, want only shop/far", servers)
		}
	})
}

func TestAHostPortIsJudgedByItsPod(t *testing.T) {
	s := newScene(t)
	for i, node := range cluster.Nodes[:2] {
		s.run(describe(node), func(s *scene) {
			portmap := lab.Plugin{"type": "portmap", "capabilities": map[string]bool{"portMappings": true}}
			s.Must(node.SetChain(node.PrimaryPlugin(), portmap, lab.PicketPlugin()))
			s.Cleanup(func() { s.Must(node.SetChain(node.PrimaryPlugin(), lab.PicketPlugin())) })
			s.Pod(i+1, "shop/edge", "app=edge", func(spec *lab.PodSpec) {
				spec.Ports = []corev1.ContainerPort{{Protocol: lab.TCP, ContainerPort: 8080, HostPort: 7000}}
			})
			s.Services["port"] = []netip.AddrPort{netip.AddrPortFrom(node.Addr(lab.IPv4), 7000), netip.AddrPortFrom(node.Addr(lab.IPv6), 7000)}
			client := flows{"outside edge TCP/8080 via=port"}
			s.table(
				behaviour{"the container's port opens it", one(ingressOf("edge") + "[{from: " + blocksOf(cluster.Outside) + ", ports: [{port: 8080}]}]"),
					client, flows{"203.0.113.1 edge TCP/8080 via=port"}},
				behaviour{"the host's port does not", one(ingressOf("edge") + "[{ports: [{port: 7000}]}]"), nil, client},
			)
		})
	}
}
