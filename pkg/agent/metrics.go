package agent

import (
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/component-base/metrics/legacyregistry"

	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

const metricPrefix = "picket_agent_"

var (
	propagationSeconds = latency("propagation_seconds", "Time from the controller seeing a change to this node enforcing it, by both their clocks.")
	cniAddSeconds      = latency("cni_add_seconds", "Time that a new pod waited for the agent.")
)

func latency(name, help string) prometheus.Histogram {
	return prometheus.NewHistogram(prometheus.HistogramOpts{Name: metricPrefix + name, Help: help, Buckets: prometheus.ExponentialBuckets(0.001, 2, 15)})
}

// registerMetrics has everything read when it is scraped.
func (a *Agent) registerMetrics() {
	register := legacyregistry.Registerer().MustRegister
	register(propagationSeconds, cniAddSeconds)

	counter := func(name, help string, labels prometheus.Labels, read func() float64) {
		register(prometheus.NewCounterFunc(prometheus.CounterOpts{Name: metricPrefix + name, Help: help, ConstLabels: labels}, read))
	}
	kernel := func(which datapath.Counter) func() float64 {
		return func() float64 {
			count, _ := a.datapath.Count(which) // fails only once the agent has stopped
			return float64(count)
		}
	}
	const denied, audited = "Packets that policy dropped.", "New connections whose verdict the audit policies would change."
	counter("denied_packets_total", denied, prometheus.Labels{"direction": "ingress"}, kernel(datapath.DeniedIngress))
	counter("denied_packets_total", denied, prometheus.Labels{"direction": "egress"}, kernel(datapath.DeniedEgress))
	counter("audit_flows_total", audited, prometheus.Labels{"would": "deny"}, kernel(datapath.WouldDeny))
	counter("audit_flows_total", audited, prometheus.Labels{"would": "allow"}, kernel(datapath.WouldAllow))
	counter("forged_frames_total", "Frames that the source guard dropped.", nil, kernel(datapath.Forged))
	counter("flow_records_left_out_total", "Flow records that were over the rate limit.", nil, func() float64 { return float64(a.flows.LeftOut()) })
	counter("repairs_total", "Links, pins and rules that something else removed and the agent put back.", nil, locked(a, func() int { return a.repairs }))

	gauge := func(name, help string, labels prometheus.Labels, read func() float64) {
		register(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: metricPrefix + name, Help: help, ConstLabels: labels}, read))
	}
	pods := func(test func(*podInterface) bool) func() float64 {
		return locked(a, func() (count int) {
			for _, i := range a.interfaces {
				count += oneIf(i.primary && test(i))
			}
			return count
		})
	}
	gauge("local_pods", "Pod sandboxes under enforcement.", nil, pods(func(*podInterface) bool { return true }))
	gauge("adopted_pods", "Pods that started without picket-cni.", nil, pods(func(i *podInterface) bool { return i.Adopted }))
	gauge("held_pods", "Pods cut off from other pods until they are published.", nil, pods(func(i *podInterface) bool { return a.compiler.Held(keyOf(i.Interface)) }))
	gauge("addresses", "Published pod addresses in the tables.", nil, locked(a, func() int { return a.compiler.Stats().Addresses }))
	gauge("rules", "Rules that apply to the node's pods.", nil, locked(a, func() int { return a.compiler.Stats().Rules }))
	gauge("table_bytes", "Kernel memory of the tables.", nil, locked(a, func() int { return a.compiler.Stats().Bytes }))
	gauge("table_pressure_ratio", "Share of the node's limit that its rules take.", nil, locked(a, func() float64 { return a.compiler.Stats().Pressure }))
	gauge("faulty_policies", "Policies of the node's pods that only isolate.", nil, locked(a, func() int { return len(a.faults) }))
	gauge("following", "1 while records take effect, 0 while they wait for a checkpoint that matches.", nil,
		locked(a, func() int { return oneIf(a.links != nil && a.frozenSince.IsZero()) }))
	gauge("checkpoint_seq", "Number of the checkpoint in force.", nil, locked(a, func() float64 {
		if a.links == nil {
			return 0
		}
		return float64(a.inForce.Seq)
	}))
	for _, kind := range []string{v1alpha1.ConditionEnforcing, v1alpha1.ConditionTrafficCovered, v1alpha1.ConditionPoliciesLoaded} {
		gauge("condition", "1 while a condition of the PolicyNode is true.", prometheus.Labels{"type": kind},
			locked(a, func() int { return oneIf(meta.IsStatusConditionTrue(a.conditions, kind)) }))
	}
}

func locked[N int | float64](a *Agent, read func() N) func() float64 {
	return func() float64 {
		a.mu.Lock()
		defer a.mu.Unlock()
		return float64(read())
	}
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}
