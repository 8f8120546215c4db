package workload

import (
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// GuardRails returns cluster policies whose subjects are all pods, of both tiers
// and with every action and most kinds of peer. Each rule has a port of its own,
// from 30000 up. It does not add them to the cluster.
func (c *Cluster) GuardRails(policies, rules int) []*v1beta1.ClusterNetworkPolicy {
	actions := []v1beta1.ClusterNetworkPolicyRuleAction{
		v1beta1.ClusterNetworkPolicyRuleActionDeny, v1beta1.ClusterNetworkPolicyRuleActionAccept, v1beta1.ClusterNetworkPolicyRuleActionPass,
	}
	all := make([]*v1beta1.ClusterNetworkPolicy, policies)
	for i := range all {
		all[i] = &v1beta1.ClusterNetworkPolicy{ObjectMeta: c.meta("", fmt.Sprint("guard-rail-", i))}
		spec := &all[i].Spec
		spec.Tier, spec.Priority, spec.Subject.Namespaces = v1beta1.AdminTier, int32(i), &metav1.LabelSelector{}
		if i%4 == 3 {
			spec.Tier = v1beta1.BaselineTier
		}
		for j := range rules {
			action, port := actions[c.random.IntN(len(actions))], &v1beta1.Port{Number: int32(30000 + (i*rules+j)%30000)}
			protocols := []v1beta1.ClusterNetworkPolicyProtocol{
				{TCP: &v1beta1.ClusterNetworkPolicyProtocolTCP{DestinationPort: port}},
				{UDP: &v1beta1.ClusterNetworkPolicyProtocolUDP{DestinationPort: port}},
			}
			var peer v1beta1.ClusterNetworkPolicyEgressPeer
			switch j % 4 {
			case 0, 1:
				peer.Namespaces = &metav1.LabelSelector{}
			case 2:
				peer.Pods = &v1beta1.NamespacedPod{PodSelector: *Select("app", c.Pods[c.random.IntN(len(c.Pods))].Labels["app"])}
			case 3:
				// The first holds the pods, so that their packets meet these rules too.
				peer.Networks = []v1beta1.CIDR{"10.0.0.0/8", v1beta1.CIDR(fmt.Sprintf("100.%d.%d.0/24", 64+c.random.IntN(64), c.random.IntN(256)))}
			}
			if j%2 == 0 {
				from := []v1beta1.ClusterNetworkPolicyIngressPeer{{Namespaces: peer.Namespaces, Pods: peer.Pods}}
				spec.Ingress = append(spec.Ingress, v1beta1.ClusterNetworkPolicyIngressRule{Action: action, From: from, Protocols: protocols})
			} else {
				to := []v1beta1.ClusterNetworkPolicyEgressPeer{peer}
				spec.Egress = append(spec.Egress, v1beta1.ClusterNetworkPolicyEgressRule{Action: action, To: to, Protocols: protocols})
			}
		}
	}
	return all
}
