package controller

import (
	"context"
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	policyclient "sigs.k8s.io/network-policy-api/pkg/client/clientset/versioned/typed/apis/v1beta1"

	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/publish/publishtest"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

type cluster struct {
	*lab.Lab
	objects *workload.Cluster
	policy  *policyclient.PolicyV1beta1Client
}

// must turns a call's error into the end of the test: must(call())(t).
func must[T any](result T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		lab.Must(t, err)
		return result
	}
}

func eventually(t *testing.T, check func(context.Context) error) {
	t.Helper()
	lab.Must(t, lab.Eventually(t.Context(), check))
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{Lab: lab.New(t, lab.Options{})}
	c.objects = workload.New(workload.Tenants, workload.Size{Namespaces: 3, Apps: 2, Replicas: 3, Nodes: 3}, 1)
	c.policy = must(policyclient.NewForConfig(c.Config))(t)
	lab.Must(t, c.objects.Load(t.Context(), c.Lab))
	lab.Must(t, c.StartPicket(t.Context()))
	c.converge(t)
	return c
}

func (c *cluster) startPod(t *testing.T, app *workload.App) *corev1.Pod {
	t.Helper()
	pod := must(workload.CreatePod(t.Context(), c.Client, c.objects.NewPod(app)))(t)
	return must(workload.ReportPod(t.Context(), c.Client, pod))(t)
}

func (c *cluster) checkpoint(t *testing.T) v1alpha1.RecordSpec {
	t.Helper()
	return must(c.Picket.PicketV1alpha1().PolicyRecords().Get(t.Context(), v1alpha1.CheckpointName, metav1.GetOptions{}))(t).Spec
}

// converge waits until the records are committed and say what the API's objects
// do, and returns them.
func (c *cluster) converge(t *testing.T) (list *v1alpha1.PolicyRecordList) {
	t.Helper()
	all := metav1.ListOptions{}
	var objects []runtime.Object
	add := func(list runtime.Object, err error) {
		if !apierrors.IsNotFound(err) {
			objects = append(objects, must(meta.ExtractList(must(list, err)(t)))(t)...)
		}
	}
	add(c.Client.CoreV1().Pods("").List(t.Context(), all))
	add(c.Client.CoreV1().Namespaces().List(t.Context(), all))
	add(c.Client.CoreV1().Nodes().List(t.Context(), all))
	add(c.Client.NetworkingV1().NetworkPolicies("").List(t.Context(), all))
	add(c.policy.ClusterNetworkPolicies().List(t.Context(), all))
	add(c.Picket.PicketV1alpha1().PolicyNodes().List(t.Context(), all))
	want := publish.Snapshot(objects)

	eventually(t, func(ctx context.Context) (err error) {
		if list, err = c.Picket.PicketV1alpha1().PolicyRecords().List(ctx, all); err != nil {
			return err
		}
		var records []*v1alpha1.PolicyRecord
		for i := range list.Items {
			records = append(records, &list.Items[i])
		}
		if new(stream.Gate).Replace(records) == nil {
			return errors.New("no checkpoint matches the records")
		}
		return publishtest.Diff(records, want)
	})
	return list
}

// writesOf returns each write from the start of a change until the cluster has converged.
func (c *cluster) writesOf(t *testing.T, change func()) (writes []v1alpha1.PolicyRecord) {
	t.Helper()
	from := c.converge(t).ResourceVersion
	watch := must(c.Picket.PicketV1alpha1().PolicyRecords().Watch(t.Context(), metav1.ListOptions{ResourceVersion: from}))(t)
	defer watch.Stop()
	change()
	var last uint64
	for _, record := range c.converge(t).Items {
		last = max(last, publish.ParseVersion(record.ResourceVersion))
	}
	for seen := publish.ParseVersion(from); seen < last; {
		event := <-watch.ResultChan()
		record, ok := event.Object.(*v1alpha1.PolicyRecord)
		if !ok {
			t.Fatalf("the watch ended with %v", event)
		}
		writes, seen = append(writes, *record), publish.ParseVersion(record.ResourceVersion)
	}
	return writes
}

func waitMetric(t *testing.T, daemon *lab.Daemon, name string, want float64) {
	t.Helper()
	eventually(t, func(ctx context.Context) error {
		got, err := daemon.Metric(ctx, "picket_controller_"+name)
		if err == nil && got != want {
			err = fmt.Errorf("%s is %v, want %v", name, got, want)
		}
		return err
	})
}
