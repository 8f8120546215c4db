package publish

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/digest"
)

// need is how soon a batch must be written.
type need int

const (
	needNothing need = iota
	needLoss         // it has tags that no policy uses
	needRemoval      // it lists a pod that has gone
	needArrival      // it lacks a new pod
	needUrgent       // it gives a live address the wrong access
)

// batch is the pods of one Endpoints record.
type batch struct {
	*record
	space   *space
	pods    []*resolve.Pod
	need    need
	vacancy vacancy
	// weight is its size as JSON, less the sets and ports of its first group, which
	// no split would save.
	weight int
	// addrs are the addresses that the stored record lists, or may.
	addrs []netip.Addr
	// heirs are the batches that must list the pods that this one has shed before
	// it stops doing so, and donor is the other end of that.
	heirs int
	donor *batch
}

func (p *Publisher) mark(b *batch, level need) {
	if level >= needRemoval {
		p.unflushed.Insert(b.record)
	}
	if level <= b.need {
		return
	}
	if b.need == needLoss && b.debt == oweNothing {
		b.since = time.Time{} // a loss is nothing that anyone waits for
	}
	b.need = level
	p.checkRoom(b)
	since(&b.since, p.now)
	p.schedule(b.record)
}

func (p *Publisher) planBatch(b *batch) *Write {
	if b.have == nil && (p.checkpoint.writing || b.debt == oweNothing && p.closing()) {
		p.enqueue(b.record, parkedQueue, b.since)
		return nil
	}
	groups, addrs := p.render(b)
	if sizeOf(groups) > MaxRecordBytes && len(b.pods) > 1 {
		p.split(b)
	}
	if b.heirs > 0 {
		return nil
	}
	b.weight = weigh(groups)
	spec := v1alpha1.RecordSpec{Type: v1alpha1.RecordEndpoints, Namespace: b.space.name, Endpoints: groups}
	level := b.need
	b.need = needNothing
	p.checkRoom(b)
	if b.holds(&spec) || b.have == nil && !b.unsure && len(groups) == 0 {
		p.batchWritten(b, addrs)
		p.settle(b.record)
		return nil
	}

	pods := 0
	for _, group := range groups {
		pods += len(group.Pods)
	}
	spec.Summary = count(pods, "pod")
	spec.Observed = p.options.Sources.Positions()
	maps.DeleteFunc(spec.Observed, func(resource, _ string) bool { return resource != PodsResource && resource != ClaimsResource })
	sent := int64(envelopeBytes+sizeOf(groups)) * int64(max(1, p.watchers))
	p.budget.charge(sent)
	p.ceiling.charge(sent)
	for _, addr := range addrs {
		if p.listed[addr] != b {
			p.listed[addr], b.addrs = b, append(b.addrs, addr)
		}
	}
	write := p.issue(b.record, spec)
	write.need, write.addrs = level, addrs
	return write
}

// render returns a batch's content and the addresses in it. It holds back an
// address that another batch still lists, so that agents never see two owners.
func (p *Publisher) render(b *batch) (groups []v1alpha1.EndpointGroup, addrs []netip.Addr) {
	slices.SortFunc(b.pods, byName)
	for _, pod := range b.pods {
		first := len(addrs)
		for _, addr := range pod.Addrs {
			if holder := p.listed[addr]; holder == nil || holder == b || holder == b.donor || slices.Contains(b.addrs, addr) {
				addrs = append(addrs, addr)
			} else {
				p.mark(holder, needUrgent)
			}
		}
		tags := p.resolver.Sets(pod)
		// No record can hold a pod with this many sets, and it must not block the rest.
		if p.omitted.Delete(pod); headerBytes(tags, pod.Ports) > MaxRecordBytes {
			p.omitted.Insert(pod)
			addrs = addrs[:first]
		}
		if len(addrs) == first {
			continue
		}
		at := slices.IndexFunc(groups, func(group v1alpha1.EndpointGroup) bool {
			return slices.Equal(group.Sets, tags) && slices.Equal(group.Ports, pod.Ports)
		})
		if at < 0 {
			at, groups = len(groups), append(groups, v1alpha1.EndpointGroup{Sets: tags, Ports: pod.Ports})
		}
		groups[at].Pods = append(groups[at].Pods, v1alpha1.Endpoint{Name: pod.Name, ID: digest.Pod(pod.UID), IPs: spell(addrs[first:])})
	}
	return groups, addrs
}

