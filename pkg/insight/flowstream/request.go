package flowstream

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationv1 "k8s.io/client-go/applyconfigurations/coordination/v1"

	"picket.dev/picket/pkg/flowlog"
)

// requestSpan is how long agents go on after the last renewal.
const requestSpan = time.Minute

// AskForAllowed has all agents record allowed connections for the next minute.
// The Lease is left to lapse, since another user may be renewing it too.
func (a *Agents) AskForAllowed(ctx context.Context) error {
	lease := coordinationv1.Lease(flowlog.LeaseName, a.Namespace).
		WithLabels(map[string]string{"app.kubernetes.io/name": "picket"}).
		WithSpec(coordinationv1.LeaseSpec().WithRenewTime(metav1.NowMicro()).WithLeaseDurationSeconds(int32(requestSpan.Seconds())))
	if _, err := a.Client.CoordinationV1().Leases(a.Namespace).Apply(ctx, lease, metav1.ApplyOptions{FieldManager: "kubectl-picket", Force: true}); err != nil {
		return fmt.Errorf("asking for allowed connections: %w", err)
	}
	return nil
}

// KeepAsking renews the request until the context ends.
func (a *Agents) KeepAsking(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(requestSpan / 3):
		}
		if err := a.AskForAllowed(ctx); err != nil && ctx.Err() == nil {
			a.mu.Lock()
			a.Warn(err)
			a.mu.Unlock()
		}
	}
}
