// Package model works out verdicts away from any node. Objects go through the
// controller's resolver and the agent's compiler, and the answers are read from
// the tables that come out.
package model

import (
	"cmp"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"sort"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/insight/inventory"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/pkg/selectorindex"
)

// Family is an IP version, as an index.
type Family int

// The families.
const (
	IPv4 Family = iota
	IPv6
)

// FamilyOf returns an address's family.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

func (f Family) String() string { return [...]string{"IPv4", "IPv6"}[f] }

// DefaultStandIns lie in the ranges that clusters most often give to pods.
var DefaultStandIns = [2]netip.Addr{netip.MustParseAddr("10.244.255.254"), netip.MustParseAddr("fd00:10:244::fffe")}

// Options tune a Model.
type Options struct {
	// StandIns are, by Family, the address that ipBlocks see for a pod that has
	// none yet. The zero value means DefaultStandIns.
	StandIns [2]netip.Addr
}

// Model is a cluster's pods under its policies. It is not safe for concurrent use.
type Model struct {
	*inventory.Inventory
	// Workloads are sorted by namespace, name and kind.
	Workloads []*Workload
	// Resolved holds every policy as agents get it, sorted by source.
	Resolved []*v1alpha1.Policy

	standIns  [2]netip.Addr
	resolver  *resolve.Resolver
	preview   *compiler.Preview
	workloads map[inventory.WorkloadKey]*Workload
	pods      map[*resolve.Pod]*Pod
	// labels holds every namespace that something is in.
	labels     map[string]labels.Set
	namespaces selectorindex.Labelled[string]
	held       map[*v1alpha1.Policy]bool
	subjects   map[string]*subject
	roles      map[Role]*Role
	err        error
}

// New resolves an inventory. Rules are compiled when they are first needed.
func New(inv *inventory.Inventory, options Options) (*Model, error) {
	m := &Model{
		Inventory: inv, resolver: resolve.New(), workloads: map[inventory.WorkloadKey]*Workload{},
		pods: make(map[*resolve.Pod]*Pod, len(inv.Pods)), labels: map[string]labels.Set{},
		held: map[*v1alpha1.Policy]bool{}, subjects: map[string]*subject{}, roles: map[Role]*Role{},
	}
	for family, addr := range options.StandIns {
		m.standIns[family] = cmp.Or(addr, DefaultStandIns[family])
	}
	m.addNamespace(dnsNamespace) // Every cluster has it.
	for name := range inv.Namespaces {
		m.addNamespace(name)
	}
	for _, node := range inv.Nodes {
		m.resolver.Apply(node)
	}
	for _, policy := range inv.Policies {
		m.resolver.Apply(policy)
	}
	for _, policy := range inv.ClusterPolicies {
		m.resolver.Apply(policy)
	}
	keys := m.resolver.PolicyKeys()
	m.addWorkloads()

	records := stream.Change{}
	for name, set := range m.labels {
		records["/"+name] = &v1alpha1.PolicyRecord{Spec: v1alpha1.RecordSpec{Type: v1alpha1.RecordNamespace, Namespace: name, NamespaceLabels: set}}
	}
	slices.SortFunc(keys, resolve.PolicyKey.Compare)
	for i, key := range keys {
		m.Resolved = append(m.Resolved, m.resolver.Policy(key))
		records[fmt.Sprint(i)] = &v1alpha1.PolicyRecord{Spec: v1alpha1.RecordSpec{Type: v1alpha1.RecordPolicy, Policy: m.Resolved[i]}}
	}
	var err error
	m.preview, err = compiler.NewPreview(records)
	return m, err
}

// addNamespace takes a namespace, which files need not define.
func (m *Model) addNamespace(name string) {
	if m.labels[name] != nil {
		return
	}
	object := m.Namespaces[name]
	if object == nil {
		object = &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}
	}
	m.resolver.Apply(object)
	m.labels[name], _ = m.resolver.NamespaceLabels(name)
	m.resolver.SetViews(name, m.labels[name])
	m.namespaces.Add(name, m.labels[name])
}

