package node_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/test/lab"
)

func patchNode(t *testing.T, name, patch string) {
	t.Helper()
	_, err := running.Client.CoreV1().Nodes().Patch(t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	lab.Must(t, err)
}

// restoreNode gives one of the lab's nodes back to the other tests.
func restoreNode(t *testing.T, node *corev1.Node) {
	t.Helper()
	ctx, nodes := t.Context(), running.Client.CoreV1().Nodes()
	lab.Must(t, nodes.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{FieldSelector: "metadata.name=" + node.Name}))
	node.ResourceVersion = ""
	_, err := nodes.Create(ctx, node, metav1.CreateOptions{})
	lab.Must(t, err)
	// The lab has no garbage collector. The agent writes a new report.
	lab.Must(t, running.Picket.PicketV1alpha1().PolicyNodes().Delete(ctx, node.Name, metav1.DeleteOptions{}))
}

func ownedBy(kind, name string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: kind, Name: name, UID: "owner", Controller: new(true)}}
	}
}

func TestRemoveRefusesBeforeAnyChange(t *testing.T) {
	l := shared(t)
	op := operator{t: t, flags: []string{"--yes"}}
	op.run("remove", "node-9").wants(2, `no node "node-9"`)
	op.run("remove", "node-9", "--ignore-not-found").wants(0, "nothing to remove")
	op.run("remove").wants(2, "give one NODE")

	l.Nodes[0].MustStartPod(t, lab.PodSpec{Name: "bare"})
	op.run("remove", "node-1").wants(2, "default/bare", "--force")
	operator{t: t}.run("drain", "node-1").wants(2, "default/bare", "--force")
	operator{t: t, onPrompt: func() string { return "n" }}.run("remove", "node-1", "--force").wants(1, "evict pod default/bare", "No load balancer is checked", "nothing was changed")

	addControlPlane(t, "cp-1", l.Control.Addr(lab.IPv4).String())
	op.run("remove", "cp-1").wants(2, "no other control-plane node is Ready")
	addControlPlane(t, "cp-2", "10.0.0.2")
	op.run("remove", "cp-1").wants(2, "your kubeconfig leads to its own API server")
	op.run("remove", "cp-2").wants(2, "--etcd-endpoints", "--skip-etcd")
	patchNode(t, "cp-2", `{"spec":{"providerID":"openstack:///cp-2"}}`)
	op.run("remove", "cp-2", "--skip-etcd").wants(2, "no OpenStack credentials", "--skip-load-balancer")
	op.run("remove", "cp-2", "--skip-etcd", "--skip-load-balancer", "--dry-run").wants(0, "nothing was changed")
	publishClusterInfo(t, "https://10.0.0.2:6443")
	op.run("remove", "cp-2").wants(2, "the cluster's API address, 10.0.0.2:6443, leads only to it")
	for _, name := range []string{"node-1", "cp-1", "cp-2"} {
		equal(t, name+" is cordoned", getNode(t, name).Spec.Unschedulable, false)
	}
}

const removalScene = `apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db, namespace: shop}
spec: {podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {}}]}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: backup, namespace: shop}
spec: {selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: i}]}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web, namespace: shop}
spec: {selector: {matchLabels: {app: web}}, minAvailable: 1, unhealthyPodEvictionPolicy: IfHealthyBudget}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: junior}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: junior}
subjects: [{kind: User, name: junior}]
`