// split gives all but one pod of a batch a new batch each. It is the only way in
// which a pod moves, for a batch whose sets have outgrown any record. The old
// batch goes on listing them until the new ones do.
func (p *Publisher) split(b *batch) {
	for _, pod := range slices.Clone(b.pods[1:]) {
		p.evict(pod)
		heir := p.newBatch(b.space)
		heir.donor = b
		b.heirs++
		p.admit(heir, pod)
		p.owe(heir.record)
	}
	p.setDebt(b.record, oweWrite)
}

// batchWritten notes that the stored record lists these addresses.
func (p *Publisher) batchWritten(b *batch, addrs []netip.Addr) {
	if b.need < needRemoval {
		p.unflushed.Delete(b.record)
	}
	p.list(b, addrs)
	if donor := b.donor; donor != nil {
		b.donor = nil
		donor.heirs--
		p.schedule(donor.record)
	}
}

// list replaces the addresses that a batch lists, and lets their next owners
// have those that it has dropped.
func (p *Publisher) list(b *batch, addrs []netip.Addr) {
	before := b.addrs
	b.addrs = slices.Clip(addrs)
	if !slices.Equal(before, addrs) {
		for _, addr := range before {
			if p.listed[addr] != b || slices.Contains(addrs, addr) {
				continue
			}
			delete(p.listed, addr)
			if home := p.homes[p.resolver.Owner(addr)]; home != nil {
				p.mark(home, needUrgent)
			}
		}
	}
	for _, addr := range addrs {
		p.listed[addr] = b
	}
}

func addressesIn(have *stored) []netip.Addr {
	if have == nil {
		return nil
	}
	var addrs []netip.Addr
	for _, group := range have.spec.Endpoints {
		for _, endpoint := range group.Pods {
			for _, text := range endpoint.IPs {
				if addr, err := netip.ParseAddr(text); err == nil {
					addrs = append(addrs, addr)
				}
			}
		}
	}
	return addrs
}

func spell(addrs []netip.Addr) []string {
	ips := make([]string, len(addrs))
	for i, addr := range addrs {
		ips[i] = addr.String()
	}
	return ips
}

func sameGroups(a, b []v1alpha1.EndpointGroup) bool {
	return slices.EqualFunc(a, b, func(a, b v1alpha1.EndpointGroup) bool {
		return slices.Equal(a.Sets, b.Sets) && slices.Equal(a.Ports, b.Ports) &&
			slices.EqualFunc(a.Pods, b.Pods, func(a, b v1alpha1.Endpoint) bool {
				return a.Name == b.Name && a.ID == b.ID && slices.Equal(a.IPs, b.IPs)
			})
	})
}

// envelopeBytes is about what a watch event spends around a batch's groups.
const envelopeBytes = 500

func endpointBytes(name string, ips []string) int {
	size := len(`{"name":"","id":"12345678","ips":[]},`) + len(name)
	for _, ip := range ips {
		size += len(`"",`) + len(ip)
	}
	return size
}

func headerBytes(tags []v1alpha1.SetID, ports []v1alpha1.NamedPort) int {
	size := len(`{"sets":[],"ports":[],"pods":[]},`) + len(tags)*len(`"1234567890123456",`)
	for _, port := range ports {
		size += len(`{"name":"","protocol":"SCTP","port":65535},`) + len(port.Name)
	}
	return size
}

func sizeOf(groups []v1alpha1.EndpointGroup) int {
	size := 0
	for _, group := range groups {
		size += headerBytes(group.Sets, group.Ports)
		for _, endpoint := range group.Pods {
			size += endpointBytes(endpoint.Name, endpoint.IPs)
		}
	}
	return size
}

func weigh(groups []v1alpha1.EndpointGroup) int {
	if len(groups) == 0 {
		return 0
	}
	return sizeOf(groups) - headerBytes(groups[0].Sets, groups[0].Ports)
}
