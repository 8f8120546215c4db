package resolve

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/podinfo"
)

// PodFacts is what policy needs of a pod.
type PodFacts struct {
	UID         types.UID
	Node        string
	Labels      labels.Set
	Ports       []v1alpha1.NamedPort
	StatusAddrs []netip.Addr
	Created     int64
	Terminating bool
	// Hearsay says that StatusAddrs come from an annotation, and so yield to all others.
	Hearsay bool
	// HostAddrs are the node's addresses, for a format that lists them.
	HostAddrs []netip.Addr
}

// TrimPod reduces a pod. It returns nil for one that can own no address.
func TrimPod(pod *corev1.Pod) *PodFacts {
	if !podinfo.Networked(pod) {
		return nil
	}
	return &PodFacts{
		UID:         pod.UID,
		Node:        pod.Spec.NodeName,
		Labels:      pod.Labels,
		Ports:       podinfo.NamedPorts(pod),
		StatusAddrs: podinfo.Addresses(pod),
		Created:     pod.CreationTimestamp.Unix(),
		Terminating: pod.DeletionTimestamp != nil,
	}
}

// Pod is one pod, from its first sighting until it is Gone. A successor with
// the same name is another Pod.
type Pod struct {
	Namespace, Name string
	PodFacts
	// Addrs are the addresses that the pod owns, sorted.
	Addrs []netip.Addr

	group *group
	// sought are the addresses that it contends for: its claim's or its status's.
	sought  []netip.Addr
	claimed bool
}

// Gone reports whether the pod has been deleted or has finished.
func (p *Pod) Gone() bool { return p.group == nil }

// Pod returns the pod with a name, or nil.
func (r *Resolver) Pod(namespace, name string) *Pod {
	if ns := r.namespaces[namespace]; ns != nil {
		return ns.pods[name]
	}
	return nil
}

// SetPod adds or replaces a pod, or with nil removes it.
func (r *Resolver) SetPod(namespace, name string, facts *PodFacts) {
	pod := r.Pod(namespace, name)
	if pod != nil && (facts == nil || facts.UID != pod.UID) {
		r.removePod(pod)
		pod = nil
	}
	if facts == nil {
		return
	}
	ns := r.namespace(namespace)
	if pod == nil {
		pod = &Pod{Namespace: ns.name, Name: name}
		ns.pods[name] = pod
		r.podsByUID[facts.UID] = pod
	}
	if pod.group == nil || !maps.Equal(pod.Labels, facts.Labels) {
		r.leaveGroup(pod)
		ns.joinGroup(pod, facts.Labels)
		note(r.changedPods, pod)
	}
	if !slices.Equal(pod.Ports, facts.Ports) || !slices.Equal(pod.HostAddrs, facts.HostAddrs) {
		note(r.changedPods, pod)
	}
	pod.PodFacts = *facts
	pod.Labels = pod.group.labels
	r.contend(pod)
}

func (r *Resolver) removePod(pod *Pod) {
	ns := pod.group.namespace
	r.leaveGroup(pod)
	delete(ns.pods, pod.Name)
	if r.podsByUID[pod.UID] == pod {
		delete(r.podsByUID, pod.UID)
	}
	r.contend(pod)
	note(r.changedPods, pod)
	r.tidy(ns)
}

// SetClaims replaces the addresses that a node's agent reports.
func (r *Resolver) SetClaims(node string, claims []v1alpha1.AddressClaim) {
	old, current := r.claims[node], map[types.UID][]netip.Addr{}
	for _, claim := range claims {
		for _, text := range claim.IPs {
			if addr, ok := podinfo.ParseAddr(text); ok {
				current[claim.UID] = append(current[claim.UID], addr)
			}
		}
	}
	for uid, addrs := range current {
		slices.SortFunc(addrs, netip.Addr.Compare)
		current[uid] = slices.Compact(addrs)
	}
	if r.claims[node] = current; len(current) == 0 {
		delete(r.claims, node)
	}
	for _, claims := range []map[types.UID][]netip.Addr{old, current} {
		for uid := range claims {
			if pod := r.podsByUID[uid]; pod != nil {
				r.contend(pod)
			}
		}
	}
}

// contend enters a pod for the addresses that it now seeks, and settles who
// owns those and the ones that it sought before.
func (r *Resolver) contend(pod *Pod) {
	before := pod.sought
	for _, addr := range before {
		r.contenders[addr] = slices.DeleteFunc(r.contenders[addr], func(other *Pod) bool { return other == pod })
		if len(r.contenders[addr]) == 0 {
			delete(r.contenders, addr)
		}
	}
	if pod.sought, pod.claimed = r.claims[pod.Node][pod.UID]; !pod.claimed {
		pod.sought = pod.StatusAddrs
	}
	if pod.Gone() {
		pod.sought = nil
	}
	for _, addr := range pod.sought {
		rivals := r.contenders[addr]
		at, _ := slices.BinarySearchFunc(rivals, pod, precedence)
		r.contenders[addr] = slices.Insert(rivals, at, pod)
	}

	r.award(pod)
	// Only the first two can have changed places.
	for _, addr := range slices.Concat(before, pod.sought) {
		rivals := r.contenders[addr]
		for _, rival := range rivals[:min(2, len(rivals))] {
			r.award(rival)
		}
	}
}

// precedence sorts an address's owner first.
func precedence(a, b *Pod) int {
	prefer := func(a, b bool) int {
		switch {
		case a == b:
			return 0
		case a:
			return -1
		}
		return 1
	}
	return cmp.Or(
		prefer(a.claimed, b.claimed),
		prefer(!a.Hearsay, !b.Hearsay),
		prefer(!a.Terminating, !b.Terminating),
		cmp.Compare(b.Created, a.Created),
		cmp.Compare(b.UID, a.UID),
		// Pods from manifests have no UID.
		strings.Compare(a.Namespace, b.Namespace),
		strings.Compare(a.Name, b.Name),
	)
}

func (r *Resolver) award(pod *Pod) {
	lost := func(addr netip.Addr) bool { return r.Owner(addr) != pod }
	owned := pod.sought
	if slices.ContainsFunc(owned, lost) {
		owned = slices.DeleteFunc(slices.Clone(owned), lost)
	}
	if !slices.Equal(owned, pod.Addrs) {
		note(r.changedPods, pod)
	}
	pod.Addrs = owned
}

// Owner returns the pod that owns an address, or nil.
func (r *Resolver) Owner(addr netip.Addr) *Pod {
	if rivals := r.contenders[addr]; len(rivals) > 0 {
		return rivals[0]
	}
	return nil
}
