package agent

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/agent/attachment"
	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cniapi"
	"picket.dev/picket/pkg/digest"
)

// primaryName is the interface whose addresses runtimes report as the pod's.
const primaryName = "eth0"

// podInterface is an attachment that is in force.
type podInterface struct {
	attachment.Record
	// pod is nil until the Pod is seen. It outlives the object, so that a pod
	// keeps its rules for as long as it can run.
	pod *pod
	// primary means that the cluster knows the pod by this one's addresses.
	primary bool
	started bool
	// disputed means that another pod has been published with one of its
	// addresses. That pod's node may have died with its claim standing.
	disputed bool
}

func keyOf(id cniapi.Interface) string { return id.ContainerID + "/" + id.IfName }

func (i *podInterface) podName() types.NamespacedName {
	return types.NamespacedName{Namespace: i.PodNamespace, Name: i.PodName}
}

func (i *podInterface) podID() v1alpha1.PodID {
	if i.pod == nil {
		return ""
	}
	return digest.Pod(i.pod.uid)
}

// belongsTo tells a pod from its namesakes. Where the runtime gave no UID, the
// first pod seen is the one.
func (i *podInterface) belongsTo(p *pod) bool {
	if i.PodUID == "" {
		return i.pod == nil || i.pod.uid == p.uid || p.mirrorOf != "" && i.pod.mirrorOf == p.mirrorOf
	}
	return i.PodUID == string(p.uid) || i.PodUID == p.mirrorOf
}

// outranks decides which of a container's interfaces is primary.
func (i *podInterface) outranks(other *podInterface) bool {
	return other == nil || i.IfName == primaryName || other.IfName != primaryName && i.Added.Before(other.Added)
}

// live returns an interface's pod, if the object exists and can own addresses.
func (a *Agent) live(i *podInterface) *pod {
	if i.pod != nil && i.pod == a.pods[i.podName()] && i.pod.networked {
		return i.pod
	}
	return nil
}

// restore takes up the interfaces of the agent before.
func (a *Agent) restore() error {
	records, err := store.Load()
	if err != nil {
		a.logger.Error(err, "Some state files cannot be read: their pods will be adopted")
	}
	slices.SortFunc(records, func(x, y attachment.Record) int { return x.Added.Compare(y.Added) })
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, record := range records {
		exists := true
		if record.HostIndex != 0 {
			if exists, err = record.Veth.Exists(); err != nil {
				return err
			}
		}
		if exists {
			err = a.attach(&podInterface{Record: record, started: true})
		} else {
			err = store.Delete(record.Interface)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// attach adds an interface, for the next commitPods. It takes its device and its
// addresses from whichever had them, for good.
func (a *Agent) attach(next *podInterface) error {
	for _, other := range a.interfaces {
		if other.Interface == next.Interface {
			a.forget(other)
		} else if next.HostIndex != 0 && other.HostIndex == next.HostIndex {
			a.release(other, "its device is another's")
		}
	}
	for _, addr := range next.IPs {
		if other := a.owners[addr]; other != nil {
			other.IPs = slices.DeleteFunc(slices.Clone(other.IPs), func(ip netip.Addr) bool { return ip == addr })
			delete(a.owners, addr)
			if err := store.Save(other.Record); err != nil {
				return err
			}
		}
	}
	if err := store.Save(next.Record); err != nil {
		return fmt.Errorf("saving the attachment: %w", err)
	}
	a.interfaces[next.Interface] = next
	for _, addr := range next.IPs {
		a.owners[addr] = next
	}
	return nil
}

// release removes an interface, for the next commitPods.
func (a *Agent) release(i *podInterface, why string) {
	a.forget(i)
	if i.pod != nil && !slices.Contains(i.pod.released, i.HostIndex) {
		i.pod.released = append(i.pod.released, i.HostIndex)
	}
	if err := store.Delete(i.Interface); err != nil {
		a.logger.Error(err, "Could not delete a state file")
	}
	a.logger.V(2).Info("Released a pod's interface", "pod", klog.KRef(i.PodNamespace, i.PodName), "interface", i.IfName, "why", why)
	a.reporter.Within(time.Second)
}

func (a *Agent) forget(i *podInterface) {
	delete(a.interfaces, i.Interface)
	for _, addr := range i.IPs {
		delete(a.owners, addr)
	}
	a.compiler.DeleteLocal(keyOf(i.Interface))
}

// commitPods commits a change of the pods or the interfaces.
func (a *Agent) commitPods() error {
	primaries := map[string]*podInterface{}
	for _, i := range a.interfaces {
		if i.outranks(primaries[i.ContainerID]) {
			primaries[i.ContainerID] = i
		}
	}
	claimsChanged := false
	for _, i := range a.interfaces {
		if p := a.pods[i.podName()]; p != nil && p != i.pod && i.belongsTo(p) {
			i.pod, claimsChanged = p, claimsChanged || !i.Adopted
		}
		i.primary = primaries[i.ContainerID] == i
		a.compiler.SetLocal(keyOf(i.Interface), a.localOf(i))
	}
	if claimsChanged {
		a.reporter.Within(0)
	}
	return a.commit()
}

func (a *Agent) localOf(i *podInterface) compiler.Local {
	local := compiler.Local{
		Namespace: i.PodNamespace, Name: i.PodName, ID: i.podID(), Addresses: i.IPs, Aliases: i.Veth.LinkLocal,
		Device: i.HostIndex, MAC: i.Veth.MAC, Bridged: i.Veth.Bridged, Started: i.started,
	}
	if !i.primary {
		local.Addresses, local.Aliases = nil, slices.Concat(i.IPs, i.Veth.LinkLocal)
	}
	if i.pod != nil {
		local.Labels, local.Ports, local.Departed = i.pod.labels, i.pod.ports, i.primary && a.live(i) == nil
		local.Forwards = slices.ContainsFunc(a.options.Exempt, func(e Exemption) bool { return e.covers(i.pod) })
	}
	if a.options.SubjectLabels != nil {
		local.Labels = a.options.SubjectLabels(i.PodName)
	}
	return local
}

// devices returns the node's ends of the pods' veths.
func (a *Agent) devices() map[int]bool {
	devices := make(map[int]bool, len(a.interfaces))
	for _, i := range a.interfaces {
		if i.HostIndex != 0 {
			devices[i.HostIndex] = true
		}
	}
	return devices
}

// releaseAll releases the interfaces that pass a test, and commits.
func (a *Agent) releaseAll(why string, test func(*podInterface) bool) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	before := len(a.interfaces)
	for _, i := range a.interfaces {
		if test(i) {
			a.release(i, why)
		}
	}
	if len(a.interfaces) == before {
		return nil
	}
	return a.commitPods()
}
