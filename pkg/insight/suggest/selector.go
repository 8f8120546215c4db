package suggest

import (
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/pkg/insight/model"
)

// releaseLabels change with each release, so a selector is better without them.
var releaseLabels = []string{"app.kubernetes.io/version", "version", "helm.sh/chart", "chart"}

// Selector returns a selector that takes in a workload's pods, now and after a
// rollout. Also names the other workloads that labels cannot tell from it.
func Selector(m *model.Model, w *model.Workload) (selector *metav1.LabelSelector, also []*model.Workload) {
	shared := w.Labels()
	lasting := labels.Merge(shared, nil)
	maps.DeleteFunc(lasting, func(key, _ string) bool { return slices.Contains(releaseLabels, key) })
	if template := m.Templates[w.WorkloadKey]; template != nil && template.Selector != nil {
		own := model.Selector(template.Selector)
		if len(othersOf(m, w, template.Selector)) == 0 && !slices.ContainsFunc(w.Pods, func(pod *model.Pod) bool { return !own.Matches(pod.Labels) }) {
			return template.Selector, nil
		}
	}
	for _, set := range []labels.Set{lasting, shared} {
		selector = &metav1.LabelSelector{MatchLabels: set}
		// Others that have all of these labels can be kept out by one that it lacks.
		for _, other := range othersOf(m, w, selector) {
			for _, key := range slices.Sorted(maps.Keys(other.Labels())) {
				if selects(model.Selector(selector), other) && !slices.ContainsFunc(w.Pods, func(pod *model.Pod) bool { return pod.Labels.Has(key) }) {
					selector.MatchExpressions = append(selector.MatchExpressions, metav1.LabelSelectorRequirement{Key: key, Operator: metav1.LabelSelectorOpDoesNotExist})
				}
			}
		}
		if also = othersOf(m, w, selector); len(also) == 0 {
			break
		}
	}
	return selector, also
}

func selects(selector labels.Selector, w *model.Workload) bool {
	return slices.ContainsFunc(w.Pods, func(pod *model.Pod) bool { return !pod.HostNetwork() && selector.Matches(pod.Labels) })
}

func othersOf(m *model.Model, w *model.Workload, selector *metav1.LabelSelector) (others []*model.Workload) {
	compiled := model.Selector(selector)
	for _, other := range m.In(w.Namespace) {
		if other != w && selects(compiled, other) {
			others = append(others, other)
		}
	}
	return others
}

// NamespaceSelector selects one namespace.
func NamespaceSelector(name string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: name}}
}

// PodPeer returns the peer for some pods of a namespace, in a policy of home.
func PodPeer(home, namespace string, pods *metav1.LabelSelector) networkingv1.NetworkPolicyPeer {
	peer := networkingv1.NetworkPolicyPeer{PodSelector: pods}
	if namespace != home {
		peer.NamespaceSelector = NamespaceSelector(namespace)
	}
	return peer
}

// AddressPeer returns the peer for one address.
func AddressPeer(addr netip.Addr) networkingv1.NetworkPolicyPeer {
	return networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{CIDR: netip.PrefixFrom(addr, addr.BitLen()).String()}}
}
