package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"picket.dev/picket/pkg/agent/conntrack"
	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/agent/hostnet"
)

const (
	upkeepPeriod = time.Second
	// upkeepRest keeps a burst of pod events from becoming a burst of upkeep.
	upkeepRest   = 20 * time.Millisecond
	surveyPeriod = 5 * time.Second
	// podWait is how long an interface that is no veth waits for its Pod.
	podWait = time.Minute
	// Cut policies are tried again each pardonPeriod, in at most a hundredth of the time.
	pardonPeriod, pardonRestFactor = time.Minute, 100
)

func (a *Agent) nudge() {
	select {
	case a.nudges <- struct{}{}:
	default:
	}
}

// keepUp compares the node with what it should be, until the context ends.
func (a *Agent) keepUp(ctx context.Context, keeper *conntrack.Keeper) {
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			a.logger.V(4).Info("The watch on nftables ended", "err", conntrack.WatchTables(ctx, a.nudge))
		}, upkeepPeriod)
	})
	ticker := time.NewTicker(upkeepPeriod)
	defer ticker.Stop()
	for {
		a.upkeep(keeper)
		time.Sleep(upkeepRest)
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		case <-a.nudges:
		}
	}
}

func (a *Agent) upkeep(keeper *conntrack.Keeper) {
	restored, err := keeper.Ensure()
	err = errors.Join(err, a.sweep(), a.adopt(), a.guard(), a.links.Repair())
	if err != nil {
		a.logger.Error(err, "Could not bring the node up to date")
	}
	repairs := a.links.TakeRepairs()
	if restored || repairs > 0 {
		a.logger.Info("Put back what something else removed", "links", repairs, "conntrackRule", restored)
	}
	gaps, surveyed := a.survey(keeper)

	a.mu.Lock()
	defer a.mu.Unlock()
	if restored {
		a.repairs++
	}
	a.repairs += repairs
	if surveyed {
		a.gaps = gaps
	}
	if a.upkeepErr = err; err == nil {
		a.upkeepFine = time.Now()
	}
	if a.commitErr != nil {
		_ = a.commit() // it shows in a condition
	}
	a.retryCutPolicies()
	a.keptUp = true
	a.announce()
	a.changed.Broadcast()
}

// retryCutPolicies is for those that pods crowded out, which no edit follows.
func (a *Agent) retryCutPolicies() {
	start := time.Now()
	if start.Before(a.pardonDue) {
		return
	}
	// Just after the start, they have only just been cut.
	if a.keptUp && a.compiler.Pardon() {
		_ = a.commit() // it shows in a condition
	}
	a.pardonDue = time.Now().Add(max(pardonPeriod, pardonRestFactor*time.Since(start)))
}

// sweep releases the interfaces that are no veths, once their pods are gone.
func (a *Agent) sweep() error {
	return a.releaseAll("its pod is gone", func(i *podInterface) bool {
		if i.HostIndex != 0 {
			return false
		}
		if p := a.live(i); p != nil {
			return i.Adopted && !slices.Equal(i.IPs, p.addresses)
		}
		return i.Adopted || i.pod != nil || time.Since(i.Added) > podWait
	})
}

// guard makes sure that every veth has its guard, and releases those that went
// without a DEL.
func (a *Agent) guard() error {
	a.mu.Lock()
	devices := a.devices()
	a.mu.Unlock()
	var errs []error
	gone := map[int]bool{}
	for device := range devices {
		if err := a.links.Guard(device); errors.Is(err, datapath.ErrNoDevice) {
			gone[device] = true
		} else {
			errs = append(errs, err)
		}
	}
	if len(gone) > 0 {
		errs = append(errs, a.releaseAll("its veth is gone", func(i *podInterface) bool { return gone[i.HostIndex] }))
		// Another pod may be waiting to be adopted with one of the addresses.
		a.nudge()
	}
	return errors.Join(errs...)
}

// survey looks for ways around the verdict, if that is due.
func (a *Agent) survey(keeper *conntrack.Keeper) (gaps []hostnet.Gap, surveyed bool) {
	if time.Now().Before(a.surveyDue) {
		return nil, false
	}
	a.mu.Lock()
	devices := a.devices()
	a.mu.Unlock()
	gaps, linksErr := hostnet.Survey(devices)
	flowtables, tablesErr := keeper.Flowtables()
	// Either list fails when it changes under the reader, and the next is soon.
	if err := errors.Join(linksErr, tablesErr); err != nil {
		a.logger.V(2).Info("Could not survey the node", "err", err)
		return nil, false
	}
	for _, name := range flowtables {
		gaps = append(gaps, hostnet.Gap{Reason: "Flowtable", Message: fmt.Sprintf("nftables flowtable %q keeps connections open after a policy revokes them", name)})
	}
	a.surveyDue = time.Now().Add(surveyPeriod)
	return gaps, true
}
