package node

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

func TestEnforcementOnANode(t *testing.T) {
	type scene struct {
		*agents
		node       *corev1.Node
		conditions []metav1.Condition
	}
	for name, c := range map[string]struct {
		edit  func(scene)
		state string
		fit   bool
	}{
		"all is well":           {func(scene) {}, "enforcing", true},
		"audit":                 {func(s scene) { s.conditions[0].Reason = "AuditOnly" }, "auditing only", true},
		"a gap":                 {func(s scene) { s.conditions[1].Status = metav1.ConditionFalse }, "partly enforcing", false},
		"not attached":          {func(s scene) { s.conditions[0].Status, s.conditions[1].Status = "False", "False" }, "not enforcing", false},
		"a dead agent's report": {func(s scene) { s.ready["n"] = false }, "unknown", false},
		"a namesake's report":   {func(s scene) { s.node.UID = "new" }, "no agent", false},
	} {
		s := scene{
			node: &corev1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: "n", UID: "old"},
				Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
			},
			conditions: []metav1.Condition{
				{Type: v1alpha1.ConditionEnforcing, Status: metav1.ConditionTrue}, {Type: v1alpha1.ConditionTrafficCovered, Status: metav1.ConditionTrue},
			},
		}
		s.agents = &agents{ready: map[string]bool{"n": true}, reports: map[string]*v1alpha1.PolicyNode{"n": {
			ObjectMeta: metav1.ObjectMeta{OwnerReferences: []metav1.OwnerReference{{UID: "old"}}},
			Status:     v1alpha1.NodeStatus{Conditions: s.conditions},
		}}}
		c.edit(s)
		if state, problems := s.on(s.node); state != c.state || (len(problems) == 0) != c.fit {
			t.Errorf("%s: got %q with %q, want %q", name, state, problems, c.state)
		}
	}
}
