package controller

import (
	"context"
	"net/http"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	componentconfig "k8s.io/component-base/config"

	"picket.dev/picket/pkg/controller/election"
	"picket.dev/picket/test/lab"
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

// earlyRelease lets go of the lease after a standby has found it held, and
// before the standby's watch has listed it.
func (c *cluster) earlyRelease(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), lab.Timeout)
	defer cancel()
	leases := c.Client.CoordinationV1().Leases(metav1.NamespaceDefault)
	lease := must(leases.Create(ctx, &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: "early"},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("leader"), LeaseDurationSeconds: new(int32(3600))},
	}, metav1.CreateOptions{}))(t)

	released := make(chan struct{})
	release := sync.OnceFunc(func() {
		defer close(released)
		lease.Spec.HolderIdentity = nil
		if _, err := leases.Update(ctx, lease, metav1.UpdateOptions{}); err != nil {
			t.Error(err)
		}
	})
	config := rest.CopyConfig(c.Config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			if request.URL.Query().Has("fieldSelector") {
				<-released
			}
			defer release()
			return next.RoundTrip(request)
		})
	})
	standby := must(election.New(config, componentconfig.LeaderElectionConfiguration{
		LeaderElect: true, ResourceNamespace: lease.Namespace, ResourceName: lease.Name,
		LeaseDuration: metav1.Duration{Duration: time.Hour},
		RenewDeadline: metav1.Duration{Duration: 30 * time.Minute},
		RetryPeriod:   metav1.Duration{Duration: 10 * time.Minute},
	}))(t)
	led := false
	lab.Must(t, standby.Run(ctx, func(context.Context) error { led = true; return nil }))
	if !led {
		t.Error("the standby waits for its next poll")
	}
}
