// Package suggest writes the NetworkPolicies that allow some recorded flows and
// no more.
package suggest

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/portset"
	"picket.dev/picket/pkg/printable"
)

// Annotation marks the policies that this package wrote, whose rules a later
// suggestion keeps: what they allow no longer shows in audit findings.
const Annotation = "picket.dev/suggested"

// firstEphemeralPort is where Linux starts to pick clients' ports.
const firstEphemeralPort = 32768

// party is a workload, or else an address.
type party struct {
	workload *model.Workload
	addr     netip.Addr
}

func (p party) String() string {
	if p.workload != nil {
		return p.workload.String()
	}
	return p.addr.String()
}

// needs holds the ports that a workload uses with each peer, by direction.
type needs [2]map[party]sets.Set[table.Service]

// Suggester gathers a namespace's flows.
type Suggester struct {
	model     *model.Model
	namespace string
	// IncludeDenied also allows what was dropped.
	IncludeDenied bool
	// Used counts the records that added to the policies, and Denied those of
	// drops that did not.
	Used, Denied int

	needs     map[*model.Workload]*needs
	selectors map[*model.Workload]*metav1.LabelSelector
	warnings  sets.Set[string]
	leftOut   uint64
	// watched says, by direction, whether the records would show its flows.
	watched [2]bool
}

// New returns a Suggester that finds pods' labels in a model.
func New(m *model.Model, namespace string) *Suggester {
	return &Suggester{
		model: m, namespace: namespace, needs: map[*model.Workload]*needs{},
		selectors: map[*model.Workload]*metav1.LabelSelector{}, warnings: sets.New[string](),
	}
}

func (s *Suggester) warn(format string, args ...any) { s.warnings.Insert(fmt.Sprintf(format, args...)) }

// Add takes a record, of any namespace.
func (s *Suggester) Add(record flowlog.Record) {
	if s.leftOut += record.LeftOut; record.Flow == nil {
		return
	}
	record.Flow = new(*record.Flow)
	s.name(&record.Source, record.Time)
	s.name(&record.Destination, record.Time)
	if record.Source.Namespace != s.namespace && record.Destination.Namespace != s.namespace {
		return
	}
	for direction, subject := range [...]flowlog.End{table.Ingress: record.Destination, table.Egress: record.Source} {
		s.watched[direction] = s.watched[direction] || subject.Namespace == s.namespace && record.Direction == table.Direction(direction).String()
	}
	if record.Verdict == flowlog.Denied && !s.IncludeDenied {
		s.Denied++
		return
	}
	client, clientKnown := s.party(record.Source)
	server, serverKnown := s.party(record.Destination)
	if !clientKnown || !serverKnown {
		return
	}
	protocol, port := corev1.Protocol(record.Protocol), record.Destination.Port
	service := table.ServiceOf(protocol, port)
	switch {
	case service == 0 || port == 0:
		s.warn("%s from %s to %s is left out: only a rule that opens every port would allow it", printable.Text(record.Protocol), client, server)
		return
	// A stray packet of a connection that conntrack does not know looks like a new one.
	case port >= firstEphemeralPort && record.Source.Port != 0 && record.Source.Port < firstEphemeralPort && declares(client, record.Source.Port) && !declares(server, port):
		s.warn("packets from port %d of %s to %s are left out: they look like replies", record.Source.Port, client, server)
		return
	}
	s.Used++
	s.need(client, table.Egress, server, service)
	s.need(server, table.Ingress, client, service)
}

// declares reports whether a party may serve on a port, as far as its spec tells.
func declares(p party, number uint16) bool {
	if p.workload == nil {
		return number < 1024
	}
	return slices.ContainsFunc(p.workload.Pods[0].Object.Spec.Containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Ports, func(port corev1.ContainerPort) bool { return port.ContainerPort == int32(number) })
	})
}

