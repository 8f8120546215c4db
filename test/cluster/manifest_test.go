//go:build cluster

package cluster_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/generated/clientset/versioned"
	"picket.dev/picket/test/lab"
)

const (
	system      = metav1.NamespaceSystem
	agents      = "app.kubernetes.io/component=agent"
	controllers = "app.kubernetes.io/component=controller"
)

// TestManifest follows install.yaml from kubectl apply to kubectl delete.
func TestManifest(t *testing.T) {
	l := bare(t)
	s := openShop(t)
	manifest, before := released("manifests/install.yaml"), conflists(t)
	permitted := openFlows(t, s.direct(s.web, lab.Answered))
	forbidden := openFlows(t, s.direct(s.stranger, lab.Answered))

	step(t, "the install drops nothing that is allowed", func(t *testing.T) {
		scene(t).Throughout(s.allowed(), func() {
			kubectl(t, "apply", "-f", manifest)
			readyPods(t, system, agents, 2)
			readyPods(t, system, controllers, 2)
		})
		scene(t).Carry(lab.Answered, permitted)
		wantOnNodes(t) // The links that it finds can only be those of adopted pods.
	})
	step(t, "policies hold for old pods and their connections", func(t *testing.T) {
		l.MustCheck(t, s.probes(true)...)
		scene(t).Carry(lab.Dropped, forbidden)
	})
	step(t, "an entry that the primary CNI drops comes back", func(t *testing.T) {
		with := conflists(t)
		for _, node := range l.Nodes {
			lab.Must(t, setPrimaryChain(node))
		}
		lab.Must(t, lab.Eventually(t.Context(), func(context.Context) error {
			if now := conflists(t); now != with {
				return fmt.Errorf("the configurations are:\n%s", now)
			}
			return nil
		}))
	})
	step(t, "policies hold for new Deployments from the first packet", s.testNewPods)
	step(t, "an agent writes only its own PolicyNode", testAgentRights)
	step(t, "a rollout and the leader's deletion change no verdict", func(t *testing.T) {
		with := conflists(t)
		scene(t).Throughout(s.probes(true), func() {
			kubectl(t, "-n", system, "rollout", "restart", "daemonset/picket-agent")
			replaceLeader(t)
			kubectl(t, "-n", system, "rollout", "status", "daemonset/picket-agent", "--timeout=2m")
		})
		scene(t).Carry(lab.Answered, permitted)
		scene(t).Carry(lab.Dropped, forbidden)
		if now := conflists(t); now != with {
			t.Errorf("the configurations changed to:\n%s", now)
		}
	})
	step(t, "the new leader and agents follow a change", func(t *testing.T) {
		scene(t).Policy("shop/visit", "podSelector: {}, policyTypes: [Ingress, Egress], ingress: [{}], egress: [{}]")
		l.MustExpect(t, s.probes(false)...)
	})
	step(t, "kubelet's probes passed throughout", func(t *testing.T) {
		for _, was := range slices.Concat(s.web, s.db, s.stranger) {
			pod, err := l.Client.CoreV1().Pods(shopNamespace).Get(t.Context(), was.Object.Name, metav1.GetOptions{})
			lab.Must(t, err)
			if before, now := fmt.Sprint(was.Object.Status.Conditions), fmt.Sprint(pod.Status.Conditions); now != before {
				t.Errorf("%s: the conditions went from %s to %s", was, before, now)
			}
		}
	})
	step(t, "no daemon was refused or restarted", func(t *testing.T) { wantHealthyDaemons(t, system) })
	step(t, "kubectl delete leaves nothing", func(t *testing.T) {
		l.MustExpect(t, s.probes(true)...)
		scene(t).Throughout(s.allowed(), func() {
			kubectl(t, "delete", "-f", manifest)
			s.wantGone(t)
		})
		scene(t).Carry(lab.Answered, permitted)
		if after := conflists(t); after != before {
			t.Errorf("the configurations were:\n%sand are:\n%s", before, after)
		}
	})
}

// firstPackets makes an init container's first two connections at once, to a db
// and to the outside. It reports how many were answered, and how many segments
// TCP sent again.
func firstPackets(db *lab.KubeletPod, patience int) corev1.Container {
	script := fmt.Sprintf(`
		try() { timeout %d wget -qO- "http://$1" 2>/dev/null; }
		answers=$( (try %s:%d & try %s; wait) | grep -c Hello)
		again=$(awk '/^Tcp: [0-9]/ { print $13 }' /proc/net/snmp)
		echo "$answers answered, $again sent again" >/dev/termination-log`,
		patience, db.Addr(lab.IPv4), dbPort, shared.Outside.Addr(lab.IPv4))
	return corev1.Container{Name: "first", Image: lab.BusyboxImage, Command: []string{"sh", "-c", script}}
}

