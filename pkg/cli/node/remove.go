package node

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/metadata"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/nodeadmin/etcd"
	"picket.dev/picket/pkg/nodeadmin/join"
	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
	"picket.dev/picket/pkg/nodeadmin/octavia"
	"picket.dev/picket/pkg/nodeadmin/removal"
)

type removeOptions struct {
	consent                consent
	drain                  drainFlags
	etcd                   etcdFlags
	balancer               balancerFlags
	skipEtcd, skipBalancer bool
	// notes say what the plan leaves out.
	notes []string
}

func removeCommand(env *cli.Env) *cobra.Command {
	var o removeOptions
	cmd := &cobra.Command{
		Use:   "remove NODE",
		Short: "Retire a node from the cluster, its load balancer and etcd",
		Long: `Drain a node, take it out of the load balancer and etcd, delete it, and wait
until Picket has withdrawn its pods' addresses.

It prints its plan and asks first. After a failure, run it again: it goes on
from where it stopped. The machine itself is left running.`,
		Example: `  kubectl picket node remove worker-2 --dry-run
  kubectl picket node remove cp-3 --os-cloud=prod --yes`,
		Args:              oneArg,
		ValidArgsFunction: completeNodes(env),
		RunE: func(cmd *cobra.Command, args []string) error {
			return drainStatus(o.run(cmd.Context(), env, nodeName(args[0])))
		},
	}
	o.consent.addFlags(cmd, "node")
	o.drain.addFlags(cmd, "How long to wait for each of the drain, the load balancer and Picket")
	o.etcd.addFlags(cmd)
	o.balancer.addFlags(cmd)
	cmd.Flags().BoolVar(&o.skipEtcd, "skip-etcd", false, "Leave etcd alone, where it does not run on the cluster's nodes")
	cmd.Flags().BoolVar(&o.skipBalancer, "skip-load-balancer", false, "Leave OpenStack alone, where the cluster has no Octavia load balancer")
	return cmd
}

func (o *removeOptions) run(ctx context.Context, env *cli.Env, name string) error {
	clients, err := env.Clients()
	if err != nil {
		return err
	}
	r := &removal.Removal{Name: name, Kube: clients.Kube, Picket: clients.Picket, Drain: o.drain.options(), Timeout: o.drain.timeout.Duration, Out: env.Out}
	if r.Metadata, err = metadata.NewForConfig(clients.Config); err != nil {
		return err
	}
	if r.Nodes, err = nodeinfo.List(ctx, clients.Kube); err != nil {
		return err
	}
	node := r.Nodes.Find(name)
	if node != nil {
		if err := o.checkAPI(ctx, clients, r.Nodes, node); err != nil {
			return fmt.Errorf("refusing to remove %s: %w", name, err)
		}
		if r.Balancer, err = o.findBalancer(ctx, clients, node); err != nil {
			return fmt.Errorf("%w\nIf %s is behind no Octavia load balancer, pass --skip-load-balancer", err, name)
		}
	}
	if r.Etcd, r.Members, err = o.findEtcd(ctx, env, node); err != nil {
		return fmt.Errorf("%w\nIf etcd does not run on %s, pass --skip-etcd", err, name)
	}
	plan, err := r.Plan(ctx)
	if err != nil {
		return err
	}
	if len(plan) == 0 {
		return o.finishAbsent(ctx, r)
	}
	plan = append(plan, removal.Step{Title: "Wait until Picket has withdrawn its pods' addresses", Run: r.AwaitWithdrawal})
	heading := fmt.Sprintf("Plan for node %s:", name)
	if node == nil {
		heading = fmt.Sprintf("Plan for what is left of node %s:", name)
	}
	if err := o.consent.carryOut(ctx, env, heading, plan, o.notes); err != nil || o.consent.dryRun {
		return err
	}
	fmt.Fprintf(env.Out, "\n%s is removed, and Picket publishes none of its pods' addresses.\n"+
		"Now delete the machine, or run `kubeadm reset` on it: a kubelet that restarts would register again.\n", name)
	return nil
}

// finishAbsent is for a node of which nothing is left. An earlier run may have
// failed at its last step, which only waits.
func (o *removeOptions) finishAbsent(ctx context.Context, r *removal.Removal) error {
	if !o.consent.dryRun {
		if err := r.AwaitWithdrawal(ctx); err != nil {
			return err
		}
	}
	if !o.consent.ignoreNotFound {
		return notFound(r.Name)
	}
	fmt.Fprintf(r.Out, "The cluster has no node %s, so there is nothing to remove.\n", r.Name)
	return nil
}

// checkAPI refuses a removal that would take the API away, from the cluster or
// from the removal's own later steps.
func (o *removeOptions) checkAPI(ctx context.Context, clients *cli.Clients, nodes nodeinfo.Nodes, node *corev1.Node) error {
	if !nodeinfo.ControlPlane(node) {
		return nil
	}
	if !slices.ContainsFunc(nodes, func(n corev1.Node) bool {
		return n.Name != node.Name && nodeinfo.ControlPlane(&n) && nodeinfo.Serving(&n)
	}) {
		return errors.New("no other control-plane node is Ready")
	}
	own := nodes.OwnAddresses(node)
	// A name that only a proxy can resolve is not the node's.
	onlyThere := func(endpoint join.Endpoint) bool {
		addrs, _ := endpoint.Resolve(ctx)
		return len(addrs) > 0 && !slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return !slices.Contains(own, addr) })
	}
	if endpoint, err := o.balancer.endpoint(ctx, clients); err == nil && onlyThere(endpoint) {
		return fmt.Errorf("the cluster's API address, %s, leads only to it", endpoint)
	}
	if endpoint, err := join.ParseEndpoint(clients.Config.Host); err == nil && onlyThere(endpoint) {
		return fmt.Errorf("your kubeconfig leads to its own API server, %s. Choose another with --server", endpoint)
	}
	return nil
}

func (o *removeOptions) findBalancer(ctx context.Context, clients *cli.Clients, node *corev1.Node) (*octavia.Balancer, error) {
	if o.skipBalancer {
		return nil, nil
	}
	balancer, _, err := o.balancer.find(ctx, clients)
	if errors.Is(err, octavia.ErrNoCredentials) && o.balancer.id == "" && !strings.HasPrefix(node.Spec.ProviderID, "openstack:") {
		o.notes = append(o.notes, "No load balancer is checked, because there are no OpenStack credentials.")
		return nil, nil
	}
	return balancer, err
}

// findEtcd takes a nil node for one that is gone, and may have left a member.
func (o *removeOptions) findEtcd(ctx context.Context, env *cli.Env, node *corev1.Node) (*etcd.Cluster, etcd.Members, error) {
	if o.skipEtcd {
		return nil, nil, nil
	}
	cluster, members, err := o.etcd.members(ctx, env)
	if errors.Is(err, etcd.ErrNoPods) && (node == nil || !nodeinfo.ControlPlane(node)) {
		return nil, nil, nil
	}
	return cluster, members, err
}
