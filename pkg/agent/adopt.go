package agent

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/agent/attachment"
	"picket.dev/picket/pkg/agent/hostnet"
	"picket.dev/picket/pkg/cniapi"
)

// adopt puts the pods that CNI never announced under their rules, by the
// addresses in their status.
func (a *Agent) adopt() error {
	a.mu.Lock()
	strays, settled := a.strays()
	a.mu.Unlock()
	if len(strays) == 0 {
		return nil
	}
	// Not under the lock: the kernel can keep these calls waiting.
	veths, err := hostnet.Veths(settled)
	if err != nil {
		return err
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	strays, settled = a.strays()
	veths = slices.DeleteFunc(veths, func(v hostnet.Found) bool { return settled[v.Index] })
	var errs []error
	for _, p := range strays {
		for _, record := range a.adoption(p, veths) {
			errs = append(errs, a.attach(&podInterface{Record: record, pod: p, started: true}))
			a.logger.V(2).Info("Adopted a pod", "pod", klog.KRef(record.PodNamespace, record.PodName), "addresses", record.IPs, "veth", record.Veth.Name)
			// Its bridge may not be filtered yet.
			a.surveyDue = time.Time{}
		}
	}
	if len(errs) == 0 {
		return nil
	}
	return errors.Join(append(errs, a.commitPods())...)
}

func adoptedID(p *pod, name string) cniapi.Interface {
	return cniapi.Interface{ContainerID: "adopted-" + string(p.uid), IfName: name}
}

// strays returns the pods whose addresses no known veth has, and the veths whose
// pods are beyond doubt. Where two pods show one address, the likelier has it.
func (a *Agent) strays() (strays []*pod, settled map[int]bool) {
	settled = map[int]bool{}
	for _, i := range a.interfaces {
		if !i.Adopted {
			settled[i.HostIndex] = true
		}
	}
	taken := map[netip.Addr]bool{}
	isTaken := func(addr netip.Addr) bool { return taken[addr] || a.owners[addr] != nil && !a.owners[addr].Adopted }
	for _, p := range slices.SortedFunc(maps.Values(a.pods), likelierFirst) {
		if !p.networked || len(p.addresses) == 0 || p.terminating && len(p.released) > 0 || slices.ContainsFunc(p.addresses, isTaken) {
			continue
		}
		for _, addr := range p.addresses {
			taken[addr] = true
		}
		if i := a.interfaces[adoptedID(p, primaryName)]; i != nil && i.HostIndex != 0 && slices.Equal(i.IPs, p.addresses) {
			settled[i.HostIndex] = true
		} else {
			strays = append(strays, p)
		}
	}
	return strays, settled
}

func likelierFirst(x, y *pod) int {
	if x.terminating != y.terminating {
		if y.terminating {
			return -1
		}
		return 1
	}
	return cmp.Or(y.created.Compare(x.created), cmp.Compare(x.uid, y.uid))
}

// adoption returns the interfaces to add for a stray pod. Without exactly one
// veth that has its addresses, it is known by the addresses alone.
func (a *Agent) adoption(p *pod, veths []hostnet.Found) []attachment.Record {
	record := func(name string, veth hostnet.Veth, addresses []netip.Addr) attachment.Record {
		return attachment.Record{Veth: veth, Added: time.Now(), Adopted: true, Attachment: cniapi.Attachment{
			Interface: adoptedID(p, name), PodNamespace: p.name.Namespace, PodName: p.name.Name,
			PodUID: cmp.Or(p.mirrorOf, string(p.uid)), HostIndex: veth.Index, IPs: addresses,
		}}
	}
	var matches []hostnet.Found
	for _, veth := range veths {
		has := func(addr netip.Addr) bool { return slices.Contains(veth.Addresses, addr) }
		if slices.ContainsFunc(p.addresses, has) && !slices.Contains(p.released, veth.Index) {
			matches = append(matches, veth)
		}
	}
	if len(matches) == 0 || slices.ContainsFunc(matches, func(v hostnet.Found) bool { return v.Namespace != matches[0].Namespace }) {
		known := a.interfaces[adoptedID(p, primaryName)]
		if len(matches) == 0 && len(p.released) > 0 || known != nil && slices.Equal(known.IPs, p.addresses) {
			return nil
		}
		return []attachment.Record{record(primaryName, hostnet.Veth{}, p.addresses)}
	}

	records := []attachment.Record{record(primaryName, matches[0].Veth, p.addresses)}
	for _, veth := range veths {
		if veth.Namespace == matches[0].Namespace && veth.Index != matches[0].Index {
			// A running pod may have given itself another's address.
			own := slices.DeleteFunc(slices.Clone(veth.Addresses), func(addr netip.Addr) bool {
				return a.owners[addr] != nil || a.compiler.Claimed(addr) || slices.Contains(p.addresses, addr)
			})
			records = append(records, record(veth.Name, veth.Veth, own))
		}
	}
	return records
}
