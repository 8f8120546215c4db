package main

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

const (
	pairNamespace = "bench"
	servicePort   = 5000
	sitePods      = 20
	roleLabel     = "role"
)

var onlyIPv4 = []lab.Family{lab.IPv4}

// site is the Tenants cluster with an engine that enforces it on one real node.
// A second node has none.
type site struct {
	*cluster
	node, bare *lab.Node
	agent      *lab.Process
	// The policy lets the client, and some generated pods, reach the server.
	client, server *lab.Pod
	remotes        []*corev1.Pod
	policy         *networkingv1.NetworkPolicy
}

func role(name string) map[string]string { return map[string]string{roleLabel: name} }

// picketSite returns the site that runs Picket, and starts it the first time.
func (b *bench) picketSite(ctx context.Context) (_ *site, err error) {
	if b.site == nil {
		b.site, err = b.startSite(ctx, nil)
	}
	return b.site, err
}

func (b *bench) closeSite() {
	if b.site != nil {
		b.site.Close()
		b.site = nil
	}
}

// startSite starts a site with another engine, or with nil, Picket.
func (b *bench) startSite(ctx context.Context, other *peer) (*site, error) {
	load := workload.New(workload.Tenants, b.size, b.seed)
	load.AddNamespace(pairNamespace, nil)
	ports := slices.Concat(workload.Ports(lab.UDP, servicePort, servicePort), workload.Ports(lab.TCP, servicePort, servicePort))
	s := &site{remotes: load.AddApp(pairNamespace, "remote", 10, role("client")).Pods}
	s.policy = load.AddPolicy(pairNamespace, "server", workload.Select(roleLabel, "server")).
		From(ports, workload.Peer{PodSelector: workload.Select(roleLabel, "client")}).NetworkPolicy
	load.AddPolicy(pairNamespace, "client", workload.Select(roleLabel, "client")).
		To(ports, workload.Peer{PodSelector: workload.Select(roleLabel, "server")})

	var err error
	s.cluster, err = b.startCluster(ctx, load, lab.Options{Nodes: []lab.NodeOptions{{NoPicketCNI: other != nil}, {NoPicketCNI: true}}})
	if err != nil {
		return nil, err
	}
	s.node, s.bare = s.Nodes[0], s.Nodes[1]
	if err := b.populate(ctx, s, other); err != nil {
		defer s.Close()
		return nil, fmt.Errorf("%w\n%s", err, s.LogTails())
	}
	return s, nil
}

func (b *bench) populate(ctx context.Context, s *site, other *peer) (err error) {
	if other == nil {
		if _, err := s.StartController(b.daemonOptions()); err != nil {
			return err
		}
		if err := b.startAgent(ctx, s.node); err != nil {
			return err
		}
		s.agent = s.node.Agent.Process
	}
	if s.client, s.server, err = startPair(ctx, s.node); err != nil {
		return err
	}
	for i := 2; i < min(b.localPods, sitePods); i++ {
		if _, err := s.node.StartPod(ctx, s.tenantPod(fmt.Sprint("local-", i))); err != nil {
			return err
		}
	}
	if other != nil {
		s.agent, err = s.node.Start("peer-agent", "env", other.arguments("NODE_NAME="+s.node.Name)...)
	}
	return err
}

func (b *bench) startAgent(ctx context.Context, node *lab.Node) error {
	agent, err := node.StartAgent(b.daemonOptions())
	if err != nil {
		return err
	}
	return agent.WaitReady(ctx)
}

func startPair(ctx context.Context, node *lab.Node) (client, server *lab.Pod, err error) {
	start := func(name string) (*lab.Pod, error) {
		return node.StartPod(ctx, lab.PodSpec{Namespace: pairNamespace, Name: name + "-on-" + node.Name, Labels: role(name), Families: onlyIPv4})
	}
	if client, err = start("client"); err != nil {
		return nil, nil, err
	}
	server, err = start("server")
	return client, server, err
}

// tenantPod describes a real pod of any app.
func (c *cluster) tenantPod(name string) lab.PodSpec {
	return specOf(c.load.NewPod(c.anyApp()), name)
}

func specOf(pod *corev1.Pod, name string) lab.PodSpec {
	return lab.PodSpec{Namespace: pod.Namespace, Name: name, Labels: pod.Labels, Families: onlyIPv4, Edit: func(real *corev1.Pod) {
		node := real.Spec.NodeName
		real.Spec = pod.Spec
		real.Spec.NodeName = node
	}}
}

// keepConntrack turns connection tracking on, as kube-proxy does on a real node.
const keepConntrack = "add table ip tracking; add chain ip tracking unused; add rule ip tracking unused ct state new"
