// Package controller tests picket-controller against a real API server.
package controller

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

// The steps share one cluster, and each leaves it converged.
func TestController(t *testing.T) {
	c := newCluster(t)
	for _, step := range []struct {
		name string
		run  func(*cluster, *testing.T)
	}{
		{"a new pod costs one small write", (*cluster).newPod},
		{"a claim publishes a pod before its status does", (*cluster).claim},
		{"a restart writes only the term", (*cluster).restart},
		{"records are repaired", (*cluster).repair},
		{"an oversized policy becomes a stub", (*cluster).oversized},
		{"cluster policies work once their CRD appears", (*cluster).clusterPolicy},
		{"the CRDs can be deleted and made again", (*cluster).loseCRDs},
		{"a deposed leader exits", (*cluster).depose},
		{"a standby takes over on SIGTERM", (*cluster).handOver},
		{"a standby sees a release that precedes its watch", (*cluster).earlyRelease},
	} {
		if !t.Run(step.name, func(t *testing.T) { step.run(c, t); c.converge(t) }) {
			return
		}
	}
}

func (c *cluster) newPod(t *testing.T) {
	ctx, app := t.Context(), c.objects.Apps[0]
	for i := range 30 {
		policy := c.objects.AddPolicy(c.objects.Apps[i%len(c.objects.Apps)].Namespace, fmt.Sprint("admit-", i), nil).
			From(nil, workload.Peer{NamespaceSelector: &metav1.LabelSelector{}, PodSelector: workload.Select("app", app.Name)})
		must(c.Client.NetworkingV1().NetworkPolicies(policy.Namespace).Create(ctx, policy.NetworkPolicy, metav1.CreateOptions{}))(t)
	}
	c.converge(t)

	var pod *corev1.Pod
	writes := c.writesOf(t, func() { pod = c.startPod(t, app) })
	if len(writes) != 1 || writes[0].Spec.Type != v1alpha1.RecordEndpoints || len(writes[0].ManagedFields) > 0 {
		t.Errorf("a new pod wrote %+v", writes)
	}
	writes = c.writesOf(t, func() {
		patch := []byte(`{"metadata":{"annotations":{"note":"x"},"labels":{"unused":"x"}}}`)
		must(c.Client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.MergePatchType, patch, metav1.PatchOptions{}))(t)
		// One watch brings both, so this pod's write shows that the update has been seen.
		c.startPod(t, c.objects.Scraper)
	})
	if len(writes) != 1 || writes[0].Spec.Namespace != workload.Monitoring {
		t.Errorf("an irrelevant update and another new pod wrote %+v", writes)
	}
}

func (c *cluster) claim(t *testing.T) {
	ctx := t.Context()
	pod := must(workload.CreatePod(ctx, c.Client, c.objects.NewPod(c.objects.Apps[1])))(t)
	claim := func(node, ip string) {
		must(c.Picket.PicketV1alpha1().PolicyNodes().Create(ctx, &v1alpha1.PolicyNode{
			ObjectMeta: metav1.ObjectMeta{Name: node},
			Status:     v1alpha1.NodeStatus{Claims: []v1alpha1.AddressClaim{{UID: pod.UID, IPs: []string{ip}}}},
		}, metav1.CreateOptions{}))(t)
	}
	writes := c.writesOf(t, func() {
		claim("another-node", "192.0.2.1")
		claim(pod.Spec.NodeName, pod.Status.PodIP)
	})
	if text := fmt.Sprint(writes); len(writes) != 1 || !strings.Contains(text, pod.Status.PodIP) || strings.Contains(text, "192.0.2.1") {
		t.Errorf("the claims wrote %s", text)
	}
	must(workload.ReportPod(ctx, c.Client, pod))(t)
}

func (c *cluster) restart(t *testing.T) {
	before := c.checkpoint(t)
	writes := c.writesOf(t, func() {
		lab.Must(t, c.Controller.Restart())
		waitMetric(t, c.Controller, "leader", 1)
		c.startPod(t, c.objects.Scraper) // its write comes after any that adoption made
	})
	if len(writes) != 2 || writes[0].Spec.Term != before.Term+1 || writes[0].Spec.Seq != before.Seq {
		t.Errorf("a restart and a new pod wrote %+v", writes)
	}
}

func (c *cluster) repair(t *testing.T) {
	ctx, records := t.Context(), c.Picket.PicketV1alpha1().PolicyRecords()
	tenant := c.objects.Apps[0].Namespace
	for name, patch := range map[string]string{
		"pods." + tenant + ".0": `{"spec":{"endpoints":[{"pods":[{"name":"x","id":"x","ips":["192.0.2.1"]}]}]}}`,
		"ns." + tenant:          `{"metadata":{"finalizers":["example.com/hold"]},"spec":{"namespaceLabels":{"forged":"yes"}}}`,
		"checkpoint":            `{"spec":{"checkpoint":{"digest":"0123456789abcdef"}}}`,
	} {
		must(records.Patch(ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}))(t)
		c.converge(t)
	}
	must(records.Create(ctx, &v1alpha1.PolicyRecord{
		ObjectMeta: metav1.ObjectMeta{Name: "stray", Finalizers: []string{"example.com/hold"}},
		Spec:       v1alpha1.RecordSpec{Type: v1alpha1.RecordNamespace, Namespace: "stray"},
	}, metav1.CreateOptions{}))(t)
	c.converge(t)
	lab.Must(t, records.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
}

