package plan

import (
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/podinfo"
)

// Pods and EndpointSlices come on separate watches. A backend that is no pod's
// is overlooked for a while, or each rollout would close its Service for a moment.
const (
	departureGrace = 10 * time.Second
	arrivalGrace   = time.Second
)

// Service is what policy needs of a Service.
type Service struct {
	addrs []netip.Addr
	ports []v1alpha1.NamedPort
}

// TrimService reduces a Service.
func TrimService(object *corev1.Service) *Service {
	s := &Service{addrs: parseAddrs(nil, object.Spec.ClusterIPs)}
	for _, port := range object.Spec.Ports {
		s.ports = append(s.ports, v1alpha1.NamedPort{Name: port.Name, Protocol: port.Protocol, Port: port.Port})
	}
	return s
}

// Slice is what policy needs of an EndpointSlice.
type Slice struct {
	service string
	// addrs has the backends that are not ready too, since they can be at any moment.
	addrs []netip.Addr
	ports []v1alpha1.NamedPort
}

// TrimSlice reduces an EndpointSlice.
func TrimSlice(object *discoveryv1.EndpointSlice) *Slice {
	s := &Slice{service: object.Labels[discoveryv1.LabelServiceName]}
	for _, endpoint := range object.Endpoints {
		s.addrs = parseAddrs(s.addrs, endpoint.Addresses)
	}
	for _, port := range object.Ports {
		if port.Port != nil {
			s.ports = append(s.ports, v1alpha1.NamedPort{Name: ptr.Deref(port.Name, ""), Protocol: ptr.Deref(port.Protocol, corev1.ProtocolTCP), Port: *port.Port})
		}
	}
	return s
}