// Err says why the answers so far cannot be trusted, if so.
func (m *Model) Err() error { return m.err }

// NamespaceLabels returns a namespace's labels, or nil if there is no such namespace.
func (m *Model) NamespaceLabels(name string) labels.Set { return m.labels[name] }

// UndefinedNamespaces returns those that have pods and no object, if their
// labels could matter.
func (m *Model) UndefinedNamespaces() (names []string) {
	for _, w := range m.Workloads {
		if m.Namespaces[w.Namespace] == nil {
			names = append(names, w.Namespace)
		}
	}
	if len(names) == 0 || !slices.ContainsFunc(m.Resolved, func(policy *v1alpha1.Policy) bool {
		return policy.Subject.NamespaceSelector != nil || slices.ContainsFunc(slices.Concat(RulesOf(policy, table.Ingress), RulesOf(policy, table.Egress)), func(rule v1alpha1.Rule) bool {
			return slices.ContainsFunc(rule.Pods, func(peer v1alpha1.PodPeer) bool { return peer.NamespaceSelector != nil })
		})
	}) {
		return nil
	}
	return slices.Compact(names)
}

// NamespacesOf yields, in no order, the namespaces that a selection looks in.
func (m *Model) NamespacesOf(selection v1alpha1.PodSelection) iter.Seq[string] {
	if selection.Namespace == "" {
		return m.namespaces.Matching(Selector(selection.NamespaceSelector))
	}
	return func(yield func(string) bool) { _ = m.labels[selection.Namespace] != nil && yield(selection.Namespace) }
}

// Selector compiles a selector of a resolved policy, where nil matches everything.
func Selector(selector *metav1.LabelSelector) labels.Selector {
	if selector == nil {
		return labels.Everything()
	}
	compiled, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		return labels.Nothing()
	}
	return compiled
}

// hold has pods tagged with the peer sets of some policies. A single question
// needs few of them.
func (m *Model) hold(policies []*v1alpha1.Policy) {
	for _, policy := range policies {
		if !m.held[policy] {
			m.held[policy] = true
			m.resolver.Hold(policy)
		}
	}
}

// HoldAll prepares for questions about all pods.
func (m *Model) HoldAll() { m.hold(m.Resolved) }

// PodAt returns the pod that owns an address, or nil.
func (m *Model) PodAt(addr netip.Addr) *Pod { return m.pods[m.resolver.Owner(addr)] }

// Pod returns the live pod with a name, or nil.
func (m *Model) Pod(namespace, name string) *Pod {
	object := m.Pods[types.NamespacedName{Namespace: namespace, Name: name}]
	if object == nil {
		return nil
	}
	if w := m.workloads[m.Owner(object)]; w != nil {
		if at, found := slices.BinarySearchFunc(w.Pods, name, func(p *Pod, name string) int { return strings.Compare(p.Name, name) }); found {
			return w.Pods[at]
		}
	}
	return nil
}

// Workload returns the workload with a key, or nil.
func (m *Model) Workload(key inventory.WorkloadKey) *Workload { return m.workloads[key] }

// In returns a namespace's workloads.
func (m *Model) In(namespace string) []*Workload {
	from := sort.Search(len(m.Workloads), func(i int) bool { return m.Workloads[i].Namespace >= namespace })
	to := sort.Search(len(m.Workloads), func(i int) bool { return m.Workloads[i].Namespace > namespace })
	return m.Workloads[from:to]
}

// NodeAt returns the name of the node that has an address, or "".
func (m *Model) NodeAt(addr netip.Addr) string {
	for name, node := range m.Nodes {
		if slices.Contains(resolve.TrimNode(node).Addrs, addr) {
			return name
		}
	}
	for _, pod := range m.Pods {
		if slices.Contains(hostAddrs(pod), addr) {
			return pod.Spec.NodeName
		}
	}
	return ""
}

func hostAddrs(pod *corev1.Pod) (addrs []netip.Addr) {
	for _, host := range append(slices.Clip(pod.Status.HostIPs), corev1.HostIP{IP: pod.Status.HostIP}) {
		if addr, ok := podinfo.ParseAddr(host.IP); ok {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
