package node

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
	"picket.dev/picket/pkg/podinfo"
)

// agents is what the cluster knows of Picket's agents, by node.
type agents struct {
	reports map[string]*v1alpha1.PolicyNode
	// ready is empty where the agents do not run as pods.
	ready map[string]bool
}

// readAgents returns nil if Picket is not installed.
func readAgents(ctx context.Context, clients *cli.Clients, namespace string) (*agents, error) {
	reports, err := clients.Picket.PicketV1alpha1().PolicyNodes().List(ctx, metav1.ListOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("listing Picket's reports: %w", err)
	}
	pods, err := clients.Kube.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{
		LabelSelector: "app.kubernetes.io/name=picket,app.kubernetes.io/component=agent",
	})
	if err != nil {
		return nil, fmt.Errorf("listing Picket's agents: %w", err)
	}
	a := &agents{reports: map[string]*v1alpha1.PolicyNode{}, ready: map[string]bool{}}
	for i := range reports.Items {
		a.reports[reports.Items[i].Name] = &reports.Items[i]
	}
	for i := range pods.Items {
		node := pods.Items[i].Spec.NodeName
		a.ready[node] = a.ready[node] || podinfo.Ready(&pods.Items[i])
	}
	return a, nil
}

// on says in a few words whether Picket enforces on a node, and what falls short.
func (a *agents) on(node *corev1.Node) (state string, problems []string) {
	if a == nil {
		return "not installed", nil
	}
	report := a.reports[node.Name]
	// A report outlives its agent, and for a moment its node, whose name a new node can take.
	inherited := func(owner metav1.OwnerReference) bool { return owner.UID != node.UID }
	switch {
	case nodeinfo.Unreachable(node):
		return "unknown", nil
	case report == nil || len(report.Status.Conditions) == 0 || slices.ContainsFunc(report.OwnerReferences, inherited):
		return "no agent", []string{"Picket's agent has not reported"}
	case len(a.ready) > 0 && !a.ready[node.Name]:
		return "unknown", []string{"Picket's agent is not ready"}
	}
	state = "enforcing"
	for _, c := range report.Status.Conditions {
		holds, main := c.Status == metav1.ConditionTrue, c.Type == v1alpha1.ConditionEnforcing
		if !holds {
			problems = append(problems, fmt.Sprintf("Picket reports %s: %s", c.Reason, c.Message))
		}
		switch {
		case main && !holds:
			state = "not enforcing"
		case main && c.Reason == "AuditOnly":
			state = "auditing only"
		case !holds && state == "enforcing":
			state = "partly enforcing"
		}
	}
	return state, problems
}
