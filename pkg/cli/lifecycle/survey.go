package lifecycle

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/metadata"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// state is what the cluster holds of an installation. What is absent is nil.
type state struct {
	namespace   string
	now         time.Time
	agents      *appsv1.DaemonSet
	controllers *appsv1.Deployment
	lease       *coordinationv1.Lease
	checkpoint  *v1alpha1.PolicyRecord
	policies    []v1alpha1.PolicyRecord
	policyNodes []v1alpha1.PolicyNode
	nodes       []string

	agentPods, controllerPods []corev1.Pod
}

func (in *installation) survey(ctx context.Context) (*report, error) {
	s := state{namespace: in.namespace, now: time.Now()}
	records := in.Picket.PicketV1alpha1().PolicyRecords()
	var group errgroup.Group
	group.Go(func() (err error) { s.agents, err = in.agents(ctx); return })
	group.Go(func() (err error) { s.agentPods, err = in.pods(ctx, "agent"); return })
	group.Go(func() (err error) { s.controllerPods, err = in.pods(ctx, "controller"); return })
	group.Go(func() (err error) { s.nodes, err = in.nodeNames(ctx); return })
	group.Go(func() (err error) {
		s.controllers, err = orNil(in.Kube.AppsV1().Deployments(in.namespace).Get(ctx, controllerName, metav1.GetOptions{}))
		return err
	})
	group.Go(func() (err error) {
		s.lease, err = orNil(in.Kube.CoordinationV1().Leases(in.namespace).Get(ctx, controllerName, metav1.GetOptions{}))
		return err
	})
	group.Go(func() (err error) {
		s.checkpoint, err = orNil(records.Get(ctx, v1alpha1.CheckpointName, metav1.GetOptions{}))
		return err
	})
	group.Go(func() error {
		policies, err := records.List(ctx, metav1.ListOptions{FieldSelector: "spec.type=" + string(v1alpha1.RecordPolicy)})
		nodes, nodesErr := in.Picket.PicketV1alpha1().PolicyNodes().List(ctx, metav1.ListOptions{})
		s.policies, s.policyNodes = policies.Items, nodes.Items
		if err = cmp.Or(err, nodesErr); apierrors.IsNotFound(err) { // The CRDs are absent.
			return nil
		}
		return err
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return s.report(), nil
}

// nodeNames asks for metadata alone, because a node's status is large.
func (in *installation) nodeNames(ctx context.Context) ([]string, error) {
	client, err := metadata.NewForConfig(in.Config)
	if err != nil {
		return nil, err
	}
	list, err := client.Resource(corev1.SchemeGroupVersion.WithResource("nodes")).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	names := make([]string, len(list.Items))
	for i := range list.Items {
		names[i] = list.Items[i].Name
	}
	return names, nil
}
