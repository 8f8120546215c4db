//go:build cluster

package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/lab/tools"
)

// TestChart installs with Helm, in another namespace, with monitoring, and with
// the pods' traffic between nodes inside VXLAN.
func TestChart(t *testing.T) {
	const namespace = "network"
	l := bare(t)
	s := openShop(t)
	helm := func(t *testing.T, args ...string) {
		program, err := tools.Helm(context.Background(), os.Stderr)
		lab.Must(t, err)
		_, err = l.Control.Run(context.Background(), program, append(args, "--namespace="+namespace)...)
		lab.Must(t, err)
	}
	t.Cleanup(func() { helm(t, "uninstall", "picket", "--ignore-not-found", "--wait") })
	carried := overlay(t)
	l.MustExpect(t, s.probes(false)...)
	for _, kind := range []string{"PodMonitor", "PrometheusRule"} {
		lab.Must(t, l.Apply(t.Context(), fmt.Sprintf(standInCRD, kind, strings.ToLower(kind))))
	}

	step(t, "policies hold across the overlay", func(t *testing.T) {
		helm(t, "install", "picket", released("manifests/chart"), "--create-namespace", "--set=monitoring.enabled=true")
		readyPods(t, namespace, agents, 2)
		before := carried()
		l.MustCheck(t, s.probes(true)...)
		if carried() == before {
			t.Error("the overlay carried nothing")
		}
		s.testNewPods(t)
		wantHealthyDaemons(t, namespace)
		wantText(t, kubectl(t, "picket", "status", "-n", namespace), "2 controllers ready")
	})
	step(t, "the plugin leaves a release to Helm", func(t *testing.T) {
		wantText(t, kubectlExiting(t, 2, "picket", "install"), "add --namespace "+namespace)
		wantText(t, kubectlExiting(t, 2, "picket", "uninstall", "-n", namespace), "helm uninstall")
	})
	step(t, "alerts, dashboard and docs name the metrics that are served", func(t *testing.T) { testMetricNames(t, namespace) })
	step(t, "helm uninstall leaves nothing", func(t *testing.T) {
		helm(t, "uninstall", "picket")
		s.wantGone(t)
	})
}

// standInCRD takes the place of one of the Prometheus operator's.
const standInCRD = `{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: %[2]ss.monitoring.coreos.com},
  spec: {group: monitoring.coreos.com, scope: Namespaced, names: {kind: %[1]s, plural: %[2]ss}, versions: [
    {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`

func testMetricNames(t *testing.T, namespace string) {
	var served string
	for _, pod := range readyPods(t, namespace, "app.kubernetes.io/name=picket", 4) {
		address := netip.AddrPortFrom(pod.Addr(lab.IPv4), uint16(pod.Object.Spec.Containers[0].Ports[0].ContainerPort))
		text, err := shared.Control.Get(t.Context(), fmt.Sprintf("http://%s/metrics", address))
		lab.Must(t, err)
		served += text
	}
	used := kubectl(t, "get", "prometheusrule/picket", "configmap/picket", "-n", namespace, "-o=json")
	wantText(t, used, "PicketNoLeader", "Propagation delay")
	for _, name := range regexp.MustCompile(`picket_(agent|controller)_\w+`).FindAllString(used, -1) {
		if !regexp.MustCompile(`(?m)^` + name + `[ {]`).MatchString(served) {
			t.Errorf("no daemon serves %s", name)
		}
	}
	documented, err := os.ReadFile(shared.Path("docs/metrics.md"))
	lab.Must(t, err)
	for _, match := range regexp.MustCompile(`(?m)^# TYPE picket_(?:agent|controller)_(\w+)`).FindAllStringSubmatch(served, -1) {
		if !strings.Contains(string(documented), "`"+match[1]) {
			t.Errorf("docs/metrics.md lacks %s", match[0])
		}
	}
}

// overlay routes each node's pods through a VXLAN device, as Flannel does, until
// the test ends. It returns a count of the packets that the first node has sent there.
func overlay(t *testing.T) (carried func() uint64) {
	const device = "vxlan0"
	end := func(i int, f lab.Family) netip.Addr {
		return netip.MustParseAddr(fmt.Sprintf([...]string{"172.31.0.%d", "fd00:31::%d"}[f], i+1))
	}
	for i, node := range shared.Nodes {
		other := shared.Nodes[1-i]
		route := func(f lab.Family, via netip.Addr) error {
			pods, _ := netlink.ParseIPNet(other.PodCIDR(f).String())
			return netlink.RouteReplace(&netlink.Route{Dst: pods, Gw: via.AsSlice()})
		}
		vxlan := &netlink.Vxlan{LinkAttrs: netlink.NewLinkAttrs(), VxlanId: 1, Port: 8472, Learning: true,
			SrcAddr: node.Addr(lab.IPv4).AsSlice(), Group: other.Addr(lab.IPv4).AsSlice()}
		vxlan.Name, vxlan.Flags = device, net.FlagUp
		lab.Must(t, node.Do(func() error {
			err := netlink.LinkAdd(vxlan)
			for _, f := range lab.Families {
				addr, _ := netlink.ParseAddr(netip.PrefixFrom(end(i, f), [...]int{24, 64}[f]).String())
				addr.Flags = unix.IFA_F_NODAD
				err = errors.Join(err, netlink.AddrAdd(vxlan, addr), route(f, end(1-i, f)))
			}
			return err
		}))
		t.Cleanup(func() {
			lab.Must(t, node.Do(func() error {
				return errors.Join(route(lab.IPv4, other.Addr(lab.IPv4)), route(lab.IPv6, other.Addr(lab.IPv6)), netlink.LinkDel(vxlan))
			}))
		})
	}
	return func() (packets uint64) {
		lab.Must(t, shared.Nodes[0].Do(func() error {
			vxlan, err := netlink.LinkByName(device)
			if err == nil {
				packets = vxlan.Attrs().Statistics.TxPackets
			}
			return err
		}))
		return packets
	}
}
