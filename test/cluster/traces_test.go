//go:build cluster

package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/metadata"

	"picket.dev/picket/test/lab"
)

// tracesOn lists what a node has of Picket, by kind.
func tracesOn(ctx context.Context, node *lab.Node) (map[string]string, error) {
	traces := map[string]string{}
	for kind, pattern := range map[string]string{
		"pin": "/sys/fs/bpf/picket*", "state": "/run/picket/*", "binary": lab.CNIBinDir + "/*picket*",
		"CNI file": filepath.Dir(lab.ConflistPath) + "/*picket*",
	} {
		if paths, _ := filepath.Glob(node.Path(pattern)); len(paths) > 0 {
			traces[kind] = paths[0]
		}
	}
	conflist, readErr := os.ReadFile(node.Path(lab.ConflistPath))
	tables, nftErr := node.Run(ctx, "nft", "list", "tables")
	for kind, text := range map[string]string{"CNI entry": string(conflist), "nftables table": tables} {
		if strings.Contains(text, "picket") {
			traces[kind] = text
		}
	}
	return traces, errors.Join(readErr, nftErr, node.Do(func() error {
		devices, err := netlink.LinkList()
		for _, device := range devices {
			attached, err := link.QueryPrograms(link.QueryOptions{Target: device.Attrs().Index, Attach: ebpf.AttachTCXIngress})
			if err != nil {
				return err
			}
			if len(attached.Programs) > 0 {
				traces["link"] = device.Attrs().Name
			}
		}
		return err
	}))
}

// wantOnNodes shows that tracesOn can see what it looks for.
func wantOnNodes(t *testing.T) {
	t.Helper()
	for _, node := range shared.Nodes {
		traces, err := tracesOn(t.Context(), node)
		lab.Must(t, err)
		for _, kind := range []string{"pin", "state", "binary", "CNI entry", "nftables table", "link"} {
			if traces[kind] == "" {
				t.Errorf("%s has no %s of Picket's", node, kind)
			}
		}
	}
}

// tracesInAPI fails on any object, of any kind but Event, that Picket has named,
// labelled or put a finalizer on.
func tracesInAPI(ctx context.Context) error {
	lists, err := shared.Client.Discovery().ServerPreferredResources()
	if err != nil {
		return err
	}
	resources, err := discovery.GroupVersionResources(discovery.FilteredBy(discovery.SupportsAllVerbs{Verbs: []string{"list"}}, lists))
	if err != nil {
		return err
	}
	client := metadata.NewForConfigOrDie(shared.Config)
	for resource := range resources {
		if resource.Resource == "events" || resource.Resource == "componentstatuses" {
			continue
		}
		list, err := client.Resource(resource).List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		for _, o := range list.Items {
			if text := fmt.Sprint(resource, " ", o.Name, o.Labels, o.Finalizers); strings.Contains(text, "picket") {
				return fmt.Errorf("left in the API: %s", text)
			}
		}
	}
	return nil
}

func noTraces(ctx context.Context) error {
	for _, node := range shared.Nodes {
		if traces, err := tracesOn(ctx, node); err != nil || len(traces) > 0 {
			return errors.Join(err, fmt.Errorf("left on %s: %v", node, traces))
		}
	}
	return tracesInAPI(ctx)
}

// wantGone waits until nothing of Picket is left, and shows that the verdicts
// have gone too and that pods start.
func (s *shop) wantGone(t *testing.T) {
	t.Helper()
	lab.Must(t, lab.Eventually(t.Context(), noTraces))
	shared.MustCheck(t, s.probes(false)...)
	shared.MustExpect(t, s.direct(deployEverywhere(t, "stranger"), lab.Answered)...)
}

func conflists(t *testing.T) (all string) {
	t.Helper()
	for _, node := range shared.Nodes {
		data, err := os.ReadFile(node.Path(lab.ConflistPath))
		lab.Must(t, err)
		all += string(data) + "\n"
	}
	return all
}
