package lifecycle

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

func TestSettingsSurviveTheManifest(t *testing.T) {
	want := settings{image: "registry.example/p:1", confDir: "/a b", binDir: "/c", apiServer: "https://[::1]:6443", audit: true, agentArgs: []string{"--v=4"}}
	objects := want.objects("elsewhere")
	var out bytes.Buffer
	if err := printYAML(&out, objects); err != nil {
		t.Fatal(err)
	}
	for _, stale := range []string{"kube-system", "picket:dev", "/opt/cni/bin"} {
		if strings.Contains(out.String(), stale) {
			t.Errorf("the manifest still has %s", stale)
		}
	}
	var got settings
	for _, object := range objects {
		if object.GetKind() == "DaemonSet" {
			got = settingsOf(typed[appsv1.DaemonSet](object.Object))
		}
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func healthyState() *state {
	ready := corev1.Pod{Spec: corev1.PodSpec{NodeName: "n"}, Status: corev1.PodStatus{
		Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
	}}
	s := &state{
		namespace: "kube-system", now: time.Now(), nodes: []string{"n"}, agents: standardAgents(),
		agentPods: []corev1.Pod{ready}, controllerPods: []corev1.Pod{ready},
		controllers: &appsv1.Deployment{Status: appsv1.DeploymentStatus{Replicas: 1, UpdatedReplicas: 1, ReadyReplicas: 1}},
		lease:       &coordinationv1.Lease{Spec: coordinationv1.LeaseSpec{HolderIdentity: new("n_1")}},
		policies: []v1alpha1.PolicyRecord{{Spec: v1alpha1.RecordSpec{
			Seq: 7, Triggered: &metav1.MicroTime{Time: time.Now().Add(-time.Hour)},
			Policy: &v1alpha1.Policy{Source: v1alpha1.Source{Kind: "NetworkPolicy", Namespace: "shop", Name: "p"}},
		}}},
		policyNodes: []v1alpha1.PolicyNode{{ObjectMeta: metav1.ObjectMeta{Name: "n"}, Status: v1alpha1.NodeStatus{
			Checkpoint: &v1alpha1.CheckpointRef{Seq: 7},
			Conditions: []metav1.Condition{{Type: v1alpha1.ConditionEnforcing, Status: metav1.ConditionTrue}},
		}}},
	}
	s.agents.Status = appsv1.DaemonSetStatus{DesiredNumberScheduled: 1, UpdatedNumberScheduled: 1, NumberReady: 1}
	return s
}

func TestReport(t *testing.T) {
	for name, c := range map[string]struct {
		change  func(*state)
		problem string
		pending bool
	}{
		"healthy":            {func(*state) {}, "", false},
		"mid-rollout":        {func(s *state) { s.agents.Status.UpdatedNumberScheduled = 0 }, "", true},
		"vacant lease":       {func(s *state) { s.lease.Spec.HolderIdentity = nil }, "no controller leads", true},
		"dead leader":        {func(s *state) { s.controllerPods = nil }, "no controller leads", true},
		"node with no agent": {func(s *state) { s.nodes = append(s.nodes, "o", "p") }, "o, p: no agent runs", false},
		"lagging node":       {func(s *state) { s.policyNodes[0].Status.Checkpoint.Seq = 6 }, "n: policy changes are not in force", false},
		"faulty policy":      {func(s *state) { s.policies[0].Spec.Policy.Fault = "bad \x1b[2J" }, `NetworkPolicy shop/p: "bad \x1b[2J"`, false},
		"false condition": {func(s *state) {
			s.policyNodes[0].Status.Conditions[0] = metav1.Condition{Type: v1alpha1.ConditionEnforcing, Status: metav1.ConditionFalse, Message: "frozen"}
		}, "n: Enforcing is False: frozen", true},
		"missing image, with a stale report": {func(s *state) {
			s.agentPods[0].Status = corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{
				Image: "x:1", State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ErrImagePull"}},
			}}}
		}, "ImagePullBackOff: x:1\n  Push the image", true},
	} {
		t.Run(name, func(t *testing.T) {
			s := healthyState()
			c.change(s)
			r := s.report()
			var out bytes.Buffer
			r.printProblems(&out)
			if got := out.String(); (got == "") != (c.problem == "") || !strings.Contains(got, c.problem) || (r.pending != "") != c.pending {
				t.Errorf("pending: %q; problems: %s", r.pending, got)
			}
		})
	}
}
