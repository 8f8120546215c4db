package flows

import (
	"context"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"picket.dev/picket/pkg/agent/follow"
	"picket.dev/picket/pkg/flowlog"
)

// maxRequest is the longest that one write of the Lease can ask for.
const maxRequest = time.Hour

// FollowRequests calls report with the time for which allowed connections are
// wanted, and with zero when that is over. It returns when the context ends.
func FollowRequests(ctx context.Context, leases cache.Getter, namespace string, report func(time.Duration) error) {
	logger := klog.FromContext(ctx)
	var mu sync.Mutex
	var until time.Time
	// The programs stop reporting by themselves, but until they are told so they
	// take every new connection past their cache.
	tell := func() {
		mu.Lock()
		defer mu.Unlock()
		if err := report(max(time.Until(until), 0)); err != nil && ctx.Err() == nil {
			logger.Error(err, "Could not switch the reporting of allowed connections")
		}
	}
	lapse := time.AfterFunc(0, tell)
	defer lapse.Stop()
	set := func(span time.Duration) {
		mu.Lock()
		if span > 0 && time.Now().After(until) {
			logger.V(2).Info("Reporting allowed connections", "for", span)
		}
		until = time.Now().Add(span)
		mu.Unlock()
		tell()
		lapse.Reset(span)
	}
	follow.RunIn(ctx, leases, namespace, "leases", fields.OneTermEqualSelector("metadata.name", flowlog.LeaseName).String(), follow.Handler[coordinationv1.Lease]{
		// A write that is seen as it happens needs no agreement between clocks.
		Put:    func(lease *coordinationv1.Lease) { set(duration(lease)) },
		Delete: func(*coordinationv1.Lease) { set(0) },
		Replace: func(leases []*coordinationv1.Lease) {
			if len(leases) == 0 {
				set(0)
			} else {
				set(remaining(leases[0], time.Now()))
			}
		},
	})
}

func duration(lease *coordinationv1.Lease) time.Duration {
	return min(time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0))*time.Second, maxRequest)
}

// remaining distrusts a renewal far in the future, which would never lapse.
func remaining(lease *coordinationv1.Lease, now time.Time) time.Duration {
	if lease.Spec.RenewTime == nil || lease.Spec.RenewTime.Sub(now) > maxRequest {
		return 0
	}
	return max(duration(lease)-max(now.Sub(lease.Spec.RenewTime.Time), 0), 0)
}
