//go:build cluster

package cluster_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/lab/tools"
	"picket.dev/picket/test/node/etcdtest"
)

// The ledger admits its namespace's pods, and the notice board anyone.
const officeObjects = `
{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: office, name: ledger}, spec: {
  podSelector: {matchLabels: {app: ledger}}, ingress: [{from: [{podSelector: {}}]}]}}
---
{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {namespace: office, name: clerks}, spec: {
  selector: {matchLabels: {app: clerk}}, minAvailable: 1}}
`

const officeWorkload = `---
{apiVersion: apps/v1, kind: %s, metadata: {namespace: office, name: %[2]s}, spec: {selector: {matchLabels: {app: %[2]s}}, template: {
  metadata: {labels: {app: %[2]s}},
  spec: {nodeSelector: {kubernetes.io/hostname: %s}, containers: [{name: main, image: "` + lab.BusyboxImage + `"}]}}}}
`

// TestNodeLifecycle has a third machine join, work and be removed.
func TestNodeLifecycle(t *testing.T) {
	l, ctx := installed(t), t.Context()
	first, second := l.Nodes[0], l.Nodes[1]
	node, err := l.AddMachine(ctx)
	lab.Must(t, err)
	t.Cleanup(func() {
		node.PowerOff()
		kubectl(t, "delete", "node/"+node.Name, "namespace/office", "--ignore-not-found", "--wait=false")
	})
	_, err = node.Run(ctx, "ctr", "--namespace=k8s.io", "images", "import", l.Path("dist/picket.tar"))
	lab.Must(t, err)
	members := etcdtest.New(t, first.Host, second.Host, node.Host)
	members.Start(t, second.Host)
	members.Start(t, node.Host)
	startEtcdPod(t, members, first)

	step(t, "a kubelet joins with the printed line", func(t *testing.T) {
		publishKubeadmConfig(t)
		line := strings.Fields(kubectl(t, "picket", "node", "join-command"))
		// With no PATH, kubeadm finds no init system, and leaves kubelet to the test.
		kubeadm := node.Command(ctx, line[0]).Path
		join, err := node.Start("join", "env", slices.Concat([]string{"PATH=", kubeadm}, line[1:], []string{"--skip-phases=preflight"})...)
		lab.Must(t, err)
		const bootstrap = "/etc/kubernetes/bootstrap-kubelet.conf"
		lab.Must(t, lab.Eventually(ctx, func(context.Context) error {
			if !join.Running() {
				t.Fatalf("kubeadm ended early:\n%s", join.Log())
			}
			_, err := os.Stat(node.Path("/var/lib/kubelet/config.yaml"))
			return err
		}))
		lab.Must(t, node.StartKubeProxy(ctx, lab.IPTables))
		lab.Must(t, node.StartKubelet(ctx, "--bootstrap-kubeconfig="+bootstrap, "--kubeconfig=/etc/kubernetes/kubelet.conf"))
		lab.Must(t, join.Wait(ctx))

		identity, err := node.Run(ctx, "kubectl", "--kubeconfig=/etc/kubernetes/kubelet.conf", "auth", "whoami")
		lab.Must(t, err)
		wantText(t, identity, "system:node:"+node.Name)
		id, secret, _ := strings.Cut(line[slices.Index(line, "--token")+1], ".")
		wantText(t, kubectl(t, "get", "csr"), "system:bootstrap:"+id)
		logs, _ := filepath.Glob(filepath.Join(l.Dir, "*", "*.log"))
		for _, path := range logs {
			if log, _ := os.ReadFile(path); strings.Contains(string(log), secret) {
				t.Errorf("the token is in %s", path)
			}
		}
		wantText(t, kubectl(t, "picket", "node", "status", node.Name, "--wait", "--timeout=2m"), "Ready", " enforcing")
	})

	lab.Must(t, l.SetNamespace(ctx, "office", nil))
	lab.Must(t, l.Apply(ctx, officeObjects+
		fmt.Sprintf(officeWorkload, "Deployment", "ledger", first.Name)+fmt.Sprintf(officeWorkload, "Deployment", "board", first.Name)+
		fmt.Sprintf(officeWorkload, "Deployment", "clerk", node.Name)+fmt.Sprintf(officeWorkload, "DaemonSet", "backup", node.Name)))
	pod := func(app string) *lab.KubeletPod { return readyPods(t, "office", "app="+app, 1)[0] }
	ledger, board, clerk, backup := pod("ledger"), pod("board"), pod("clerk"), pod("backup")
	toward := func(to *lab.KubeletPod, want lab.Outcome) (probes []lab.Probe) {
		for _, from := range []*lab.KubeletPod{clerk, backup} {
			for _, family := range lab.Families {
				probes = append(probes, lab.Probe{From: from, To: to, Family: family, Protocol: lab.TCP, Port: 5432, Want: want})
			}
		}
		return probes
	}
	l.MustExpect(t, toward(ledger, lab.Answered)...)

	step(t, "a drain stops at a budget", func(t *testing.T) {
		kubectl(t, "-n", "office", "wait", "pdb/clerks", "--for=jsonpath={.status.currentHealthy}=1", "--timeout=2m")
		var out string
		// On a busy machine the time may run out before the API server has answered.
		for try := 0; try < 30 && !strings.Contains(out, "is held back"); try++ {
			out = kubectlExiting(t, 1, "picket", "node", "drain", node.Name, "--timeout=1s")
		}
		t.Log(out)
		wantText(t, out, "stays cordoned", clerk.Object.Name+" is held back: The disruption budget clerks needs 1 healthy pods and has 1 currently")
		l.MustCheck(t, toward(ledger, lab.Answered)...)
	})

	step(t, "a removed node's pods lose their access", func(t *testing.T) {
		kubectl(t, "-n", "office", "delete", "pdb/clerks")
		members.Expect(t, second.Host, first.Host, node.Host)
		members.Processes[node.Host].Kill()
		members.AwaitWrites(t, first.Host, second.Host)
		wantText(t, kubectlExiting(t, 2, "picket", "node", "etcd", "remove", second.Name, "--yes"), "etcd would lose quorum")
		// With kubelet dead the pods run on, and keep their addresses. The lab has no node controller to notice.
		node.Kubelet.Kill()
		_, err := l.Client.CoreV1().Nodes().PatchStatus(ctx, node.Name, []byte(`{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}`))
		lab.Must(t, err)
		out := kubectl(t, "picket", "node", "remove", node.Name, "--yes", "--grace-period=1", "--timeout=2m")
		t.Log(out)
		wantText(t, out, "is unreachable", "etcd member "+node.Name+" removed", "pod office/"+backup.Object.Name+" deleted")
		l.MustExpect(t, append(toward(ledger, lab.Dropped), toward(board, lab.Answered)...)...)
		members.Expect(t, second.Host, first.Host)
	})
}