func parseAddrs(addrs []netip.Addr, texts []string) []netip.Addr {
	for _, text := range texts {
		if addr, ok := podinfo.ParseAddr(text); ok {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// service lives while it has an object or a slice.
type service struct {
	name   types.NamespacedName
	spec   *Service
	slices []*Slice
	// users are the policies that reach some of its backends.
	users sets.Set[*policy]
}

// reach is what a policy's egress rules make of a service.
type reach struct {
	entries []entry
	// partial says that on some port they allow some backends and not others.
	partial bool
}

type services struct {
	byName   map[types.NamespacedName]*service
	slices   map[types.NamespacedName]*Slice
	backedBy map[netip.Addr][]*service
	// excused are the backends that count only if a pod owns them, until a time.
	excused map[netip.Addr]time.Time
	// byAddress are the policies that can reach a backend that is in none of their sets.
	byAddress sets.Set[*policy]
	unsettled sets.Set[*service]
}

func newServices() services {
	return services{
		byName: map[types.NamespacedName]*service{}, slices: map[types.NamespacedName]*Slice{}, backedBy: map[netip.Addr][]*service{},
		excused: map[netip.Addr]time.Time{}, byAddress: sets.New[*policy](), unsettled: sets.New[*service](),
	}
}

func (p *Planner) changeService(name types.NamespacedName, change func(*service)) {
	s := p.byName[name]
	if s == nil {
		s = &service{name: name, users: sets.New[*policy]()}
		p.byName[name] = s
	}
	if change(s); s.spec == nil && len(s.slices) == 0 {
		delete(p.byName, name)
	}
	p.unsettled.Insert(s)
}

// SetService adds or replaces a Service, or with nil removes it.
func (p *Planner) SetService(name types.NamespacedName, spec *Service) {
	p.changeService(name, func(s *service) { s.spec = spec })
}

// SetSlice adds or replaces an EndpointSlice, or with nil removes it.
func (p *Planner) SetSlice(now time.Time, name types.NamespacedName, slice *Slice) {
	old := p.slices[name]
	if delete(p.slices, name); slice != nil {
		p.slices[name] = slice
		p.changeService(named(name.Namespace, slice.service), func(s *service) {
			s.slices = append(s.slices, slice)
			for _, addr := range slice.addrs {
				if old != nil && p.backedBy[addr] == nil && p.resolver.Owner(addr) == nil {
					p.excused[addr] = now.Add(arrivalGrace)
				}
				p.backedBy[addr] = append(p.backedBy[addr], s)
			}
		})
	}
	if old != nil {
		p.changeService(named(name.Namespace, old.service), func(s *service) {
			s.slices = without(s.slices, old)
			for _, addr := range old.addrs {
				if p.backedBy[addr] = without(p.backedBy[addr], s); len(p.backedBy[addr]) == 0 {
					delete(p.backedBy, addr)
					delete(p.excused, addr)
				}
			}
		})
	}
}

// without removes one occurrence of an item that a list has.
func without[T comparable](list []T, item T) []T {
	at := slices.Index(list, item)
	return slices.Delete(list, at, at+1)
}

// backendChanged takes an address whose pod has come, gone or changed.
func (p *Planner) backendChanged(addr netip.Addr) {
	backed := p.backedBy[addr]
	p.unsettled.Insert(backed...)
	if delete(p.excused, addr); len(backed) > 0 && p.resolver.Owner(addr) == nil {
		p.excused[addr] = p.now.Add(departureGrace)
	}
}

// Wake returns when Due may have news even if nothing happens, or zero.
func (p *Planner) Wake() (wake time.Time) {
	for _, until := range p.excused {
		if wake.IsZero() || until.Before(wake) {
			wake = until
		}
	}
	return wake
}

func (p *Planner) followServices(fresh []*policy) {
	for addr, until := range p.excused {
		if !until.After(p.now) {
			delete(p.excused, addr)
			p.unsettled.Insert(p.backedBy[addr]...)
		}
	}
	if len(p.unsettled) > 0 {
		for s := range p.unsettled {
			for policy := range p.policiesNear(s) {
				p.judge(policy, s)
			}
		}
		p.unsettled = sets.New[*service]()
	}
	for _, policy := range fresh {
		for s := range p.servicesNear(policy) {
			p.judge(policy, s)
		}
	}
}

func (p *Planner) policiesNear(s *service) sets.Set[*policy] {
	near, seen := s.users.Union(p.byAddress), sets.New[v1alpha1.SetID]()
	for _, slice := range s.slices {
		for _, addr := range slice.addrs {
			seen.Insert(p.pods[p.resolver.Owner(addr)].sets...)
		}
	}
	for id := range seen {
		for policy := range p.sets[id].users {
			if len(policy.egress) > 0 {
				near.Insert(policy)
			}
		}
	}
	return near
}

func (p *Planner) servicesNear(policy *policy) sets.Set[*service] {
	near := sets.New[*service]()
	for _, r := range policy.egress {
		if len(r.prefixes) > 0 {
			p.byAddress.Insert(policy)
			for _, s := range p.byName {
				near.Insert(s)
			}
			break
		}
		for _, id := range r.sets {
			for pod := range p.sets[id].members {
				for _, addr := range pod.Addrs {
					near.Insert(p.backedBy[addr]...)
				}
			}
		}
	}
	return near
}

func (p *Planner) forgetServices(old *policy) {
	p.byAddress.Delete(old)
	for s := range old.services {
		s.users.Delete(old)
	}
}

// judge works out which ports of a service's ClusterIPs a policy may have: those
// all of whose backends it allows.
func (p *Planner) judge(policy *policy, s *service) {
	var now reach
	for _, addr := range ptr.Deref(s.spec, Service{}).addrs {
		var open ports
		for _, port := range s.spec.ports {
			if p.allows(policy, addr, port) {
				continue // a block covers it already
			}
			switch allowed, denied := p.judgeBackends(policy, s, addr, port); {
			case allowed && denied:
				now.partial = true
			case allowed:
				open = open.with(onePort(port.Protocol, port.Port))
			}
		}
		if len(open) > 0 && p.allowsWholly(policy, s, addr) {
			open = allTraffic // as AWS's controller writes it, and with no port to count against a limit
		}
		if len(open) > 0 {
			now.entries = append(now.entries, entry{host(addr), open})
		}
	}
	before := policy.services[s]
	if before.partial == now.partial && slices.EqualFunc(before.entries, now.entries, entry.equal) {
		return
	}
	// Until it is written, the ClusterIP leads to a backend that the policy forbids.
	if now.partial && len(before.entries) > 0 {
		p.touch(policy.key, urgent)
	} else {
		p.touch(policy.key, routine)
	}
	if len(now.entries) == 0 && !now.partial {
		delete(policy.services, s)
		s.users.Delete(policy)
		return
	}
	if policy.services == nil {
		policy.services = map[*service]reach{}
	}
	policy.services[s] = now
	s.users.Insert(policy)
}

func (p *Planner) judgeBackends(policy *policy, s *service, clusterIP netip.Addr, front v1alpha1.NamedPort) (allowed, denied bool) {
	for _, slice := range s.slices {
		for _, back := range slice.ports {
			if back.Name != front.Name || back.Protocol != front.Protocol {
				continue
			}
			for _, addr := range slice.addrs {
				if addr.Is4() != clusterIP.Is4() {
					continue
				}
				if p.allows(policy, addr, back) {
					allowed = true
				} else if _, excused := p.excused[addr]; !excused {
					denied = true
				}
			}
		}
	}
	return allowed, denied
}

// allowsWholly reports whether a policy allows all traffic to all of a ClusterIP's backends.
func (p *Planner) allowsWholly(policy *policy, s *service, clusterIP netip.Addr) bool {
	for _, slice := range s.slices {
		for _, addr := range slice.addrs {
			if _, excused := p.excused[addr]; !excused && addr.Is4() == clusterIP.Is4() && !p.allows(policy, addr, v1alpha1.NamedPort{}) {
				return false
			}
		}
	}
	return true
}

// allows reports whether a policy's egress rules let a connection go to a port of an address.
func (p *Planner) allows(policy *policy, addr netip.Addr, port v1alpha1.NamedPort) bool {
	pod := p.resolver.Owner(addr)
	for i := range policy.egress {
		r := &policy.egress[i]
		if !r.ports.has(port.Protocol, port.Port) && (pod == nil || !r.resolve(pod.Ports).has(port.Protocol, port.Port)) {
			continue
		}
		if r.blocks.Contains(addr) || pod != nil && slices.ContainsFunc(r.sets, func(id v1alpha1.SetID) bool { return p.sets[id].members.Has(pod) }) {
			return true
		}
	}
	return false
}
