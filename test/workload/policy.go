package workload

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

type (
	// Peer is a NetworkPolicy's peer.
	Peer = networkingv1.NetworkPolicyPeer
	// Port is a NetworkPolicy's port.
	Port = networkingv1.NetworkPolicyPort
)

// Select returns the selector of one label.
func Select(key, value string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{key: value}}
}

// Ports returns an inclusive range of ports.
func Ports(protocol corev1.Protocol, first, last int) []Port {
	port := Port{Protocol: &protocol, Port: new(intstr.FromInt(first))}
	if last > first {
		port.EndPort = new(int32(last))
	}
	return []Port{port}
}

func tcp(port int) []Port { return Ports(corev1.ProtocolTCP, port, port) }

// Policy is a NetworkPolicy being built. It isolates in the directions that it
// is given rules for.
type Policy struct{ *networkingv1.NetworkPolicy }

// AddPolicy adds a policy that has no rules yet. A nil subject is every pod.
func (c *Cluster) AddPolicy(namespace, name string, subject *metav1.LabelSelector) Policy {
	policy := &networkingv1.NetworkPolicy{ObjectMeta: c.meta(namespace, name)}
	if subject != nil {
		policy.Spec.PodSelector = *subject
	}
	c.Policies = append(c.Policies, policy)
	return Policy{policy}
}

// From adds an ingress rule.
func (p Policy) From(ports []Port, peers ...Peer) Policy {
	if p.Spec.Ingress == nil {
		p.Spec.PolicyTypes = append(p.Spec.PolicyTypes, networkingv1.PolicyTypeIngress)
	}
	p.Spec.Ingress = append(p.Spec.Ingress, networkingv1.NetworkPolicyIngressRule{From: peers, Ports: ports})
	return p
}

// To adds an egress rule.
func (p Policy) To(ports []Port, peers ...Peer) Policy {
	if p.Spec.Egress == nil {
		p.Spec.PolicyTypes = append(p.Spec.PolicyTypes, networkingv1.PolicyTypeEgress)
	}
	p.Spec.Egress = append(p.Spec.Egress, networkingv1.NetworkPolicyEgressRule{To: peers, Ports: ports})
	return p
}

func appIn(namespace, app string) Peer {
	key := PurposeLabel
	if namespace == System {
		key = corev1.LabelMetadataName
	}
	return Peer{NamespaceSelector: Select(key, namespace), PodSelector: Select("app", app)}
}

func notIn(key, value string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{
		{Key: key, Operator: metav1.LabelSelectorOpNotIn, Values: []string{value}},
		{Key: "quarantined", Operator: metav1.LabelSelectorOpDoesNotExist},
	}}
}

// addPolicies adds the policies of the tenant with an index.
func (c *Cluster) addPolicies(tenant int, apps []*App) {
	namespace := apps[0].Namespace
	add := func(name string, subject *metav1.LabelSelector) Policy { return c.AddPolicy(namespace, name, subject) }
	if c.shape == Wide {
		if tenant%2 == 0 {
			add("allow-prod", Select("app", apps[0].Name)).From(tcp(AppPort), Peer{NamespaceSelector: Select("env", "prod")})
		}
		return
	}

	add("default-deny", nil).Spec.PolicyTypes = []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress}
	add("allow-dns", nil).To(append(Ports(corev1.ProtocolUDP, 53, 53), tcp(53)...), appIn(System, "kube-dns"))
	add("allow-from-monitoring", nil).From(tcp(metricsPort), appIn(Monitoring, c.Scraper.Name))
	add("allow-from-ingress", Select("app", apps[0].Name)).From(tcp(AppPort), appIn(Ingress, "gateway"))
	neighbours := Peer{PodSelector: &metav1.LabelSelector{}}
	add("allow-same-namespace", nil).From(nil, neighbours).To(nil, neighbours)
	for i, app := range apps {
		client := apps[(i+1)%len(apps)]
		add("allow-to-"+app.Name, Select("app", app.Name)).From(tcp(AppPort), Peer{PodSelector: Select("app", client.Name)})
		if c.shape == Unique {
			add("allow-to-first-of-"+app.Name, Select(podLabel, app.Pods[0].Name)).
				From(tcp(7000), Peer{PodSelector: Select(podLabel, client.Pods[0].Name)})
		}
	}

	if c.shape == Unindexed {
		add("allow-other-teams", Select("app", apps[0].Name)).
			From(tcp(8443), Peer{NamespaceSelector: notIn("env", "test"), PodSelector: notIn("team", namespace)})
	}
	if c.shape == Blocks {
		peers := make([]Peer, 50)
		for i := range peers {
			network := fmt.Sprintf("100.%d.%d", 64+c.random.IntN(64), c.random.IntN(256))
			peers[i].IPBlock = &networkingv1.IPBlock{CIDR: network + ".0/24", Except: []string{network + ".128/28"}}
		}
		add("allow-partners", nil).To(tcp(443), peers...)
	}
}