// testNewPods also shows that probes pass under default-deny, as the pods become ready.
func (s *shop) testNewPods(t *testing.T) {
	var web, stranger []string
	for i, node := range shared.Nodes {
		web = append(web, deploy(t, "web", node, firstPackets(s.db[i], 60)))
		stranger = append(stranger, deploy(t, "stranger", node, firstPackets(s.db[i], 2)))
	}
	check := func(selectors []string, want lab.Outcome, report string) {
		var pods []*lab.KubeletPod
		for _, selector := range selectors {
			pod := readyPods(t, shopNamespace, selector, 1)[0]
			if got := pod.Object.Status.InitContainerStatuses[0].State.Terminated.Message; !strings.HasPrefix(got, report) {
				t.Errorf("the init container of %s says %q, want %q", pod, got, report)
			}
			pods = append(pods, pod)
		}
		shared.MustCheck(t, s.paths(pods, want)...)
	}
	check(web, lab.Answered, "2 answered, 0 sent again")
	check(stranger, lab.Dropped, "0 answered")
}

func testAgentRights(t *testing.T) {
	ctx, pod := t.Context(), readyPods(t, system, agents, 2)[0].Object
	as := func(bound *authenticationv1.BoundObjectReference) versioned.Interface {
		kubeconfig, err := shared.ServiceAccountKubeconfig(ctx, system, pod.Spec.ServiceAccountName, bound)
		lab.Must(t, err)
		config, err := shared.RESTConfig(kubeconfig)
		lab.Must(t, err)
		return versioned.NewForConfigOrDie(config)
	}
	agent := as(&authenticationv1.BoundObjectReference{Kind: "Pod", APIVersion: "v1", Name: pod.Name, UID: pod.UID})
	update := func(client versioned.Interface, name string) error {
		return retry.RetryOnConflict(retry.DefaultRetry, func() error {
			node, err := shared.Picket.PicketV1alpha1().PolicyNodes().Get(ctx, name, metav1.GetOptions{})
			lab.Must(t, err)
			node.Status.Version = "edited"
			_, err = client.PicketV1alpha1().PolicyNodes().Update(ctx, node, metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
			return err
		})
	}
	lab.Must(t, update(agent, "node-1"))
	_, createErr := agent.PicketV1alpha1().PolicyNodes().Create(ctx, &v1alpha1.PolicyNode{ObjectMeta: metav1.ObjectMeta{Name: "node-3"}}, metav1.CreateOptions{})
	for what, err := range map[string]error{
		"updating another's":            update(agent, "node-2"),
		"creating another's":            createErr,
		"deleting another's":            agent.PicketV1alpha1().PolicyNodes().Delete(ctx, "node-2", metav1.DeleteOptions{}),
		"updating with no node's token": update(as(nil), "node-1"),
		"deleting a record":             agent.PicketV1alpha1().PolicyRecords().Delete(ctx, v1alpha1.CheckpointName, metav1.DeleteOptions{}),
	} {
		if !apierrors.IsForbidden(err) {
			t.Errorf("%s: got %v, want Forbidden", what, err)
		}
	}
}

// replaceLeader deletes the leader's pod, and returns when another leads.
func replaceLeader(t *testing.T) {
	holder := func() string {
		lease, err := shared.Client.CoordinationV1().Leases(system).Get(t.Context(), "picket-controller", metav1.GetOptions{})
		lab.Must(t, err)
		return ptr.Deref(lease.Spec.HolderIdentity, "")
	}
	old := holder()
	node, _, _ := strings.Cut(old, "_")
	wantText(t, kubectl(t, "-n", system, "delete", "pod", "--wait=false", "-l", controllers, "--field-selector=spec.nodeName="+node), "deleted")
	lab.Must(t, lab.Eventually(t.Context(), func(context.Context) error {
		if now := holder(); now == old || now == "" {
			return fmt.Errorf("the lease's holder is %q", now)
		}
		return nil
	}))
}

// wantHealthyDaemons would notice a right that the roles lack.
func wantHealthyDaemons(t *testing.T, namespace string) {
	t.Helper()
	for _, pod := range readyPods(t, namespace, "app.kubernetes.io/name=picket", 4) {
		log, err := shared.Client.CoreV1().Pods(namespace).GetLogs(pod.Object.Name, &corev1.PodLogOptions{}).DoRaw(t.Context())
		lab.Must(t, err)
		if text := strings.ToLower(string(log)); pod.Object.Status.ContainerStatuses[0].RestartCount > 0 ||
			strings.Contains(text, "forbidden") || strings.Contains(text, "not permitted") {
			t.Errorf("%s has restarted or was refused:\n%s", pod, log)
		}
	}
}
