package compiler

import (
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// heap is a Memory that no program reads.
type heap struct{}

func (heap) Replace(words int, fill func([]uint64)) error {
	fill(make([]uint64, words))
	return nil
}

// The tests take turns with one set of programs, which is attached to nothing.
var loadKernel = sync.OnceValues(datapath.Load)

// node is a compiler under test.
type node struct {
	testing.TB
	*Compiler
	kernel *datapath.Datapath
}

// newNode knows the namespaces shop and vault, and runs web at 10.0.1.1 in the
// first and safe at 10.0.1.2 in the second.
func newNode(tb testing.TB, memory Memory, options Options) *node {
	n := &node{TB: tb, Compiler: New(memory, options)}
	n.labels("shop", "team=red")
	n.labels("vault", "team=blue")
	n.SetLocal("web", localPod("shop", "web", "10.0.1.1"))
	n.SetLocal("safe", localPod("vault", "safe", "10.0.1.2"))
	n.batch("shop.here", "web=10.0.1.1")
	n.batch("vault.here", "safe=10.0.1.2")
	n.commit()
	return n
}

// newKernelNode is newNode for a test that asks for verdicts.
func newKernelNode(tb testing.TB, options Options) *node {
	if os.Geteuid() != 0 && os.Getenv("CI") != "true" {
		tb.Skip("loading BPF programs needs root")
	}
	kernel, err := loadKernel()
	if err != nil {
		tb.Fatal(err)
	}
	n := newNode(tb, kernel, options)
	n.kernel = kernel
	return n
}

func localPod(namespace, name, address string) Local {
	return Local{
		Namespace: namespace, Name: name, ID: v1alpha1.PodID(name), Labels: labels.Set{"app": name},
		Addresses: []netip.Addr{netip.MustParseAddr(address)}, Started: true,
	}
}

func (n *node) must(err error) {
	n.Helper()
	if err != nil {
		n.Fatal(err)
	}
}

func (n *node) put(name string, spec v1alpha1.RecordSpec) {
	n.Helper()
	n.must(n.Apply(stream.Change{name: {Spec: spec}}))
}

func (n *node) remove(name string) { n.must(n.Apply(stream.Change{name: nil})) }

func (n *node) commit() Result {
	n.Helper()
	result, err := n.Commit()
	n.must(err)
	return result
}

// settle commits as if other nodes learnt of everything at once.
func (n *node) settle() {
	n.Helper()
	if result := n.commit(); result.Settle != nil {
		result.Settle()
		n.commit()
	}
}

func (n *node) labels(namespace, text string) {
	set, err := labels.ConvertSelectorToLabelsMap(text)
	n.must(err)
	n.put("ns."+namespace, v1alpha1.RecordSpec{Type: v1alpha1.RecordNamespace, Namespace: namespace, NamespaceLabels: set})
}

// batch writes the batch "namespace.suffix", of pods given as "name=address[,set...]".
func (n *node) batch(name string, pods ...string) {
	spec := v1alpha1.RecordSpec{Type: v1alpha1.RecordEndpoints}
	spec.Namespace, _, _ = strings.Cut(name, ".")
	for _, pod := range pods {
		name, rest, _ := strings.Cut(pod, "=")
		fields := strings.Split(rest, ",")
		group := v1alpha1.EndpointGroup{Pods: []v1alpha1.Endpoint{{Name: name, ID: v1alpha1.PodID(name), IPs: fields[:1]}}}
		for _, set := range fields[1:] {
			group.Sets = append(group.Sets, v1alpha1.SetID(set))
		}
		spec.Endpoints = append(spec.Endpoints, group)
	}
	n.put(name, spec)
}

// parse reads the fields of the policy "namespace/name", or of the Admin-tier policy "name".
func (n *node) parse(key, fields string) v1alpha1.RecordSpec {
	n.Helper()
	policy := &v1alpha1.Policy{Source: v1alpha1.Source{Name: key}, Tier: v1alpha1.TierAdmin}
	if namespace, _, namespaced := strings.Cut(key, "/"); namespaced {
		policy.Tier, policy.Subject.Namespace = v1alpha1.TierNamespace, namespace
	}
	n.must(yaml.UnmarshalStrict([]byte("{"+fields+"}"), policy))
	return v1alpha1.RecordSpec{Type: v1alpha1.RecordPolicy, Policy: policy}
}

func (n *node) policy(key, fields string) {
	n.Helper()
	n.put(key, n.parse(key, fields))
}

// ingress returns the fields of a policy with these ingress rules.
func ingress(rules ...string) string {
	return "ingress: {rules: [{" + strings.Join(rules, "}, {") + "}]}"
}

const (
	acceptHTTP   = "action: Accept, allPeers: true, ports: [{protocol: TCP, first: 80, last: 80}]"
	acceptFriend = "action: Accept, allPorts: true, pods: [{podSelector: {}, set: friend}]"
	denySuspect  = "action: Deny, allPorts: true, pods: [{podSelector: {}, set: suspect}]"
)

// verdict judges a flow "from to [port]", which is TCP to port 80 by default and
// has no ports at port 0.
func (n *node) verdict(flow string) datapath.Verdict {
	n.Helper()
	words := append(strings.Fields(flow), "80")
	port, err := strconv.ParseUint(words[2], 10, 16)
	n.must(err)
	connection := datapath.Connection{Client: netip.MustParseAddr(words[0]), Server: netip.MustParseAddr(words[1])}
	if port != 0 {
		connection.Service = table.ServiceOf(corev1.ProtocolTCP, uint16(port))
	}
	verdict, err := n.kernel.Judge(connection)
	n.must(err)
	return verdict
}

func (n *node) expect(allowed bool, flows ...string) {
	n.Helper()
	for _, flow := range flows {
		if n.verdict(flow).Allowed() != allowed {
			n.Errorf("%s is allowed: %t", flow, !allowed)
		}
	}
}

func (n *node) allows(flows ...string) { n.Helper(); n.expect(true, flows...) }

func (n *node) denies(flows ...string) { n.Helper(); n.expect(false, flows...) }

func (n *node) faulty() string {
	var names []string
	for _, fault := range n.Faults() {
		names = append(names, fault.Source.Name)
	}
	return strings.Join(names, " ")
}
