//go:build cluster

package cluster_test

import (
	"context"
	"fmt"
	"net/netip"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/rand"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/stage"
)

const (
	shopNamespace = "shop"
	dbPort        = 5432
	dbHostPort    = 15432
	healthPort    = 8080
)

// shop is an application that runs before Picket comes and after it has gone.
// Under default-deny, web may reach db and the outside, and stranger nothing.
// Each has a pod on each node.
type shop struct {
	web, db, stranger []*lab.KubeletPod
	dbService         []netip.AddrPort
}

var theShop *shop

// openShop is for a cluster without Picket.
func openShop(t *testing.T) *shop {
	t.Helper()
	if theShop != nil {
		return theShop
	}
	ctx := t.Context()
	lab.Must(t, shared.SetNamespace(ctx, shopNamespace, nil))
	lab.Must(t, shared.Apply(ctx, shopObjects))
	s := new(shop)
	apps := map[string]*[]*lab.KubeletPod{"web": &s.web, "db": &s.db, "stranger": &s.stranger}
	for app := range apps {
		pod := podTemplate(app, app)
		if app == "db" {
			pod.Annotations = map[string]string{"kubernetes.io/ingress-bandwidth": "1G", "kubernetes.io/egress-bandwidth": "1G"}
			pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{Name: "sql", ContainerPort: dbPort, HostPort: dbHostPort}}
		}
		_, err := shared.Client.AppsV1().DaemonSets(shopNamespace).Create(ctx, &appsv1.DaemonSet{
			ObjectMeta: metav1.ObjectMeta{Name: app},
			Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: pod.Labels}, Template: pod},
		}, metav1.CreateOptions{})
		lab.Must(t, err)
	}
	for app, pods := range apps {
		*pods = readyPods(t, shopNamespace, "name="+app, len(shared.Nodes))
	}
	for _, db := range s.db {
		lab.Must(t, lab.Serve(db, lab.TCP, dbPort))
	}
	lab.Must(t, lab.Serve(shared.Outside, lab.TCP, 80))
	service, err := shared.Client.CoreV1().Services(shopNamespace).Get(ctx, "db", metav1.GetOptions{})
	lab.Must(t, err)
	for _, addr := range lab.Addrs(service.Spec.ClusterIPs...) {
		s.dbService = append(s.dbService, netip.AddrPortFrom(addr, dbPort))
	}
	theShop = s
	shared.MustExpect(t, s.probes(false)...)
	return s
}

const shopObjects = `
{apiVersion: v1, kind: Service, metadata: {namespace: shop, name: db}, spec: {
  selector: {app: db}, ipFamilyPolicy: RequireDualStack, ports: [{port: 5432}]}}
---
{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: shop, name: deny}, spec: {
  podSelector: {}, policyTypes: [Ingress, Egress]}}
---
{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: shop, name: db}, spec: {
  podSelector: {matchLabels: {app: db}},
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: sql}, {port: 5432, protocol: UDP}]}]}}
---
{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: shop, name: web}, spec: {
  podSelector: {matchLabels: {app: web}}, policyTypes: [Egress],
  egress: [{to: [{podSelector: {matchLabels: {app: db}}}, {ipBlock: {cidr: 198.51.100.0/24}}]}]}}
`

func podTemplate(name, app string) corev1.PodTemplateSpec {
	health := &corev1.Probe{
		ProbeHandler:  corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt(healthPort)}},
		PeriodSeconds: 1, TimeoutSeconds: 3,
	}
	return corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"name": name, "app": app}},
		Spec: corev1.PodSpec{Containers: []corev1.Container{{
			Name: "main", Image: lab.BusyboxImage, Command: []string{"httpd", "-f", "-p", fmt.Sprint(healthPort)}, ReadinessProbe: health,
		}}},
	}
}

func readyPods(t *testing.T, namespace, selector string, count int) []*lab.KubeletPod {
	t.Helper()
	pods, err := shared.ReadyPods(t.Context(), namespace, selector, count)
	lab.Must(t, err)
	return pods
}

// deploy makes a Deployment with one pod on a node, for the length of the test.
// It returns the pod's selector.
func deploy(t *testing.T, app string, node *lab.Node, initContainers ...corev1.Container) string {
	t.Helper()
	name := app + "-" + rand.String(5)
	pod := podTemplate(name, app)
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node.Name}
	pod.Spec.InitContainers = initContainers
	deployments := shared.Client.AppsV1().Deployments(shopNamespace)
	_, err := deployments.Create(t.Context(), &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       appsv1.DeploymentSpec{Selector: &metav1.LabelSelector{MatchLabels: pod.Labels}, Template: pod},
	}, metav1.CreateOptions{})
	lab.Must(t, err)
	t.Cleanup(func() { lab.Must(t, deployments.Delete(context.Background(), name, metav1.DeleteOptions{})) })
	return "name=" + name
}

// deployEverywhere returns a new, ready pod on each node.
func deployEverywhere(t *testing.T, app string) (pods []*lab.KubeletPod) {
	t.Helper()
	var selectors []string
	for _, node := range shared.Nodes {
		selectors = append(selectors, deploy(t, app, node))
	}
	for _, selector := range selectors {
		pods = append(pods, readyPods(t, shopNamespace, selector, 1)...)
	}
	return pods
}

// direct returns the paths from clients to each db, in both families and protocols.
func (s *shop) direct(clients []*lab.KubeletPod, want lab.Outcome) (probes []lab.Probe) {
	for _, client := range clients {
		for _, db := range s.db {
			for _, family := range lab.Families {
				for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP} {
					probes = append(probes, lab.Probe{From: client, To: db, Family: family, Protocol: protocol, Port: dbPort, Want: want})
				}
			}
		}
	}
	return probes
}

// paths adds the Service, the hostPort on the client's node, and the outside.
func (s *shop) paths(clients []*lab.KubeletPod, want lab.Outcome) []lab.Probe {
	probes := s.direct(clients, want)
	for i, client := range clients {
		for _, address := range s.dbService {
			probes = append(probes, lab.Probe{From: client, Via: address, Port: dbPort, Want: want})
		}
		probes = append(probes,
			lab.Probe{From: client, To: s.db[i], Via: netip.AddrPortFrom(client.Node.Addr(lab.IPv4), dbHostPort), Port: dbPort, Want: want},
			lab.Probe{From: client, To: shared.Outside, Port: 80, Want: want})
	}
	return probes
}

func (s *shop) allowed() []lab.Probe { return s.paths(s.web, lab.Answered) }

// probes returns what should hold with the policies enforced, or without.
func (s *shop) probes(enforced bool) []lab.Probe {
	probes := append(s.allowed(), s.paths(s.stranger, lab.Allowed(!enforced))...)
	// Only db's ingress rules stop this one.
	return append(probes, lab.Probe{From: shared.Outside, To: s.db[0], Port: dbPort, Want: lab.Allowed(!enforced)},
		lab.Probe{From: shared.Outside, To: s.db[1], Port: dbPort, Want: lab.Allowed(!enforced)})
}

func scene(t *testing.T) *stage.Scene { return (&stage.Scene{Lab: shared}).Within(t) }

func openFlows(t *testing.T, paths []lab.Probe) (flows []*lab.Flow) {
	t.Helper()
	for _, path := range paths {
		flows = append(flows, shared.MustOpenFlow(t, path))
	}
	return flows
}
