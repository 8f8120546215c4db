// Package workload generates whole clusters of a given shape and size, for
// benchmarks and for tests that need one of a realistic size.
//
//	cluster := workload.New(workload.Tenants, workload.Standard, 1)
//	records := publish.Snapshot(cluster.Objects()) // in memory
//	err := cluster.Load(ctx, l)                    // or into a lab's API server
package workload

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Shape says how pods are laid out and which policies there are.
type Shape string

const (
	// Tenants gives each namespace a default denial, rules for DNS, monitoring,
	// ingress and its own pods, and one rule between two apps for each app.
	Tenants Shape = "tenants"
	// Wide gives every other namespace one policy, which admits every pod of
	// the namespaces labelled env=prod.
	Wide Shape = "wide"
	// Huge is Tenants with all apps in one namespace.
	Huge Shape = "huge"
	// Unique is Tenants with labels that no two pods share, and for each app a
	// policy that picks single pods by them.
	Unique Shape = "unique"
	// Unindexed is Tenants with one more policy in each namespace, whose peers
	// are chosen by negations alone, across the cluster.
	Unindexed Shape = "unindexed"
	// Blocks is Tenants with 50 ipBlocks in each namespace.
	Blocks Shape = "blocks"
)

// Shapes lists every shape.
var Shapes = []Shape{Tenants, Wide, Huge, Unique, Unindexed, Blocks}

// Size is the size of a cluster. Each number is at least 1.
type Size struct {
	// Each of the Namespaces has Apps of Replicas pods.
	Namespaces, Apps, Replicas int
	Nodes                      int
}

// Standard has 5,022 pods, and 1,000 policies as Tenants.
var Standard = Size{Namespaces: 100, Apps: 5, Replicas: 10, Nodes: 100}

// The namespaces that every cluster has besides its tenants'.
const (
	System     = "kube-system"
	Monitoring = "monitoring"
	Ingress    = "ingress"
)

// PurposeLabel is what policies select Monitoring and Ingress by.
const PurposeLabel = "purpose"

// AppPort is the port that apps serve on, under the name "http".
const AppPort = 8080

// PodRange holds the pods' addresses. It is apart from the lab's own ranges.
var PodRange = netip.MustParsePrefix("10.128.0.0/9")

// Cluster holds objects as an API server would, with UIDs and statuses. Pods of
// one app share parts of their specs, so copy one before changing it.
type Cluster struct {
	Nodes      []*corev1.Node
	Namespaces []*corev1.Namespace
	Services   []*corev1.Service
	Pods       []*corev1.Pod
	Policies   []*networkingv1.NetworkPolicy
	// Apps are the tenants' apps. Scraper is the one in Monitoring.
	Apps    []*App
	Scraper *App

	shape       Shape
	random      *rand.Rand
	lastAddr    netip.Addr
	lastService netip.Addr
}

// New generates a cluster. The same arguments give the same objects.
func New(shape Shape, size Size, seed uint64) *Cluster {
	c := Empty(size.Nodes, seed)
	c.shape = shape
	if shape == Huge {
		size.Namespaces, size.Apps = 1, size.Namespaces*size.Apps
	}
	c.AddNamespace(System, nil)
	for _, name := range []string{Monitoring, Ingress} {
		c.AddNamespace(name, map[string]string{PurposeLabel: name})
	}
	c.addService(c.AddApp(System, "kube-dns", 2, nil))
	c.Scraper = c.AddApp(Monitoring, "prometheus", 10, nil)
	c.AddApp(Ingress, "gateway", 10, nil)
	for i := range size.Namespaces {
		name := fmt.Sprintf("tenant-%d", i)
		c.AddNamespace(name, map[string]string{"env": [...]string{"prod", "dev"}[i%2], "team": name})
		apps := make([]*App, size.Apps)
		for j := range apps {
			apps[j] = c.AddApp(name, fmt.Sprint("app-", j), size.Replicas, map[string]string{"team": name})
			c.addService(apps[j])
		}
		c.Apps = append(c.Apps, apps...)
		c.addPolicies(i, apps)
	}
	return c
}

// Empty returns a cluster of nodes alone, named worker-0, worker-1 and so on.
func Empty(nodes int, seed uint64) *Cluster {
	c := &Cluster{random: rand.New(rand.NewPCG(seed, 0)), lastAddr: PodRange.Addr(), lastService: netip.MustParseAddr("10.96.1.0")}
	addr := netip.MustParseAddr("172.20.0.0")
	for i := range nodes {
		addr = addr.Next()
		node := &corev1.Node{ObjectMeta: c.meta("", fmt.Sprint("worker-", i))}
		node.Labels = map[string]string{corev1.LabelHostname: node.Name, corev1.LabelTopologyZone: fmt.Sprint("zone-", i%3)}
		node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: addr.String()}}
		c.Nodes = append(c.Nodes, node)
	}
	return c
}

// Objects returns everything in the cluster.
func (c *Cluster) Objects() []runtime.Object {
	return appendAll(appendAll(appendAll(appendAll(appendAll(nil, c.Nodes), c.Namespaces), c.Services), c.Pods), c.Policies)
}

func appendAll[T runtime.Object](all []runtime.Object, objects []T) []runtime.Object {
	for _, object := range objects {
		all = append(all, object)
	}
	return all
}

var created = metav1.NewTime(time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC))

func (c *Cluster) uid() types.UID {
	a, b := c.random.Uint64(), c.random.Uint64()
	return types.UID(fmt.Sprintf("%08x-%04x-%04x-%04x-%012x", a>>32, a>>16&0xffff, a&0xffff, b>>48, b&(1<<48-1)))
}

func (c *Cluster) meta(namespace, name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: namespace, Name: name, UID: c.uid(), Generation: 1, CreationTimestamp: created}
}

// AddNamespace adds a namespace, and takes the labels over.
func (c *Cluster) AddNamespace(name string, labels map[string]string) {
	if labels == nil {
		labels = map[string]string{}
	}
	labels[corev1.LabelMetadataName] = name
	namespace := &corev1.Namespace{ObjectMeta: c.meta("", name), Status: corev1.NamespaceStatus{Phase: corev1.NamespaceActive}}
	namespace.Labels, namespace.Spec.Finalizers = labels, []corev1.FinalizerName{corev1.FinalizerKubernetes}
	c.Namespaces = append(c.Namespaces, namespace)
}

func (c *Cluster) addService(app *App) {
	c.lastService = c.lastService.Next()
	service := &corev1.Service{ObjectMeta: c.meta(app.Namespace, app.Name), Spec: corev1.ServiceSpec{
		Type: corev1.ServiceTypeClusterIP, Selector: map[string]string{"app": app.Name},
		ClusterIP: c.lastService.String(), ClusterIPs: []string{c.lastService.String()},
	}}
	for _, port := range app.spec.Containers[0].Ports {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{
			Name: port.Name, Protocol: port.Protocol, Port: port.ContainerPort, TargetPort: intstr.FromInt32(port.ContainerPort),
		})
	}
	c.Services = append(c.Services, service)
}