// publishKubeadmConfig runs the phases of kubeadm init that a join relies on.
func publishKubeadmConfig(t *testing.T) {
	t.Helper()
	version, err := shared.Client.Discovery().ServerVersion()
	lab.Must(t, err)
	config := filepath.Join(t.TempDir(), "kubeadm.yaml")
	lab.Must(t, os.WriteFile(config, fmt.Appendf(nil, "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: %s\n", version.GitVersion), 0o644))
	for _, phase := range [][]string{{"bootstrap-token", "--skip-token-print"}, {"upload-config", "all"}} {
		_, err := shared.Control.Run(t.Context(), "kubeadm", slices.Concat([]string{"init", "phase"}, phase, []string{"--config=" + config, "--kubeconfig=" + shared.Kubeconfig})...)
		lab.Must(t, err)
	}
}

// startEtcdPod runs a node's member in a pod with the labels and flags of kubeadm's.
func startEtcdPod(t *testing.T, members *etcdtest.Cluster, node *lab.Node) {
	t.Helper()
	dirs, err := tools.Ensure(t.Context(), t.Output())
	lab.Must(t, err)
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "etcd-" + node.Name, Labels: map[string]string{"component": "etcd", "tier": "control-plane"}},
		Spec: corev1.PodSpec{NodeName: node.Name, HostNetwork: true, Containers: []corev1.Container{{
			Name: "etcd", Image: lab.BusyboxImage, Command: append([]string{"etcd"}, members.Flags(node.Host)...),
			Env: []corev1.EnvVar{{Name: "PATH", Value: dirs.Etcd}},
		}}},
	}
	for name, dir := range map[string]string{"programs": dirs.Etcd, "data": filepath.Dir(members.CertFile)} {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: dir}}})
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: name, MountPath: dir})
	}
	_, err = shared.Client.CoreV1().Pods(metav1.NamespaceSystem).Create(t.Context(), pod, metav1.CreateOptions{})
	lab.Must(t, err)
	t.Cleanup(func() { kubectl(t, "-n", "kube-system", "delete", "pod", pod.Name, "--grace-period=1") })
}