func (s *Suggester) need(subject party, direction table.Direction, peer party, service table.Service) {
	if subject.workload == nil || subject.workload.Namespace != s.namespace {
		return
	}
	if s.needs[subject.workload] == nil {
		s.needs[subject.workload] = &needs{{}, {}}
	}
	peers := s.needs[subject.workload][direction]
	if peers[peer] == nil {
		peers[peer] = sets.New[table.Service]()
	}
	// A resolver asks again over TCP when an answer is long, which a short recording misses.
	if peers[peer].Insert(service); service == table.ServiceOf(corev1.ProtocolUDP, 53) {
		peers[peer].Insert(table.ServiceOf(corev1.ProtocolTCP, 53))
	}
}

// name fills in a pod that the node had not heard of yet.
func (s *Suggester) name(end *flowlog.End, when time.Time) {
	if pod := s.model.PodAt(end.IP); end.Pod == "" && pod != nil && !pod.Object.CreationTimestamp.After(when) {
		end.Namespace, end.Pod = pod.Workload.Namespace, pod.Name
	}
}

func (s *Suggester) party(end flowlog.End) (party, bool) {
	if end.Pod == "" {
		return party{addr: end.IP.Unmap().WithZone("")}, end.IP.IsValid()
	}
	if pod := s.model.Pod(end.Namespace, end.Pod); pod != nil {
		return party{workload: pod.Workload}, true
	}
	if w := s.formerOwner(end); w != nil {
		return party{workload: w}, true
	}
	s.warn("the flows of %s are left out: the pod is gone, and no workload fits its name", end)
	return party{}, false
}

// suffixes is how many parts a controller adds to a workload's name to make a pod's.
var suffixes = map[string]int{"Deployment": 2, "Rollout": 2, "CronJob": 2, "StatefulSet": 1, "DaemonSet": 1, "Job": 1, "ReplicaSet": 1, "ReplicationController": 1}

// formerOwner finds the workload of a pod that has been replaced.
func (s *Suggester) formerOwner(end flowlog.End) (owner *model.Workload) {
	for _, w := range s.model.In(end.Namespace) {
		rest, ok := strings.CutPrefix(end.Pod, w.Name+"-")
		if ok && strings.Count(rest, "-")+1 == suffixes[w.Kind] && (owner == nil || len(w.Name) > len(owner.Name)) {
			owner = w
		}
	}
	return owner
}

func (s *Suggester) selector(w *model.Workload) *metav1.LabelSelector {
	if s.selectors[w] == nil {
		selector, also := Selector(s.model, w)
		if s.selectors[w] = selector; len(also) > 0 {
			s.warn("no label tells %s from %s, so the rules for one also apply to the other", w, also[0])
		}
	}
	return s.selectors[w]
}

// Policies returns a policy for each workload that has flows, and then one that
// denies all else in the namespace. They are nil if no record was of use.
func (s *Suggester) Policies() []*Manifest {
	if s.Used == 0 {
		return nil
	}
	rest := &networkingv1.NetworkPolicySpec{}
	for direction, kind := range [...]networkingv1.PolicyType{table.Ingress: networkingv1.PolicyTypeIngress, table.Egress: networkingv1.PolicyTypeEgress} {
		if s.watched[direction] = s.watched[direction] || s.isolated(table.Direction(direction)); s.watched[direction] {
			rest.PolicyTypes = append(rest.PolicyTypes, kind)
		} else {
			s.warn("%[1]s is left open, because it was not recorded: add %[2]s to the audit policy's policyTypes", table.Direction(direction), kind)
		}
	}
	var manifests []*Manifest
	taken := sets.New[string]()
	for _, w := range s.model.In(s.namespace) {
		if s.needs[w] == nil {
			continue
		}
		spec := &networkingv1.NetworkPolicySpec{PodSelector: *s.selector(w)}
		manifest := s.manifest(Name("allow", w.Name), spec, taken)
		if earlier := s.model.Policies[types.NamespacedName{Namespace: s.namespace, Name: manifest.Metadata.Name}]; earlier != nil {
			keep(spec, &earlier.Spec)
			manifest.Comments = append(manifest.Comments, "It keeps the rules of the earlier suggestion.")
		}
		for direction, peers := range s.needs[w] {
			if s.watched[direction] {
				manifest.Comments = append(manifest.Comments, s.addRules(spec, table.Direction(direction), peers)...)
			}
		}
		if len(spec.PolicyTypes) > 0 {
			manifests = append(manifests, manifest)
		}
	}
	// Last, so that nothing is cut between one write and the next.
	deny := s.manifest("deny-the-rest", rest, taken)
	deny.Comments = []string{"Every pod of the namespace denies what no policy allows."}
	return append(manifests, deny)
}

