// Package nodeinfo reads from Nodes the facts that joining and retiring them depend on.
package nodeinfo

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"picket.dev/picket/pkg/podinfo"
)

const (
	rolePrefix = "node-role.kubernetes.io/"
	// LeavingAnnotation marks a node whose removal has got past its drain.
	LeavingAnnotation = "picket.dev/leaving"
)

// Nodes are all the nodes of a cluster.
type Nodes []corev1.Node

// List returns the cluster's nodes, by name.
func List(ctx context.Context, client kubernetes.Interface) (Nodes, error) {
	list, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing nodes: %w", err)
	}
	return list.Items, nil
}

// Find returns the node with a name, or nil.
func (nodes Nodes) Find(name string) *corev1.Node {
	for i := range nodes {
		if nodes[i].Name == name {
			return &nodes[i]
		}
	}
	return nil
}

// OwnAddresses returns those of a node's addresses that no other node has. A
// cloud gives a dead machine's address to the next, while its Node lingers.
func (nodes Nodes) OwnAddresses(node *corev1.Node) []netip.Addr {
	own := Addresses(node)
	for i := range nodes {
		if nodes[i].Name != node.Name {
			others := Addresses(&nodes[i])
			own = slices.DeleteFunc(own, func(addr netip.Addr) bool { return slices.Contains(others, addr) })
		}
	}
	return own
}

// Addresses returns a node's internal addresses, then its external ones.
func Addresses(node *corev1.Node) []netip.Addr {
	var addrs []netip.Addr
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, address := range node.Status.Addresses {
			if addr, ok := podinfo.ParseAddr(address.Address); ok && address.Type == kind && !slices.Contains(addrs, addr) {
				addrs = append(addrs, addr)
			}
		}
	}
	return addrs
}

// Readiness returns the node's Ready condition.
func Readiness(node *corev1.Node) corev1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition
		}
	}
	return corev1.NodeCondition{Status: corev1.ConditionUnknown}
}

// Ready reports whether the node's kubelet says that it is ready.
func Ready(node *corev1.Node) bool { return Readiness(node).Status == corev1.ConditionTrue }

// Unreachable reports whether the node's kubelet has fallen silent.
func Unreachable(node *corev1.Node) bool { return Readiness(node).Status == corev1.ConditionUnknown }

// Leaving reports whether the node is being removed. Uncordoning it calls that off.
func Leaving(node *corev1.Node) bool {
	return node.Spec.Unschedulable && metav1.HasAnnotation(node.ObjectMeta, LeavingAnnotation)
}

// Serving reports whether a load balancer may send to the node.
func Serving(node *corev1.Node) bool {
	return Ready(node) && !Leaving(node) && node.DeletionTimestamp == nil
}

// ControlPlane reports whether the node has the control-plane role.
func ControlPlane(node *corev1.Node) bool {
	return metav1.HasLabel(node.ObjectMeta, rolePrefix+"control-plane")
}

// Roles returns the roles in a node's labels, sorted.
func Roles(node *corev1.Node) []string {
	var roles []string
	for label := range node.Labels {
		if role, ok := strings.CutPrefix(label, rolePrefix); ok {
			roles = append(roles, role)
		}
	}
	slices.Sort(roles)
	return roles
}
