package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	cnitypes "github.com/containernetworking/cni/pkg/types"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/agent/attachment"
	"picket.dev/picket/pkg/agent/hostnet"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/bridgefilter"
	"picket.dev/picket/pkg/cniapi"
)

// publishWait bounds a pod's wait for the controller, so that a cluster whose
// control plane is down can still start pods.
const publishWait = 3 * time.Second

// Add implements cniapi.Agent.
func (a *Agent) Add(ctx context.Context, request cniapi.Attachment) error {
	if err := a.Ready(); err != nil {
		return cnitypes.NewError(cnitypes.ErrTryAgainLater, "picket-agent is not ready", err.Error())
	}
	added := &podInterface{Record: attachment.Record{Attachment: request, Added: time.Now()}}
	logger := a.logger.WithValues("pod", klog.KRef(request.PodNamespace, request.PodName), "interface", request.IfName, "addresses", request.IPs)
	if err := describeDevice(&added.Record); err != nil {
		logger.Error(err, "Refused a pod")
		return err
	}
	published, err := a.add(ctx, added)
	if err != nil {
		logger.Error(err, "Could not enforce a pod")
		return errors.Join(err, a.releaseAll("ADD failed", func(i *podInterface) bool { return i == added && !i.started }))
	}
	took := time.Since(added.Added)
	cniAddSeconds.Observe(took.Seconds())
	if published {
		logger.V(2).Info("Enforcing a pod", "took", took)
	} else {
		logger.Info("Starting a pod that picket-controller has not published: peers may refuse it", "waited", took)
	}
	return nil
}

func describeDevice(record *attachment.Record) error {
	if record.HostIndex == 0 {
		return nil
	}
	found, err := hostnet.Inspect(record.HostIndex)
	if err != nil {
		return err
	}
	record.Veth = found.Veth
	if count := len(record.IPs) + len(found.LinkLocal); count > table.MaxDeviceAddresses {
		return fmt.Errorf("the interface has %d addresses, and the limit is %d", count, table.MaxDeviceAddresses)
	}
	if found.Bridged {
		return bridgefilter.Require()
	}
	return nil
}

// add enforces an interface. The purge, the guard and the controller's round
// trip all take a while, so they overlap.
func (a *Agent) add(ctx context.Context, added *podInterface) (published bool, err error) {
	purged, err := a.admit(added)
	if err != nil {
		return false, err
	}
	if added.HostIndex != 0 {
		if err := a.links.Guard(added.HostIndex); err != nil {
			return false, err
		}
	}
	key, deadline := keyOf(added.Interface), added.Added.Add(publishWait)
	// A plugin with a short timeout must still get its answer.
	if limit, ok := ctx.Deadline(); ok && limit.Sub(added.Added) < 2*publishWait {
		deadline = added.Added.Add(limit.Sub(added.Added) / 2)
	}
	wait, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	published = a.await(wait, func() bool {
		return a.interfaces[added.Interface] != added || added.pod != nil && (a.options.SubjectLabels != nil || a.compiler.Published(key))
	})
	select {
	case err = <-purged:
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return false, cnitypes.NewError(cnitypes.ErrTryAgainLater, "picket-agent was interrupted", ctx.Err().Error())
	} else if err != nil {
		return false, err
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if a.interfaces[added.Interface] != added {
		return false, errors.New("the interface was released while it was being added")
	}
	added.started = true
	return published, a.commitPods()
}

// admit puts an interface under its rules, and starts the purge of what its
// addresses did before.
func (a *Agent) admit(added *podInterface) (<-chan error, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	// A repeated ADD must leave a running pod and its connections as they are.
	old := a.interfaces[added.Interface]
	reused := slices.DeleteFunc(slices.Clone(added.IPs), func(addr netip.Addr) bool {
		return old != nil && old.started && a.owners[addr] == old
	})
	if old != nil && old.started && old.PodUID == added.PodUID && old.podName() == added.podName() {
		added.started, added.pod = true, old.pod
	}
	if err := errors.Join(a.attach(added), a.commitPods()); err != nil {
		return nil, err
	}
	return a.purger.Purge(reused), nil
}

// Delete implements cniapi.Agent.
func (a *Agent) Delete(_ context.Context, id cniapi.Interface) error {
	return a.releaseAll("DEL", func(i *podInterface) bool { return i.Interface == id })
}

// Collect implements cniapi.Agent.
func (a *Agent) Collect(_ context.Context, network string, valid []cniapi.Interface) error {
	containers := make(map[string]bool, len(valid))
	for _, id := range valid {
		containers[id.ContainerID] = true
	}
	return a.releaseAll("GC", func(i *podInterface) bool {
		return !i.Adopted && i.Network == network && !containers[i.ContainerID]
	})
}

// Check implements cniapi.Agent.
func (a *Agent) Check(_ context.Context, request cniapi.Attachment) error {
	if err := a.Ready(); err != nil {
		return cnitypes.NewError(cnitypes.ErrTryAgainLater, "picket-agent is not ready", err.Error())
	}
	if err := a.checkListed(request); err != nil || request.HostIndex == 0 {
		return err
	}
	return a.links.Guard(request.HostIndex)
}

// checkListed goes by the addresses, since an adopted pod has no container ID.
func (a *Agent) checkListed(request cniapi.Attachment) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, addr := range request.IPs {
		i := a.owners[addr]
		if i == nil || !i.Adopted && i.Interface != request.Interface || i.HostIndex != request.HostIndex ||
			i.PodNamespace != request.PodNamespace || i.PodName != request.PodName {
			return fmt.Errorf("%s is not enforced as the address of %s in pod %s/%s", addr, request.IfName, request.PodNamespace, request.PodName)
		}
	}
	return a.commitErr
}

// Status implements cniapi.Agent.
func (a *Agent) Status(context.Context) error {
	if err := a.Ready(); err != nil {
		return cnitypes.NewError(cnitypes.ErrPluginNotAvailable, "picket-agent is not ready", err.Error())
	}
	return nil
}
