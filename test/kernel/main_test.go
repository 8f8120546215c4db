// Package kernel checks what depends on the kernel, with the real agent and CNI
// plugin on a routed and a bridged node. make test runs it on the machine's
// kernel. make test-kernel runs it on Debian's 6.12 under QEMU, with the further
// tests of the build tag qemu.
package kernel

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/test/lab"
)

// site is a node and its pods. Client, server and open have their name as the
// label app.
type site struct {
	*lab.Node
	client, server, open *lab.Pod
	// gateway is exempt from the source guard, and bare is unknown to Picket.
	gateway, bare *lab.Pod
}

var (
	cluster         *lab.Lab
	api             = newControlPlane()
	routed, bridged site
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

func needCluster(t *testing.T) {
	t.Helper()
	err := startCluster()
	lab.SkipIfNotRoot(t, err)
	if cluster != nil {
		cluster.ShowLogsOnFailure(t)
	}
	lab.Must(t, err)
}

var startCluster = sync.OnceValue(func() (err error) {
	ctx := context.Background()
	if cluster, err = lab.Start(ctx, lab.Options{Nodes: []lab.NodeOptions{{}, {Bridged: true}}, NoControlPlane: true}); err != nil {
		return err
	}
	if err := serveAPI(); err != nil {
		return err
	}
	for _, name := range []string{"shop", "vpn"} {
		api.apply(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}})
	}
	routed.Node, bridged.Node = cluster.Nodes[0], cluster.Nodes[1]
	var group errgroup.Group
	group.Go(func() error { return routed.start(ctx) })
	group.Go(func() error { return bridged.start(ctx) })
	return group.Wait()
})

func serveAPI() error {
	var listener net.Listener
	err := cluster.Control.Do(func() (err error) {
		listener, err = net.Listen("tcp", cluster.Control.Addr(lab.IPv4).String()+":0")
		return err
	})
	if err != nil {
		return err
	}
	go func() { _ = http.Serve(listener, api.handler()) }() // It ends with the tests.
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"lab": {Server: "http://" + listener.Addr().String()}},
		Contexts:       map[string]*clientcmdapi.Context{"lab": {Cluster: "lab"}},
		CurrentContext: "lab",
	}, cluster.Kubeconfig)
}

func (s *site) start(ctx context.Context) error {
	agent, err := s.StartAgent(lab.DaemonOptions{Flags: []string{"--source-guard-exempt=vpn:role=gateway"}})
	if err != nil {
		return err
	}
	// Every pod has the exemption's label, which a tenant is free to set.
	s.client, s.server, s.open = s.newPod("shop", "client"), s.newPod("shop", "server"), s.newPod("shop", "open")
	s.gateway = s.newPod("vpn", "gateway")
	if s.bare, err = s.startBare(ctx, lab.Families); err != nil {
		return err
	}
	if err := agent.WaitReady(ctx); err != nil {
		return err
	}
	for _, pod := range []*lab.Pod{s.client, s.server, s.open, s.gateway} {
		if err := pod.Start(ctx); err != nil {
			return err
		}
	}
	return nil
}

// startBare starts a pod that has no object, without picket-cni.
func (s *site) startBare(ctx context.Context, families []lab.Family) (*lab.Pod, error) {
	pod := s.NewPod(lab.PodSpec{Name: "bare", Families: families})
	sandbox, err := pod.NewSandbox()
	if err != nil {
		return nil, err
	}
	sandbox.Chain.Plugins = sandbox.Chain.Plugins[:1]
	return pod, pod.Start(ctx)
}

// newPod makes a pod's object. Given addresses, the pod will have only those.
func (s *site) newPod(namespace, app string, addresses ...netip.Addr) *lab.Pod {
	spec := lab.PodSpec{Namespace: namespace, Name: app + "-" + s.Name, Labels: map[string]string{"app": app, "role": "gateway"}, Addrs: addresses}
	for _, address := range addresses {
		spec.Families = append(spec.Families, lab.FamilyOf(address))
	}
	pod := s.NewPod(spec)
	pod.Object.UID = types.UID(pod.Name)
	api.apply(pod.Object)
	return pod
}

func onEachSite(t *testing.T, test func(*testing.T, *site)) {
	needCluster(t)
	t.Run("routed", func(t *testing.T) { test(t, &routed) })
	t.Run("bridged", func(t *testing.T) { test(t, &bridged) })
}

// enforce puts a NetworkPolicy in force in shop until the test ends. The probes
// are answered before and after that, and have their wanted outcomes meanwhile.
func enforce(t *testing.T, spec string, probes ...lab.Probe) {
	t.Helper()
	policy := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "policy"}}
	lab.Must(t, yaml.UnmarshalStrict([]byte("spec: {"+strings.ReplaceAll(spec, "\t", " ")+"}"), policy))
	var open []lab.Probe
	for _, probe := range probes {
		open = append(open, probe.Wanting(lab.Answered))
	}
	cluster.MustExpect(t, open...)
	t.Cleanup(func() {
		api.remove(policy)
		lab.Must(t, cluster.Expect(context.Background(), open...))
	})
	api.apply(policy)
	cluster.MustExpect(t, probes...)
}

// Under either of these policies, clients reach servers on port 80 alone.
const (
	port80         = "ports: [{port: 80}, {port: 80, protocol: UDP}, {port: 80, protocol: SCTP}]"
	serversIngress = "podSelector: {matchLabels: {app: server}}, ingress: [{from: [{podSelector: {matchLabels: {app: client}}}], " + port80 + "}]"
	clientsEgress  = "podSelector: {matchLabels: {app: client}}, policyTypes: [Egress], egress: [{to: [{podSelector: {matchLabels: {app: server}}}], " + port80 + "}]"
)

var directions = map[string]string{"ingress": serversIngress, "egress": clientsEgress}

// toServer returns probes of port 80, which is allowed, and 81, which is not.
func toServer(from, to *site, protocols ...lab.Protocol) (probes []lab.Probe) {
	for _, family := range lab.Families {
		for _, protocol := range protocols {
			for _, port := range []int{80, 81} {
				probes = append(probes, lab.Probe{From: from.client, To: to.server, Family: family, Protocol: protocol, Port: port, Want: lab.Allowed(port == 80)})
			}
		}
	}
	return probes
}

func everyPath(protocols ...lab.Protocol) (probes []lab.Probe) {
	for _, from := range []*site{&routed, &bridged} {
		for _, to := range []*site{&routed, &bridged} {
			probes = append(probes, toServer(from, to, protocols...)...)
		}
	}
	return probes
}
