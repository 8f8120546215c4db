package plan

import (
	"net/netip"

	corev1 "k8s.io/api/core/v1"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
)

// TrimPod is resolve.TrimPod, with the node's addresses. With trustAnnotation, a
// pod whose status has no address gets the single one that the VPC CNI noted.
func TrimPod(pod *corev1.Pod, trustAnnotation bool) *resolve.PodFacts {
	facts := resolve.TrimPod(pod)
	if facts == nil {
		return nil
	}
	hosts := []string{pod.Status.HostIP}
	for _, host := range pod.Status.HostIPs {
		if host.IP != pod.Status.HostIP {
			hosts = append(hosts, host.IP)
		}
	}
	facts.HostAddrs = parseAddrs(nil, hosts)
	if trustAnnotation && len(facts.StatusAddrs) == 0 {
		if addr, _ := netip.ParseAddr(pod.Annotations[awsv1alpha1.PodAddressAnnotation]); addr.IsGlobalUnicast() && addr.Zone() == "" {
			facts.StatusAddrs, facts.Hearsay = []netip.Addr{addr.Unmap()}, true
		}
	}
	return facts
}
