// Package e2e checks verdicts with real packets, on one three-node cluster that
// its tests take turns to use.
package e2e

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"picket.dev/picket/test/lab"
)

var (
	cluster *lab.Lab
	// sentinels are one pod a node, for scene.settle.
	sentinels []*lab.Pod
)

func TestMain(m *testing.M) {
	status := m.Run()
	if cluster != nil {
		if err := cluster.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			status = 1
		}
	}
	os.Exit(status)
}

var startCluster = sync.OnceValue(func() (err error) {
	ctx := context.Background()
	cluster, err = lab.Start(ctx, lab.Options{
		Nodes: []lab.NodeOptions{
			{KubeProxy: lab.IPTables},
			{KubeProxy: lab.NFTables, Bridged: true},
			{KubeProxy: lab.NFTables},
		},
		Picket:            true,
		ControllerManager: true,
		// Objects from before that validation still hold such CIDRs.
		APIServerFlags: []string{"--feature-gates=StrictIPCIDRValidation=false"},
	})
	if err != nil {
		return err
	}
	for _, node := range cluster.Nodes {
		pod, err := node.StartPod(ctx, lab.PodSpec{Namespace: "sentinel", Name: node.Name, Addrs: podAddrs(node, 250)})
		if err != nil {
			return err
		}
		sentinels = append(sentinels, pod)
	}
	// Picket is already running, and has to notice the CRD.
	module, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/network-policy-api").Output()
	if err != nil {
		return fmt.Errorf("find the ClusterNetworkPolicy CRD: %w", err)
	}
	return cluster.InstallCRD(ctx, filepath.Join(strings.TrimSpace(string(module)),
		"config/crd/experimental/policy.networking.k8s.io_clusternetworkpolicies.yaml"))
})

func needCluster(t *testing.T) {
	t.Helper()
	err := startCluster()
	if errors.Is(err, lab.ErrNotRoot) && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	lab.Must(t, err)
	cluster.ShowLogsOnFailure(t)
}

// podAddrs returns the addresses with this host number in a node's pod ranges.
func podAddrs(node *lab.Node, host byte) []netip.Addr {
	var addrs []netip.Addr
	for _, family := range lab.Families {
		bytes := node.PodCIDR(family).Addr().AsSlice()
		bytes[len(bytes)-1] = host
		addr, _ := netip.AddrFromSlice(bytes)
		addrs = append(addrs, addr)
	}
	return addrs
}

func nodeNamed(name string) *lab.Node {
	for _, node := range cluster.Nodes {
		if node.Name == name {
			return node
		}
	}
	return nil
}

// describe names a node by what sets it apart.
func describe(node *lab.Node) string {
	return map[bool]string{false: "routed", true: "bridged"}[node.Options.Bridged] + " with " + string(node.Options.KubeProxy)
}
