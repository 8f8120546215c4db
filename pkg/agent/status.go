package agent

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/hostnet"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/version"
)

const (
	// claimLinger covers a controller whose pods are behind this agent's.
	claimLinger = 2 * time.Minute
	// settling is how long a state that is normal for a moment goes unreported.
	settling = 10 * time.Second
	// maxNamed bounds the causes that a condition lists.
	maxNamed = 5
)

// reportDelay spreads the reports of a checkpoint. The number of addresses
// stands in for that of nodes, which agents do not watch.
func (a *Agent) reportDelay(concerned bool) time.Duration {
	addresses := time.Duration(a.compiler.Stats().Addresses)
	if concerned {
		return wait.Jitter(50*time.Millisecond+addresses*20*time.Microsecond, 1)
	}
	return wait.Jitter(max(time.Second, addresses*time.Millisecond), 0.5)
}

func (a *Agent) status() v1alpha1.NodeStatus {
	a.mu.Lock()
	defer a.mu.Unlock()
	status := v1alpha1.NodeStatus{Version: version.Version, Claims: a.claims(), Conditions: a.conditions}
	if a.conditions == nil {
		status.Conditions = []metav1.Condition{a.enforcing()}
	}
	if a.links != nil {
		status.Checkpoint = a.inForce
	}
	return status
}

// claims lists the addresses that the controller could not tell from the pods'
// status: those that it does not show yet, or shows for another pod too.
func (a *Agent) claims() []v1alpha1.AddressClaim {
	newest := map[*pod]*podInterface{}
	for _, i := range a.interfaces {
		if p := a.live(i); p != nil && i.primary && (newest[p] == nil || i.Added.After(newest[p].Added)) {
			newest[p] = i
		}
	}
	shown := map[netip.Addr]int{}
	for _, p := range a.pods {
		for _, addr := range p.addresses {
			if p.networked {
				shown[addr]++
			}
		}
	}
	var claims []v1alpha1.AddressClaim
	for p, i := range newest {
		doubtful := func(addr netip.Addr) bool { return shown[addr] > 1 || !slices.Contains(p.addresses, addr) }
		plain := time.Since(p.addressesSince) > claimLinger && !i.disputed && !slices.ContainsFunc(i.IPs, doubtful)
		if i.Adopted || len(i.IPs) == 0 || plain {
			continue
		}
		claim := v1alpha1.AddressClaim{UID: p.uid}
		for _, addr := range i.IPs {
			claim.IPs = append(claim.IPs, addr.String())
		}
		claims = append(claims, claim)
	}
	slices.SortFunc(claims, func(x, y v1alpha1.AddressClaim) int { return cmp.Compare(x.UID, y.UID) })
	return claims
}

// announce works out the conditions, and tells of what has gone wrong since the
// last time.
func (a *Agent) announce() {
	faults := a.compiler.Faults()
	for _, fault := range faults {
		if !slices.ContainsFunc(a.faults, func(known compiler.Fault) bool { return known.Source == fault.Source }) {
			source := fault.Source
			policy := &corev1.ObjectReference{Kind: source.Kind, Namespace: source.Namespace, Name: source.Name, UID: source.UID}
			a.events.Eventf(policy, corev1.EventTypeWarning, "NotLoaded", "Node %s isolates this policy's pods and allows nothing by it: %v", a.options.NodeName, fault.Err)
		}
	}
	a.faults = faults

	conditions := []metav1.Condition{a.enforcing(), a.trafficCovered(), a.policiesLoaded()}
	if slices.Equal(conditions, a.conditions) {
		return
	}
	// kubectl describe finds a node's events by its name in the place of a UID.
	node := &corev1.ObjectReference{Kind: "Node", Name: a.options.NodeName, UID: types.UID(a.options.NodeName)}
	for _, c := range conditions {
		if before := meta.FindStatusCondition(a.conditions, c.Type); c.Status == metav1.ConditionFalse && (before == nil || *before != c) {
			a.logger.Error(nil, "The node falls short", "condition", c.Type, "reason", c.Reason, "message", c.Message)
			a.events.Event(node, corev1.EventTypeWarning, c.Reason, c.Message)
		}
	}
	a.conditions = conditions
	a.reporter.Within(0)
}

func holds(kind, reason string) metav1.Condition {
	return metav1.Condition{Type: kind, Status: metav1.ConditionTrue, Reason: reason}
}

func fails(kind, reason string, causes ...string) metav1.Condition {
	if more := len(causes) - maxNamed; more > 0 {
		causes = append(causes[:maxNamed], fmt.Sprintf("and %d more", more))
	}
	return metav1.Condition{Type: kind, Status: metav1.ConditionFalse, Reason: reason, Message: fmt.Sprintf("%.4000s", strings.Join(causes, "; "))}
}

func (a *Agent) enforcing() metav1.Condition {
	const kind = v1alpha1.ConditionEnforcing
	switch waiting := a.waitingFor(); {
	case waiting != nil:
		return fails(kind, "Starting", waiting.Error())
	case a.commitErr != nil:
		return fails(kind, "TablesNotLoaded", a.commitErr.Error())
	case a.upkeepErr != nil && time.Since(a.upkeepFine) > settling:
		return fails(kind, "NotAttached", a.upkeepErr.Error())
	case !a.frozenSince.IsZero() && time.Since(a.frozenSince) > settling:
		return fails(kind, "Frozen", "the records do not add up to a checkpoint, so the last verdicts hold until picket-controller writes one")
	case a.options.Audit:
		return holds(kind, v1alpha1.ReasonAuditOnly)
	}
	return holds(kind, "Attached")
}

func (a *Agent) trafficCovered() metav1.Condition {
	var unguarded []hostnet.Gap
	for _, i := range a.interfaces {
		// A status can name the address of a sandbox that is being replaced.
		if i.HostIndex == 0 && (!i.Adopted || time.Since(i.Added) > settling) {
			unguarded = append(unguarded, hostnet.Gap{Reason: "PodNotOnVeth", Message: fmt.Sprintf("%s of pod %s is not on a veth of this node", i.IfName, i.podName())})
		}
	}
	slices.SortFunc(unguarded, func(x, y hostnet.Gap) int { return cmp.Compare(x.Message, y.Message) })
	gaps := slices.Concat(a.gaps, unguarded)
	if len(gaps) == 0 {
		return holds(v1alpha1.ConditionTrafficCovered, "NoGapFound")
	}
	var causes []string
	for _, gap := range gaps {
		causes = append(causes, gap.Message)
	}
	return fails(v1alpha1.ConditionTrafficCovered, gaps[0].Reason, causes...)
}

func (a *Agent) policiesLoaded() metav1.Condition {
	if len(a.faults) == 0 {
		return holds(v1alpha1.ConditionPoliciesLoaded, "AllLoaded")
	}
	var causes []string
	for _, fault := range a.faults {
		causes = append(causes, fmt.Sprintf("%s: %v", fault.Source, fault.Err))
	}
	return fails(v1alpha1.ConditionPoliciesLoaded, "PolicyOnlyIsolates", causes...)
}
