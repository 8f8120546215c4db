package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// podLogsEnv, if set, tells a host's first process to prepare for kubelet, and
// names the folder that keeps the pods' logs.
const podLogsEnv = "PICKET_LAB_POD_LOGS"

// prepareForKubelet runs in the host's first process.
func prepareForKubelet(podLogs string) error {
	mounts := []mount{
		{source: "cgroup2", target: "/sys/fs/cgroup", fstype: "cgroup2"},
		// Containers' overlays cannot lie on the overlay that shadows /var/lib.
		tmpfs("/var/lib/containerd"),
		tmpfs("/var/lib/kubelet"),
		tmpfs("/var/log"),
		{source: podLogs, target: "/var/log/pods", flags: unix.MS_BIND},
	}
	if err := os.Mkdir(podLogs, 0o755); err != nil {
		return err
	}
	// kubelet insists on these machine-wide values, so it is shown files that hold them.
	for name, value := range map[string]string{
		"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
		"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
	} {
		file := "/run/.shadow/" + filepath.Base(name)
		if err := os.WriteFile(file, []byte(value), 0o444); err != nil {
			return err
		}
		if err := unix.Mount(file, "/proc/sys/"+name, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("cover %s: %w", name, err)
		}
	}
	// For volumes with mount propagation. Every mount was made private first, so none reaches the machine.
	for _, m := range append(mounts, mount{target: "/", flags: unix.MS_REC | unix.MS_SHARED}) {
		if err := m.apply(); err != nil {
			return err
		}
	}
	return nil
}

const containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "` + BusyboxImage + `"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
`

// The node's cgroup has no controllers, so pods' requests and limits have no
// effect. The disk is the machine's, and a collected image could not be pulled.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
oomScoreAdj: 0
maxOpenFiles: 1024
protectKernelDefaults: true
failSwapOn: false
resolvConf: ""
evictionHard: {nodefs.available: 1Mi}
imageGCHighThresholdPercent: 100
volumePluginDir: /var/lib/kubelet/flex
`

func (n *Node) startContainerd(ctx context.Context) error {
	for _, program := range []string{"containerd", "runc"} {
		if _, err := exec.LookPath(findProgram(n.lab.path, program)); err != nil {
			return fmt.Errorf("%w (run hack/prepare-machine.sh cluster)", err)
		}
	}
	config := filepath.Join(n.Dir, "containerd.toml")
	if err := os.WriteFile(config, []byte(containerdConfig), 0o644); err != nil {
		return err
	}
	containerd, err := n.Start("containerd", "containerd", "--config="+config)
	if err != nil {
		return err
	}
	return containerd.waitUntil(ctx, func(context.Context) error {
		_, err := os.Stat(n.Path("/run/containerd/containerd.sock"))
		return err
	})
}

// StartKubelet returns when kubelet has reported the node ready. The flags follow
// the lab's own, and so override them.
func (n *Node) StartKubelet(ctx context.Context, flags ...string) (err error) {
	config := filepath.Join(n.Dir, "kubelet.yaml")
	if err := os.WriteFile(config, []byte(kubeletConfig), 0o644); err != nil {
		return err
	}
	n.Kubelet, err = n.Start("kubelet", "kubelet", append([]string{"--config=" + config, "--kubeconfig=" + n.lab.Kubeconfig,
		fmt.Sprintf("--node-ip=%s,%s", n.Addr(IPv4), n.Addr(IPv6))}, flags...)...)
	if err != nil {
		return err
	}
	return n.Kubelet.waitUntil(ctx, func(ctx context.Context) error {
		node, err := n.lab.Client.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Reason == "KubeletReady" }) {
			return errors.New("kubelet has not reported the node ready")
		}
		return nil
	})
}
