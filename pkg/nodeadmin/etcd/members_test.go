package etcd

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
)

func TestCheckRemoval(t *testing.T) {
	// The first member is removed. H is healthy, d is down, L is a healthy learner and l one that is down.
	for cluster, refusal := range map[string]string{
		"HH": "", "HHH": "", "dHH": "", "HHHd": "", "dHHH": "", "HHHHd": "", "dHHHd": "", "LH": "", "lHHd": "", "HHHll": "",
		"H": "last voting", "HL": "last voting",
		"HHd": "would lose", "HHdL": "would lose", "HHHdd": "would lose", "HHHHddd": "would lose",
		"dH": "no quorum", "Hd": "no quorum", "dHd": "no quorum", "dHHd": "no quorum", "LHdd": "no quorum",
	} {
		var members Members
		for i, state := range cluster {
			members = append(members, Member{ID: ID(i), Healthy: strings.ContainsRune("HL", state), Learner: strings.ContainsRune("Ll", state)})
		}
		if err := members.CheckRemoval(members[0]); (err == nil) != (refusal == "") || !strings.Contains(fmt.Sprint(err), refusal) {
			t.Errorf("%s: got %v, want %q", cluster, err, refusal)
		}
	}
}

func TestOn(t *testing.T) {
	var nodes nodeinfo.Nodes
	for name, address := range map[string]string{
		"named": "10.0.0.1", "renamed": "fd00::2", "dead": "10.0.0.3", "heir": "10.0.0.3", "joining": "10.0.0.4",
		"stale": "10.0.0.5", "twin-1": "10.0.0.6", "twin-2": "10.0.0.6",
	} {
		nodes = append(nodes, corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: address}}},
		})
	}
	at := func(name, host string) Member {
		return Member{ID: 0xab, Name: name, PeerURLs: []string{"https://" + host + ":2380"}}
	}
	members := Members{
		at("named", "10.0.0.5"), at("etcd2", "[fd00:0::2]"), at("heir", "10.0.0.3"), at("", "10.0.0.4"), at("etcd6", "10.0.0.6"), at("gone", "10.0.0.9"),
	}
	for node, want := range map[string]string{
		"named": "named", "renamed": "etcd2", "heir": "heir", "joining": "ab", "gone": "gone",
		// None of these is sure to own the member at its address.
		"dead": "", "stale": "", "twin-1": "", "typo": "",
	} {
		if got := members.On(node, nodes).String(); got != want {
			t.Errorf("%s runs %q, want %q", node, got, want)
		}
	}
}
