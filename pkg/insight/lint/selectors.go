package lint

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/printable"
)

// anyPod reports whether a selection takes in a pod that passes a test.
func (l *linter) anyPod(selection v1alpha1.PodSelection, test func(*model.Pod) bool) bool {
	selector := model.Selector(selection.PodSelector)
	for namespace := range l.NamespacesOf(selection) {
		if pods := l.pods[namespace]; pods != nil {
			for pod := range pods.Matching(selector) {
				if test(pod) {
					return true
				}
			}
		}
	}
	return false
}

func anyAtAll(*model.Pod) bool { return true }

// shown reports whether the objects show enough to tell what a selection takes
// in. An application's manifests say nothing of the rest of its cluster.
func (l *linter) shown(selection v1alpha1.PodSelection) bool {
	if l.whole {
		return true
	}
	if selection.Namespace == "" && selection.NamespaceSelector == nil {
		return false
	}
	matched := false
	for namespace := range l.NamespacesOf(selection) {
		if matched = true; l.pods[namespace] != nil {
			return true
		}
	}
	return !matched && selection.Namespace == "" && len(l.Namespaces) > 1
}

// emptiness says why a selection takes in no pod, or "" if it does or may.
func (l *linter) emptiness(selection v1alpha1.PodSelection) string {
	if !l.shown(selection) || l.anyPod(selection, anyAtAll) {
		return ""
	}
	where := "the cluster"
	switch {
	case selection.Namespace != "" && l.NamespaceLabels(selection.Namespace) == nil:
		return "there is no namespace " + printable.Text(selection.Namespace)
	case selection.Namespace != "":
		where = "the namespace " + printable.Text(selection.Namespace)
	case selection.NamespaceSelector != nil:
		if where = "the namespaces with " + metav1.FormatLabelSelector(selection.NamespaceSelector); len(slices.Collect(l.NamespacesOf(selection))) == 0 {
			return "no namespace has " + metav1.FormatLabelSelector(selection.NamespaceSelector)
		}
	}
	// A namespace that is empty for now is no mistake in the selector.
	if selection.PodSelector == nil {
		return ""
	}
	return "no pod in " + where + " has " + metav1.FormatLabelSelector(selection.PodSelector)
}

func (l *linter) selectors() {
	for _, policy := range l.policies() {
		if why := l.emptiness(policy.Subject); why != "" {
			l.report(EmptySelector, policy, "it applies to no pod: %s", why)
		}
	}
	l.eachRule(func(policy *v1alpha1.Policy, _ table.Direction, name string, rule *v1alpha1.Rule) {
		for _, peer := range rule.Pods {
			if why := l.emptiness(peer.PodSelection); why != "" {
				l.report(EmptySelector, policy, "a peer of %s matches nothing: %s", name, why)
			}
		}
	})
}

func (l *linter) namedPorts() {
	l.eachRule(func(policy *v1alpha1.Policy, direction table.Direction, name string, rule *v1alpha1.Rule) {
		servers, who := []v1alpha1.PodSelection{policy.Subject}, "that the policy selects"
		if direction == table.Egress {
			servers, who = nil, "among its peers"
			for _, peer := range rule.Pods {
				servers = append(servers, peer.PodSelection)
			}
			if rule.AllPeers || len(rule.Blocks) > 0 {
				servers = append(servers, v1alpha1.PodSelection{})
			}
		}
		some := func(test func(*model.Pod) bool) bool {
			return slices.ContainsFunc(servers, func(selection v1alpha1.PodSelection) bool { return l.anyPod(selection, test) })
		}
		for _, port := range rule.Ports {
			// With no server at all, the selector is at fault.
			if port.Name == "" || slices.ContainsFunc(servers, func(s v1alpha1.PodSelection) bool { return !l.shown(s) }) || !some(anyAtAll) ||
				some(func(pod *model.Pod) bool { return pod.PortNamed(port.Name, port.Protocol) != 0 }) {
				continue
			}
			if some(func(pod *model.Pod) bool { return pod.PortNamed(port.Name, "") != 0 }) {
				l.report(UnknownPort, policy, "%s names the %s port %q, but pods declare it for another protocol", name, port.Protocol, port.Name)
			} else {
				l.report(UnknownPort, policy, "%s names the port %q, but no pod %s has a containerPort of that name", name, port.Name, who)
			}
		}
	})
}
