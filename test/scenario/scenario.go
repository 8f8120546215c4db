// Package scenario generates small, valid clusters and series of changes to
// them from a seed. Labels, ports and addresses come from a few values, so that
// policies overlap and verdicts are mixed.
//
// Objects and clusters are never modified once handed out, and must not be.
package scenario

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/test/reference"
)

// Node is a place for pods.
type Node struct {
	Name      string
	Addresses []netip.Addr
	// PodRanges has one range a family, each of 32 addresses or more.
	PodRanges []netip.Prefix
}

// Options says what a generator may use.
type Options struct {
	// Nodes and Outside (addresses beyond the cluster) default to three
	// dual-stack nodes and two addresses a family.
	Nodes   []Node
	Outside []netip.Addr
	// GuardRails adds ClusterNetworkPolicies and the namespace isolation annotation.
	GuardRails bool
	// Audit puts some policies in audit mode.
	Audit bool
	// Skew adds what only an API server of another version would have stored:
	// CIDRs with host bits set, and ClusterNetworkPolicy peers of unknown kinds.
	Skew bool
}

// Generator holds a cluster and changes it.
type Generator struct {
	options Options
	random  *rand.Rand
	cluster *reference.Cluster
	// queued is the rest of a change that takes several events.
	queued []Event
	serial int
}

// The size of a generated cluster.
const (
	podsPerNode     = 4
	initialPods     = 9
	initialPolicies = 4
	maxPolicies     = 8
)

var namespaceNames = []string{"shop", "shop-db", "vault"}

// New returns a generator whose cluster already has pods and policies.
func New(seed uint64, options Options) *Generator {
	if options.Nodes == nil {
		options.Nodes = defaultNodes()
	}
	if options.Outside == nil {
		for _, address := range []string{"198.51.100.7", "203.0.113.200", "2001:db8:1::7", "2001:db8:ffff::c8"} {
			options.Outside = append(options.Outside, netip.MustParseAddr(address))
		}
	}
	g := &Generator{options: options, random: rand.New(rand.NewPCG(seed, 0)), cluster: &reference.Cluster{}}
	create := func(object Object) { g.cluster = Apply(g.cluster, Event{New: object}) }
	for _, node := range options.Nodes {
		create(g.node(node))
	}
	for _, name := range namespaceNames {
		create(g.namespace(name))
	}
	for range initialPods {
		if event, ok := g.createPod(); ok {
			create(event.New)
		}
	}
	for range initialPolicies {
		create(g.policy(g.meta(pick(g, namespaceNames), "")))
		if options.GuardRails && g.chance(0.7) {
			create(g.clusterPolicy(g.meta("", "")))
		}
	}
	return g
}

func defaultNodes() []Node {
	var nodes []Node
	for i := 1; i <= 3; i++ {
		nodes = append(nodes, Node{
			Name:      fmt.Sprintf("node%d", i),
			Addresses: []netip.Addr{netip.MustParseAddr(fmt.Sprintf("192.0.2.%d", i)), netip.MustParseAddr(fmt.Sprintf("fd00:1::%d", i))},
			PodRanges: []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", i)), netip.MustParsePrefix(fmt.Sprintf("fd00:244:%d::/64", i))},
		})
	}
	return nodes
}

// Cluster returns the current state.
func (g *Generator) Cluster() *reference.Cluster { return g.cluster }

// Addresses returns every address that matters to the generator's policies:
// those that pods have or may get, the nodes' own, and the outside ones.
func (g *Generator) Addresses() []netip.Addr {
	var addresses []netip.Addr
	for _, node := range g.options.Nodes {
		addresses = append(addresses, node.Addresses...)
		for slot := range podsPerNode {
			addresses = append(addresses, node.podAddresses(slot)...)
		}
	}
	return append(addresses, g.options.Outside...)
}

// podAddresses counts from a range's 14th address, so that the slots lie on both sides of a /28 boundary.
func (n Node) podAddresses(slot int) []netip.Addr {
	var addresses []netip.Addr
	for _, podRange := range n.PodRanges {
		address := podRange.Masked().Addr()
		for range 14 + slot {
			address = address.Next()
		}
		addresses = append(addresses, address)
	}
	return addresses
}

// Target is a destination protocol and port.
type Target struct {
	Protocol corev1.Protocol
	Port     int32
}

// Ports are the numbers that pods declare and rules name. Ranges also reach beyond them.
var Ports = []int32{80, 81, 82}

var protocols = []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP}

// Targets returns ICMP, and each of ports with each protocol that has ports.
func Targets(ports ...int32) []Target {
	targets := []Target{{Protocol: reference.ICMP}}
	for _, protocol := range protocols {
		for _, port := range ports {
			targets = append(targets, Target{protocol, port})
		}
	}
	return targets
}

// meta identifies a new object. An empty name is replaced by an unused one,
// whose place in the alphabet says nothing about its age.
func (g *Generator) meta(namespace, name string) metav1.ObjectMeta {
	g.serial++
	if name == "" {
		name = fmt.Sprintf("%c-%d", 'a'+g.random.IntN(26), g.serial)
	}
	return metav1.ObjectMeta{
		Namespace:         namespace,
		Name:              name,
		UID:               types.UID(fmt.Sprintf("%08x-0000-4000-8000-%012x", g.random.Uint32(), g.serial)),
		Generation:        1,
		CreationTimestamp: g.now(),
	}
}

func (g *Generator) now() metav1.Time {
	return metav1.NewTime(time.Date(2026, 1, 1, 0, 0, g.serial, 0, time.UTC))
}

func (g *Generator) chance(probability float64) bool { return g.random.Float64() < probability }

func pick[T any](g *Generator, from []T) T { return from[g.random.IntN(len(from))] }

// several returns from least to most results of one. With none, it is nil or
// empty at random, as the API must treat the two alike.
func several[T any](g *Generator, least, most int, one func() T) []T {
	var list []T
	if g.chance(0.5) {
		list = []T{}
	}
	for range least + g.random.IntN(most-least+1) {
		list = append(list, one())
	}
	return list
}
