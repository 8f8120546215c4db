package main

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

func (b *bench) awsFormatController() controller {
	return controller{
		name: "Picket", resource: awsv1alpha1.SchemeGroupVersion.WithResource(awsv1alpha1.Plural), prepare: (*trial).prepareAWS,
		start: func(l *lab.Lab, _ bool) (*lab.Daemon, error) {
			return l.StartController(b.daemonOptions("--format=aws", "--leader-elect=true", "--enable-configmap-check=false", "--bind-address=127.0.0.1:9640"))
		},
	}
}

// awsFormat compares Picket with a peer that writes PolicyEndpoints too.
func (b *bench) awsFormat(ctx context.Context) ([]figure, error) {
	try := func(engine controller, steps ...step) ([]figure, error) {
		return b.try(ctx, engine, workload.Tenants, workload.New(workload.Tenants, b.size, b.seed), steps...)
	}
	figures, err := try(b.awsFormatController(), (*trial).newPods, (*trial).churn)
	if err == nil && b.controller.given() {
		peer := b.peerController()
		peer.prepare = (*trial).prepareAWS
		var swapped, others []figure
		others, err = try(peer, (*trial).newPods, (*trial).churn, func(t *trial, ctx context.Context) (err error) {
			swapped, err = t.swap(ctx, b.awsFormatController(), peer)
			return err
		})
		figures = append(pair(figures, b.controller.name, others), swapped...)
	}
	return prefixed("AWS's format", figures), err
}

// prepareAWS installs the CRD, and keeps EndpointSlices, from which Picket
// translates Services. The garbage collector would delete the generated pods.
func (t *trial) prepareAWS(ctx context.Context) error {
	if err := t.InstallAWSCRD(ctx); err != nil {
		return err
	}
	manager, err := t.Control.Start("kube-controller-manager", "kube-controller-manager", "--kubeconfig="+t.Kubeconfig,
		"--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=1000", "--controllers=endpointslice-controller")
	if err != nil {
		return err
	}
	err = lab.Eventually(ctx, func(ctx context.Context) error {
		slices, err := t.pods.DiscoveryV1().EndpointSlices("").List(ctx, metav1.ListOptions{})
		if err == nil && len(slices.Items) < len(t.load.Services) {
			err = fmt.Errorf("%d Services have %d EndpointSlices", len(t.load.Services), len(slices.Items))
		}
		return err
	})
	if err != nil {
		return err
	}
	return awaitIdle(ctx, manager, longQuiet)
}

// swap hands the lease to each controller in turn, and counts the objects that
// it rewrites. Picket rewrites exactly those that do not allow what it would.
func (t *trial) swap(ctx context.Context, engines ...controller) (figures []figure, err error) {
	for _, engine := range engines {
		old := t.leader
		if err := t.settle(ctx, 3*time.Second); err != nil {
			return nil, err
		}
		mark := t.watch.mark()
		if t.leader, err = engine.start(t.Lab, false); err != nil {
			return nil, err
		}
		if err := old.Stop(ctx); err != nil {
			return nil, err
		}
		// Only the new leader can publish this pod, and writes that list it do not count.
		a, err := t.startPod(ctx, t.load.NewPod(t.anyApp()), 0)
		if err != nil {
			return nil, err
		}
		if err := t.awaitPublished(ctx, mark, a.address); err != nil {
			return nil, err
		}
		if err := t.settle(ctx, 3*time.Second); err != nil {
			return nil, err
		}
		rewritten := 0
		for _, write := range t.watch.since(mark) {
			if !write.lists(a.address) {
				rewritten++
			}
		}
		figures = append(figures, measured(engine.name+" takes over", "writes", float64(rewritten)))
	}
	return figures, nil
}