// grantJunior lets the user junior read everything, and delete one resource.
func grantJunior(t *testing.T, deletable string) {
	t.Helper()
	lab.Must(t, running.Apply(t.Context(), fmt.Sprintf(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: junior}, rules: [
  {apiGroups: ["*"], resources: ["*"], verbs: [get, list]}, {apiGroups: [""], resources: [%s], verbs: [delete]}]}`, deletable)))
	lab.Must(t, lab.Eventually(t.Context(), func(ctx context.Context) error {
		_, err := running.Kubectl(ctx, "auth", "can-i", "delete", deletable, "--as=junior")
		return err
	}))
}

func TestRemoveGoesOnAfterAFailureAtEachStep(t *testing.T) {
	c, l, ctx := newCloud(t), running, t.Context()
	lb := c.create("shop", "api", "10.0.5.100", apiMember("172.30.0.11"), apiMember("172.30.0.12"), apiMember("172.30.0.13"))
	cluster, hosts := startEtcd(t, "--strict-reconfig-check=true")
	publishClusterInfo(t, "https://10.0.5.100:6443")
	for _, host := range hosts {
		original := getNode(t, host.Name)
		defer restoreNode(t, original)
		patchNode(t, host.Name, fmt.Sprintf(`{"metadata":{"labels":{%q:""}}}`, controlPlaneLabel))
	}
	db := l.Nodes[0].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "db", Labels: map[string]string{"app": "db"}})
	cache := l.Nodes[0].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "cache"})
	peer := l.Nodes[1].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "peer"})
	web := l.Nodes[2].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "web", Labels: map[string]string{"app": "web"}, Edit: ownedBy("ReplicaSet", "web")})
	backup := l.Nodes[2].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "backup", Edit: ownedBy("DaemonSet", "backup")})
	lab.Must(t, l.Apply(ctx, removalScene))
	probes := func(to *lab.Pod, want lab.Outcome, from ...*lab.Pod) (all []lab.Probe) {
		for _, pod := range from {
			for _, family := range lab.Families {
				all = append(all, lab.Probe{From: pod, To: to, Family: family, Protocol: lab.TCP, Port: 5432, Want: want})
			}
		}
		return all
	}
	l.MustExpect(t, append(probes(db, lab.Answered, web, backup, peer), lab.Probe{From: l.Outside, To: db, Protocol: lab.TCP, Port: 5432, Want: lab.Dropped})...)
	// The lab plays the disruption controller.
	budget := func(status policyv1.PodDisruptionBudgetStatus) {
		budgets := l.Client.PolicyV1().PodDisruptionBudgets("shop")
		pdb, err := budgets.Get(ctx, "web", metav1.GetOptions{})
		lab.Must(t, err)
		pdb.Status, pdb.Status.ObservedGeneration = status, pdb.Generation
		_, err = budgets.UpdateStatus(ctx, pdb, metav1.UpdateOptions{})
		lab.Must(t, err)
	}
	op := operator{t: t, env: openrc("shop"), flags: append(cluster.PluginFlags(), "--grace-period=0"), onPrompt: func() string { return "yes" }}
	op.run("remove", "node-3", "--dry-run").wants(0, "1. Cordon and drain it evict pod shop/web 2. Take it out of load balancer", "3. Remove etcd member node-3", "5. Wait")

	t.Log("A budget stops the drain")
	budget(policyv1.PodDisruptionBudgetStatus{CurrentHealthy: 1, DesiredHealthy: 2, ExpectedPods: 1})
	op.runUntil("is held back", "remove", "node-3", "--timeout=1s", "--skip-load-balancer").wants(1, "node-3 stays cordoned: pod shop/web is held back: The disruption budget web needs 2 healthy pods", "step 1 of 4")

	t.Log("Octavia fails")
	budget(policyv1.PodDisruptionBudgetStatus{CurrentHealthy: 2, DesiredHealthy: 1, ExpectedPods: 2, DisruptionsAllowed: 1})
	c.onWrite(func(w http.ResponseWriter) bool {
		reply(w, http.StatusServiceUnavailable, `{"faultstring": "down for maintenance"}`)
		return true
	})
	op.run("remove", "node-3").wants(2, "pod shop/web evicted (1 of 1)", "down for maintenance", "step 2 of 5")
	cluster.Expect(t, hosts...)

	t.Log("Another member of etcd fails once the plan is made")
	c.beforeWrite.Store(nil)
	etcdOp := operator{t: t, flags: cluster.PluginFlags()}
	hesitant := op
	hesitant.onPrompt = func() string {
		cluster.Processes[hosts[1]].Kill()
		awaitVotes(etcdOp, "2 of 3")
		return "y"
	}
	hesitant.run("remove", "node-3").wants(2, "etcd would lose quorum", "step 2 of 4")
	c.expect(lb.ID, "6443: 172.30.0.11:6443 172.30.0.12:6443")
	operator{t: t, env: op.env}.run("lb", "sync").wants(0, "Nothing to change")
	lab.Must(t, cluster.Processes[hosts[1]].Start())
	awaitVotes(etcdOp, "3 of 3")

	t.Log("The Node may not be deleted, and then its pods may not")
	grantJunior(t, "services")
	op.run("remove", "node-3", "--as=junior").wants(2, "etcd member node-3 removed", `cannot delete resource "nodes"`, "step 2 of 3")
	cluster.Expect(t, hosts[0], hosts[1])
	grantJunior(t, "nodes")
	op.run("remove", "node-3", "--as=junior").wants(2, "node/node-3 deleted", `cannot delete resource "pods"`, "step 1 of 2")
	l.MustCheck(t, probes(db, lab.Answered, backup)...)

	t.Log("Picket's controller is down")
	l.Controller.Kill()
	op.run("remove", "node-3", "--timeout=1s").wants(2, "what is left of node node-3", "pod shop/backup deleted", "keep their access", "step 2 of 2")
	op.run("remove", "node-3", "--timeout=1s", "--ignore-not-found").wants(2, "shop/backup ("+backup.Addr(lab.IPv4).String())
	l.MustCheck(t, probes(db, lab.Answered, backup)...)
	lab.Must(t, l.Controller.Start())
	op.run("remove", "node-3", "--ignore-not-found").wants(0)

	// The machine lives on, and so do its pods' sandboxes.
	l.MustExpect(t, slices.Concat(probes(db, lab.Dropped, web, backup), probes(cache, lab.Answered, web, backup), probes(db, lab.Answered, peer))...)
	_, err := l.Client.CoreV1().Nodes().Get(ctx, "node-3", metav1.GetOptions{})
	equal(t, "the Node is gone", apierrors.IsNotFound(err), true)
}
