// Package removal retires a node. A plan is made from the cluster as it is, and
// remembers nothing, so planning again after a failure takes up where that left off.
package removal

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"

	"picket.dev/picket/pkg/generated/clientset/versioned"
	"picket.dev/picket/pkg/nodeadmin/drain"
	"picket.dev/picket/pkg/nodeadmin/etcd"
	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
	"picket.dev/picket/pkg/nodeadmin/octavia"
)

// Removal is the retirement of one node.
type Removal struct {
	Name string
	// Nodes need not include it any more.
	Nodes    nodeinfo.Nodes
	Kube     kubernetes.Interface
	Metadata metadata.Interface
	Picket   versioned.Interface
	// Balancer and Etcd are nil where they are not to be touched.
	Balancer *octavia.Balancer
	Etcd     *etcd.Cluster
	Members  etcd.Members
	Drain    drain.Options
	// Timeout bounds each wait for Octavia or Picket.
	Timeout time.Duration
	Out     io.Writer
}

// Step is a part of a plan.
type Step struct {
	Title   string
	Details []string
	Run     func(context.Context) error
}

// Plan returns the steps that are left, short of AwaitWithdrawal. It changes
// nothing, and fails if any step would be refused.
func (r *Removal) Plan(ctx context.Context) ([]Step, error) {
	planners := []func(context.Context) ([]Step, error){r.planEtcd, r.planPods}
	if node := r.Nodes.Find(r.Name); node != nil {
		// The Node goes late, because it alone knows the machine's addresses.
		planners = []func(context.Context) ([]Step, error){r.planDrain, r.planBalancer, r.planEtcd, r.planNode}
	}
	var plan []Step
	for _, planner := range planners {
		steps, err := planner(ctx)
		if err != nil {
			return nil, err
		}
		plan = append(plan, steps...)
	}
	return plan, nil
}

func (r *Removal) planDrain(ctx context.Context) ([]Step, error) {
	node := r.Nodes.Find(r.Name)
	pods, err := drain.Pods(ctx, r.Kube, node, r.Drain)
	if err != nil || len(pods) == 0 && nodeinfo.Leaving(node) {
		return nil, err
	}
	return []Step{{Title: "Cordon and drain it", Details: describePods("evict", pods), Run: func(ctx context.Context) error {
		if err := drain.Run(ctx, r.Kube, node, r.Drain, r.Out); err != nil {
			return err
		}
		// The node is still Ready, so without this a sync would put it back in its pools.
		patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:"true"}}}`, nodeinfo.LeavingAnnotation)
		_, err := r.Kube.CoreV1().Nodes().Patch(ctx, r.Name, types.MergePatchType, patch, metav1.PatchOptions{})
		return err
	}}}, nil
}

func (r *Removal) planBalancer(ctx context.Context) ([]Step, error) {
	if r.Balancer == nil {
		return nil, nil
	}
	goal := octavia.Exclude(r.Nodes.OwnAddresses(r.Nodes.Find(r.Name)))
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	changes, err := r.Balancer.Plan(ctx, goal)
	if err != nil || len(changes) == 0 {
		return nil, err
	}
	return []Step{{Title: fmt.Sprint("Take it out of load balancer ", r.Balancer), Details: changes, Run: func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, r.Timeout)
		defer cancel()
		// An open connection may still lead to this node's API server, which is about to lose its etcd.
		defer utilnet.CloseIdleConnectionsFor(r.Kube.CoreV1().RESTClient().(*rest.RESTClient).Client.Transport)
		return r.Balancer.Reach(ctx, goal, func(summary string) { fmt.Fprintln(r.Out, summary) })
	}}}, nil
}

func (r *Removal) planEtcd(context.Context) (steps []Step, err error) {
	members := r.Members
	for _, member := range members.On(r.Name, r.Nodes) {
		step, err := EtcdStep(r.Etcd, members, member, r.Out)
		if err != nil {
			return nil, err
		}
		steps, members = append(steps, step), members.Without(member.ID)
	}
	return steps, nil
}

// EtcdStep plans the removal of one of etcd's members.
func EtcdStep(cluster *etcd.Cluster, members etcd.Members, member etcd.Member, out io.Writer) (Step, error) {
	others := members.Without(member.ID)
	step := Step{
		Title:   fmt.Sprintf("Remove etcd member %s (%s)", member, strings.Join(member.PeerURLs, ", ")),
		Details: []string{fmt.Sprintf("leaves %s: %s", others, others.Votes())},
		Run: func(ctx context.Context) error {
			others, err := cluster.Remove(ctx, member)
			if err == nil {
				fmt.Fprintf(out, "etcd member %s removed: %s\n", member, others.Votes())
			}
			return err
		},
	}
	if others.Votes().Spare() == 0 {
		step.Details = append(step.Details, "after this, the failure of one more member stops etcd")
	}
	return step, members.CheckRemoval(member)
}

func (r *Removal) planNode(context.Context) ([]Step, error) {
	uid := r.Nodes.Find(r.Name).UID
	return []Step{{Title: "Delete the Node, and the pods that are still bound to it", Run: func(ctx context.Context) error {
		// The Node goes first, or DaemonSets would replace their pods.
		err := r.Kube.CoreV1().Nodes().Delete(ctx, r.Name, *metav1.NewPreconditionDeleteOptions(string(uid)))
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
		fmt.Fprintf(r.Out, "node/%s deleted\n", r.Name)
		return r.deletePods(ctx)
	}}}, nil
}

func (r *Removal) planPods(ctx context.Context) ([]Step, error) {
	pods, err := r.boundPods(ctx)
	if err != nil || len(pods) == 0 {
		return nil, err
	}
	return []Step{{Title: "Delete the pods that are still bound to it", Details: describePods("delete", pods), Run: r.deletePods}}, nil
}

func (r *Removal) boundPods(ctx context.Context) ([]corev1.Pod, error) {
	list, err := r.Kube.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", r.Name).String()})
	if err != nil {
		return nil, fmt.Errorf("listing the node's pods: %w", err)
	}
	return list.Items, nil
}

// deletePods does at once what Kubernetes does about a minute after a Node has
// gone. Until then the pods' addresses would keep their access.
func (r *Removal) deletePods(ctx context.Context) error {
	pods, err := r.boundPods(ctx)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		options := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
		err := r.Kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)
		if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
			return err
		}
		fmt.Fprintf(r.Out, "pod %s/%s deleted\n", pod.Namespace, pod.Name)
	}
	return nil
}

func describePods(verb string, pods []corev1.Pod) []string {
	var lines []string
	for _, pod := range pods {
		lines = append(lines, fmt.Sprintf("%s pod %s/%s", verb, pod.Namespace, pod.Name))
	}
	return lines
}