func (c *cluster) oversized(t *testing.T) {
	ctx, namespace := t.Context(), c.objects.Apps[0].Namespace
	block := &networkingv1.IPBlock{CIDR: "172.16.0.0/12"}
	for i := range 60_000 {
		block.Except = append(block.Except, fmt.Sprintf("172.16.%d.%d/32", i/256, i%256))
	}
	policies := c.Client.NetworkingV1().NetworkPolicies(namespace)
	must(policies.Create(ctx, c.objects.AddPolicy(namespace, "huge", nil).From(nil, workload.Peer{IPBlock: block}).NetworkPolicy, metav1.CreateOptions{}))(t)
	waitMetric(t, c.Controller, "faulty_policies", 1)
	lab.Must(t, c.WaitEvent(ctx, "huge", controller.ReasonFaulty, "the limit is"))
	c.converge(t)
	lab.Must(t, policies.Delete(ctx, "huge", metav1.DeleteOptions{}))
	waitMetric(t, c.Controller, "faulty_policies", 0)
}

func (c *cluster) clusterPolicy(t *testing.T) {
	ctx, policies := t.Context(), c.policy.ClusterNetworkPolicies()
	lab.Must(t, c.InstallClusterPolicyCRD(ctx))
	policy := &policyv1beta1.ClusterNetworkPolicy{ObjectMeta: metav1.ObjectMeta{Name: "guard"}, Spec: policyv1beta1.ClusterNetworkPolicySpec{
		Tier:    policyv1beta1.AdminTier,
		Subject: policyv1beta1.ClusterNetworkPolicySubject{Namespaces: &metav1.LabelSelector{}},
		Egress: []policyv1beta1.ClusterNetworkPolicyEgressRule{{
			Action: policyv1beta1.ClusterNetworkPolicyRuleActionDeny,
			To:     []policyv1beta1.ClusterNetworkPolicyEgressPeer{{Nodes: workload.Select("guarded", "yes")}},
		}},
	}}
	waitConditions := func(accepted bool, reason string) {
		t.Helper()
		eventually(t, func(ctx context.Context) error {
			current := must(policies.Get(ctx, "guard", metav1.GetOptions{}))(t)
			conditions := current.Status.Conditions
			published := meta.FindStatusCondition(conditions, controller.ConditionPublished)
			if published == nil || published.ObservedGeneration != current.Generation || published.Reason != reason ||
				meta.IsStatusConditionTrue(conditions, controller.ConditionAccepted) != accepted {
				return fmt.Errorf("the conditions are %+v", conditions)
			}
			return nil
		})
	}
	patch := func(text string) {
		must(policies.Patch(ctx, "guard", types.MergePatchType, []byte(text), metav1.PatchOptions{}))(t)
	}
	must(policies.Create(ctx, policy, metav1.CreateOptions{}))(t)
	waitConditions(true, "Enforce")

	writes := c.writesOf(t, func() {
		label := []byte(`{"metadata":{"labels":{"guarded":"yes"}}}`)
		must(c.Client.CoreV1().Nodes().Patch(ctx, c.objects.Nodes[0].Name, types.MergePatchType, label, metav1.PatchOptions{}))(t)
	})
	if len(writes) != 2 || len(writes[0].Spec.Policy.Egress.Rules[0].Blocks) == 0 {
		t.Errorf("a node's relabel wrote %+v", writes)
	}

	patch(`{"metadata":{"annotations":{"picket.dev/mode":"audit"}}}`)
	waitConditions(true, "Audit")
	patch(`{"spec":{"egress":[{"action":"Accept","to":[{"domainNames":["example.com"]}]}]}}`)
	waitConditions(false, "Audit")
	lab.Must(t, c.WaitEvent(ctx, "guard", controller.ReasonFaulty, "domainNames"))
}

func (c *cluster) loseCRDs(t *testing.T) {
	must(c.Kubectl(t.Context(), "delete", "crd", "policyrecords.picket.dev", "policynodes.picket.dev"))(t)
	c.startPod(t, c.objects.Apps[2])
	lab.Must(t, c.InstallCRDs(t.Context()))
}

func (c *cluster) depose(t *testing.T) {
	old := c.Controller
	lab.Must(t, old.Signal(syscall.SIGSTOP))
	c.Controller = must(c.StartController(lab.DaemonOptions{}))(t)
	waitMetric(t, c.Controller, "leader", 1)
	c.startPod(t, c.objects.Apps[2])
	lab.Must(t, old.Signal(syscall.SIGCONT))
	ctx, cancel := context.WithTimeout(t.Context(), lab.Timeout)
	defer cancel()
	if err := old.Wait(ctx); err == nil || !strings.Contains(old.Log(), "another controller has taken over") {
		t.Errorf("the old leader ended with %v", err)
	}
}

func (c *cluster) handOver(t *testing.T) {
	lab.Must(t, c.Controller.Stop(t.Context()))
	// With these, only the release and the watch of the lease can hand it over in time.
	slow := lab.DaemonOptions{Flags: []string{
		"--leader-elect", "--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=30m", "--leader-elect-retry-period=10m",
	}}
	first := must(c.StartController(slow))(t)
	waitMetric(t, first, "leader", 1)
	c.Controller = must(c.StartController(slow))(t)
	eventually(t, func(context.Context) error {
		if !strings.Contains(c.Controller.Log(), "Attempting to acquire") {
			return fmt.Errorf("%s is not standing by", c.Controller)
		}
		return nil
	})
	waitMetric(t, c.Controller, "leader", 0)

	writes := c.writesOf(t, func() {
		lab.Must(t, first.Stop(t.Context()))
		c.startPod(t, c.objects.Scraper)
	})
	if len(writes) != 2 || writes[0].Name != v1alpha1.CheckpointName {
		t.Errorf("the hand-over and a new pod wrote %+v", writes)
	}
}
