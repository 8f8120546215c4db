// Package metrics counts and logs what the controller does, in either format.
package metrics

import (
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/controller/publish"
)

const subsystem = "picket_controller"

func register[M metrics.Registerable](metric M) M {
	legacyregistry.MustRegister(metric)
	return metric
}

func gauge(name, help string) *metrics.Gauge {
	return register(metrics.NewGauge(&metrics.GaugeOpts{Subsystem: subsystem, Name: name, Help: help}))
}

var (
	leaderGauge   = gauge("leader", "1 while this controller publishes.")
	termGauge     = gauge("term", "This leader's term.")
	seqGauge      = gauge("checkpoint_seq", "The number of the last checkpoint.")
	policiesGauge = gauge("policies", "Source policies of all kinds.")
	faultyGauge   = gauge("faulty_policies", "Policies that are not enforced as written.")
	podsGauge     = gauge("pods", "Pods that have a place in a batch.")
	omittedGauge  = gauge("omitted_pods", "Pods with more peer sets and named ports than a record can hold.")
	backlogGauge  = gauge("backlog", "Records that are due a write.")

	writesTotal = register(metrics.NewCounterVec(&metrics.CounterOpts{
		Subsystem: subsystem, Name: "writes_total", Help: "Writes, by type, verb and result.",
	}, []string{"type", "verb", "result"}))
	publishSeconds = register(metrics.NewHistogramVec(&metrics.HistogramOpts{
		Subsystem: subsystem, Name: "publish_seconds", Help: "Time from seeing a change to having written it.",
		Buckets: metrics.ExponentialBuckets(0.001, 2, 16),
	}, []string{"type"}))

	// In an outage every record fails alike.
	failureLog = rate.Sometimes{First: 10, Interval: 5 * time.Second}
)

// Observe takes a leader's current numbers.
func Observe(stats publish.Stats) {
	if stats.Leading {
		leaderGauge.Set(1)
	}
	termGauge.Set(float64(stats.Term))
	seqGauge.Set(float64(stats.Seq))
	policiesGauge.Set(float64(stats.Policies))
	faultyGauge.Set(float64(stats.Faulty))
	podsGauge.Set(float64(stats.Pods))
	omittedGauge.Set(float64(stats.Omitted))
	backlogGauge.Set(float64(stats.Backlog))
}

// Wrote takes the result of a write. With no trigger time it has no latency.
func Wrote(kind string, verb publish.Verb, object klog.ObjectRef, triggered time.Time, err error) {
	result := "ok"
	switch {
	case apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err):
		result = "conflict"
		klog.V(2).InfoS("An object changed under a write", "verb", verb, "type", kind, "object", object)
	case err != nil:
		result = "error"
		failureLog.Do(func() { klog.ErrorS(err, "Cannot write; retrying", "verb", verb, "type", kind, "object", object) })
	default:
		klog.V(4).InfoS("Wrote", "verb", verb, "type", kind, "object", object)
	}
	writesTotal.WithLabelValues(kind, string(verb), result).Inc()
	if err == nil && !triggered.IsZero() {
		publishSeconds.WithLabelValues(kind).Observe(time.Since(triggered).Seconds())
	}
}
