package lab

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// KubeletPod is a pod that a real kubelet runs, as an end of probes.
type KubeletPod struct {
	*Netns
	Object *corev1.Pod
	Node   *Node

	addrs addrPair
}

func (p *KubeletPod) String() string { return p.name }

// Addr returns the pod's address.
func (p *KubeletPod) Addr(f Family) netip.Addr { return p.addrs[f] }

func (p *KubeletPod) netns() *Netns { return p.Netns }

// ReadyPods waits until a label selector has exactly count pods that are not
// being deleted, all Ready, and returns them in the order of their nodes.
func (l *Lab) ReadyPods(ctx context.Context, namespace, selector string, count int) ([]*KubeletPod, error) {
	var objects []corev1.Pod
	err := Eventually(ctx, func(ctx context.Context) error {
		list, err := l.Client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: selector})
		if err != nil {
			return err
		}
		objects = slices.DeleteFunc(list.Items, func(p corev1.Pod) bool { return p.DeletionTimestamp != nil })
		for _, pod := range objects {
			if !slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
				return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
			}) {
				return fmt.Errorf("pod %s/%s is not ready: %s", namespace, pod.Name, &pod.Status)
			}
		}
		if len(objects) != count {
			return fmt.Errorf("%s selects %d pods in %s, not %d", selector, len(objects), namespace, count)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	var pods []*KubeletPod
	for _, node := range l.Nodes {
		for i := range objects {
			if objects[i].Spec.NodeName == node.Name {
				pod, err := node.openPod(&objects[i])
				if err != nil {
					return nil, err
				}
				pods = append(pods, pod)
			}
		}
	}
	return pods, nil
}

// openPod finds the pod's sandbox by its address.
func (n *Node) openPod(object *corev1.Pod) (*KubeletPod, error) {
	pod := &KubeletPod{Object: object, Node: n}
	for _, ip := range object.Status.PodIPs {
		addr := netip.MustParseAddr(ip.IP)
		pod.addrs[FamilyOf(addr)] = addr
	}
	name := object.Namespace + "/" + object.Name
	candidates, _ := filepath.Glob(n.Path(netnsDir + "/*"))
	for _, path := range append(candidates, fmt.Sprintf("/proc/%d/ns/net", n.Pid())) {
		file, err := os.Open(path)
		if err != nil {
			continue // Its pod has gone.
		}
		if pod.Netns = newNetns(name, file, n.lab.prober); pod.holds(object.Status.PodIP) {
			n.lab.onClose(pod.close)
			return pod, nil
		}
		pod.close()
	}
	return nil, fmt.Errorf("no sandbox on %s has the address of %s", n, name)
}

func (n *Netns) holds(ip string) bool {
	var addrs []netlink.Addr
	err := n.Do(func() (err error) {
		addrs, err = netlink.AddrList(nil, netlink.FAMILY_ALL)
		return err
	})
	return err == nil && slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return a.IP.String() == ip })
}
