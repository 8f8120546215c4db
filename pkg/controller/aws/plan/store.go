package plan

import (
	"net/netip"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/awsentry"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/translate"
)

// AuxiliaryLabel marks the objects whose policyRef is not a NetworkPolicy's
// name. AWS's controller would neither update nor delete them.
const AuxiliaryLabel = "picket.dev/auxiliary"

type entry struct {
	prefix netip.Prefix
	ports  ports
}

func (e entry) equal(other entry) bool {
	return e.prefix == other.prefix && slices.Equal(e.ports, other.ports)
}

type ownership int

const (
	// unowned objects join the NetworkPolicy that they name, if there is one.
	unowned ownership = iota
	owned
	// foreign objects belong to a policy of another kind, and are left alone.
	foreign
)

// Chunk is what matters of a PolicyEndpoint.
type Chunk struct {
	name      types.NamespacedName
	version   uint64
	key       Key
	ownership ownership
	owner     types.UID

	parent          string
	selector        *metav1.LabelSelector
	isolation       []networkingv1.PolicyType
	targets         []awsv1alpha1.Target
	ingress, egress []entry
	// unclean says that the object has something that this package never writes.
	unclean bool
}

// Trim reduces a PolicyEndpoint.
func Trim(object *awsv1alpha1.PolicyEndpoint) *Chunk {
	spec := &object.Spec
	c := &Chunk{
		name: named(object.Namespace, object.Name), version: publish.ParseVersion(object.ResourceVersion),
		key:    Key{Kind: translate.KindNetworkPolicy, Namespace: object.Namespace, Name: spec.PolicyRef.Name},
		parent: spec.PolicyRef.Name, selector: spec.PodSelector, isolation: spec.PodIsolation, targets: spec.PodSelectorEndpoints,
		unclean: spec.PolicyRef.Namespace != object.Namespace || len(object.Finalizers) > 0,
	}
	_, auxiliary := object.Labels[AuxiliaryLabel]
	switch owner := metav1.GetControllerOfNoCopy(object); {
	case owner == nil && auxiliary:
		c.ownership = owned
	case owner == nil:
	case owner.Kind == translate.KindNetworkPolicy:
		c.ownership, c.owner, c.key.Name = owned, owner.UID, owner.Name
	case owner.Kind == translate.KindNamespace && auxiliary:
		c.ownership, c.owner, c.key = owned, owner.UID, Key{Kind: translate.KindNamespace, Name: object.Namespace}
	default:
		c.ownership = foreign
	}
	c.ingress, c.egress = c.read(spec.Ingress), c.read(spec.Egress)
	return c
}

func (c *Chunk) read(list []awsv1alpha1.Entry) []entry {
	entries := make([]entry, 0, len(list))
	var last []awsv1alpha1.Port
	open := allTraffic
	for _, source := range list {
		// Neighbours mostly have the same ports, and then share them.
		if !slices.Equal(source.Ports, last) {
			ranges, all, err := awsentry.Ports(source.Ports)
			if last, open = source.Ports, ports(nil).with(ranges...); all {
				open = allTraffic
			}
			c.unclean = c.unclean || err != nil
		}
		if prefix, err := awsentry.Prefix(source.CIDR); err != nil || len(source.Except) > 0 || source.DomainName != "" {
			c.unclean = true
		} else {
			entries = append(entries, entry{prefix, open})
		}
	}
	return entries
}

// store is the objects as the watch and the planner's own writes have shown them.
type store struct {
	chunks   map[types.NamespacedName]*Chunk
	byPolicy map[Key][]*Chunk
	// foreign counts the foreign objects under each policyRef.
	foreign map[types.NamespacedName]int
	// writing holds what the watch said during each write, to be heard after it.
	writing map[types.NamespacedName][]func()
}

func newStore() store {
	return store{map[types.NamespacedName]*Chunk{}, map[Key][]*Chunk{}, map[types.NamespacedName]int{}, map[types.NamespacedName][]func(){}}
}

// set replaces what is stored under a name, or with nil removes it.
func (s *store) set(name types.NamespacedName, next *Chunk) {
	switch old := s.chunks[name]; {
	case old == nil:
	case old.ownership == foreign:
		parent := named(name.Namespace, old.parent)
		if s.foreign[parent]--; s.foreign[parent] == 0 {
			delete(s.foreign, parent)
		}
	default:
		if s.byPolicy[old.key] = without(s.byPolicy[old.key], old); len(s.byPolicy[old.key]) == 0 {
			delete(s.byPolicy, old.key)
		}
	}
	switch s.chunks[name] = next; {
	case next == nil:
		delete(s.chunks, name)
	case next.ownership == foreign:
		s.foreign[named(name.Namespace, next.parent)]++
	default:
		s.byPolicy[next.key] = append(s.byPolicy[next.key], next)
	}
}

// Observe takes an object that has been read.
func (p *Planner) Observe(chunk *Chunk) { p.sight(chunk.name, chunk.version, chunk) }

// ObserveDeletion takes a deletion that the watch shows.
func (p *Planner) ObserveDeletion(name types.NamespacedName, resourceVersion string) {
	p.sight(name, publish.ParseVersion(resourceVersion), nil)
}

// ObserveVersion takes a change of which the watch shows only the version, and
// calls fetch unless that is the echo of a write.
func (p *Planner) ObserveVersion(name types.NamespacedName, resourceVersion string, fetch func()) {
	if later, writing := p.writing[name]; writing {
		p.writing[name] = append(later, func() { p.ObserveVersion(name, resourceVersion, fetch) })
	} else if known := p.chunks[name]; known == nil || known.version < publish.ParseVersion(resourceVersion) {
		fetch()
	}
}

// Relist takes the names of all objects that there were at a resourceVersion.
func (p *Planner) Relist(names []types.NamespacedName, resourceVersion string) {
	listed := sets.New(names...)
	for name := range p.chunks {
		if !listed.Has(name) {
			p.ObserveDeletion(name, resourceVersion)
		}
	}
}

func (p *Planner) sight(name types.NamespacedName, version uint64, seen *Chunk) {
	if later, writing := p.writing[name]; writing {
		p.writing[name] = append(later, func() { p.sight(name, version, seen) })
		return
	}
	old := p.chunks[name]
	if old != nil && version <= old.version {
		return // an echo
	}
	if old != nil && seen != nil && seen.ownership == unowned && old.ownership == owned {
		seen.key, seen.ownership = old.key, owned // it is no less ours for having lost its owner
	}
	p.set(name, seen)
	for _, chunk := range [...]*Chunk{old, seen} {
		if chunk != nil {
			p.touch(chunk.key, urgent)
		}
	}
}