// isolated reports whether policies, in audit mode or not, isolate all of the namespace's pods.
func (s *Suggester) isolated(direction table.Direction) bool {
	return !slices.ContainsFunc(s.model.In(s.namespace), func(w *model.Workload) bool {
		return !w.Pods[0].HostNetwork() && len(s.model.Profile(w.Pods[0], direction, true).Isolators()) == 0
	})
}

// manifest takes a name that is free, or an earlier suggestion's, so that
// applying it replaces no policy of the user's own.
func (s *Suggester) manifest(base string, spec *networkingv1.NetworkPolicySpec, taken sets.Set[string]) *Manifest {
	name := base
	for i := 2; ; i++ {
		existing := s.model.Policies[types.NamespacedName{Namespace: s.namespace, Name: name}]
		if !taken.Has(name) && (existing == nil || existing.Annotations[Annotation] != "" && equality.Semantic.DeepEqual(existing.Spec.PodSelector, spec.PodSelector)) {
			break
		}
		name = fmt.Sprintf("%s-%d", base, i)
	}
	taken.Insert(name)
	manifest := NetworkPolicy(s.namespace, name, spec)
	manifest.Metadata.Annotations = map[string]string{Annotation: "true"}
	return manifest
}

func keep(spec, earlier *networkingv1.NetworkPolicySpec) {
	for _, rule := range earlier.Ingress {
		AddRule(spec, table.Ingress, rule.From, rule.Ports)
	}
	for _, rule := range earlier.Egress {
		AddRule(spec, table.Egress, rule.To, rule.Ports)
	}
}

// addRules adds a rule for the peers that share their ports, and describes each.
func (s *Suggester) addRules(spec *networkingv1.NetworkPolicySpec, direction table.Direction, needs map[party]sets.Set[table.Service]) (comments []string) {
	byPorts := map[portset.Set][]party{}
	for peer, services := range needs {
		var ports portset.Builder
		for _, service := range sets.List(services) {
			ports.Add(service, service+1)
		}
		byPorts[ports.Set()] = append(byPorts[ports.Set()], peer)
	}
	for _, set := range slices.Sorted(maps.Keys(byPorts)) {
		var peers []networkingv1.NetworkPolicyPeer
		var names []string
		slices.SortFunc(byPorts[set], func(a, b party) int { return cmp.Or(a.addr.Compare(b.addr), strings.Compare(a.String(), b.String())) })
		for _, p := range byPorts[set] {
			if names = append(names, p.String()); p.workload == nil {
				peers = append(peers, AddressPeer(p.addr))
			} else {
				peers = append(peers, PodPeer(s.namespace, p.workload.Namespace, s.selector(p.workload)))
			}
		}
		var ports []networkingv1.NetworkPolicyPort
		for _, in := range set.Intervals() {
			ports = append(ports, Port(in.Protocol, in.First, in.Last))
		}
		AddRule(spec, direction, peers, ports)
		comments = append(comments, fmt.Sprintf("%s %s on %s", [...]string{table.Ingress: "From", table.Egress: "To"}[direction], printable.Some(names, 5), set))
	}
	return comments
}

// Warnings says, after Policies, what those may lack.
func (s *Suggester) Warnings() []string {
	warnings := sets.List(s.warnings)
	if s.leftOut > 0 {
		warnings = append(warnings, fmt.Sprintf("rate limits left %d records out, so a rare flow may be missing", s.leftOut))
	}
	return warnings
}
