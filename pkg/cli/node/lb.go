package node

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/nodeadmin/join"
	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
	"picket.dev/picket/pkg/nodeadmin/octavia"
)

type balancerFlags struct{ cloud, apiAddress, id string }

func (f *balancerFlags) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.cloud, "os-cloud", "", "Cloud in clouds.yaml. The default is $OS_CLOUD, or else the other OS_* variables")
	flags.StringVar(&f.apiAddress, "api-address", "", "HOST:PORT at which the load balancer serves the API. The default is in kube-public/cluster-info")
	flags.StringVar(&f.id, "load-balancer", "", "ID of the load balancer, where its address does not settle which it is")
}

func (f *balancerFlags) endpoint(ctx context.Context, clients *cli.Clients) (join.Endpoint, error) {
	if f.apiAddress != "" {
		return join.ParseEndpoint(f.apiAddress)
	}
	info, err := join.ReadClusterInfo(ctx, clients.Kube)
	if err != nil {
		return join.Endpoint{}, fmt.Errorf("%w\nGive the cluster's API address with --api-address", err)
	}
	return info.Endpoint, nil
}

// find returns the load balancer of the cluster's API, and the API's port on it.
func (f *balancerFlags) find(ctx context.Context, clients *cli.Clients) (*octavia.Balancer, int, error) {
	cloud, err := octavia.Login(ctx, f.cloud)
	if err != nil {
		return nil, 0, err
	}
	endpoint, err := f.endpoint(ctx, clients)
	if err != nil {
		return nil, 0, err
	}
	addrs, err := endpoint.Resolve(ctx)
	if err != nil {
		return nil, 0, fmt.Errorf("resolving the cluster's API address: %w", err)
	}
	balancer, err := cloud.Find(ctx, addrs, f.id)
	return balancer, endpoint.Port, err
}

type syncOptions struct {
	balancerFlags
	ingress, subnet string
	dryRun          bool
	timeout         span
}

func lbCommand(env *cli.Env) *cobra.Command {
	o := syncOptions{timeout: span{10 * time.Minute}}
	cmd := &cobra.Command{
		Use:   "sync",
		Short: "Bring the load balancer's pools in step with the cluster's nodes",
		Long: `Bring the pools of the cluster's OpenStack load balancer in step with its nodes.

The API's port leads to the Ready control-plane nodes. With --ingress-service,
ports 80 and 443 lead to that Service's NodePorts on the Ready nodes that take
load balancers' traffic. Other ports are left alone, and no pool is emptied.`,
		Example: `  kubectl picket node lb sync --os-cloud=prod --dry-run
  kubectl picket node lb sync --os-cloud=prod --ingress-service=ingress/traefik`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), o.timeout.Duration)
			defer cancel()
			return o.run(ctx, env)
		},
	}
	o.addFlags(cmd)
	cmd.Flags().StringVar(&o.ingress, "ingress-service", "", "NAMESPACE/NAME of the Service that ports 80 and 443 lead to")
	cmd.Flags().StringVar(&o.subnet, "member-subnet", "", "ID of the subnet of new members. The default is that of their pool's members, or else the VIP's")
	cmd.Flags().BoolVar(&o.dryRun, "dry-run", false, "Print the changes, and make none")
	cmd.Flags().Var(&o.timeout, "timeout", "How long to wait for Octavia")
	return group("lb", "Keep an OpenStack load balancer in step with the nodes", cmd)
}

func (o *syncOptions) run(ctx context.Context, env *cli.Env) error {
	clients, err := env.Clients()
	if err != nil {
		return err
	}
	balancer, apiPort, err := o.find(ctx, clients)
	if err != nil {
		return err
	}
	nodes, err := nodeinfo.List(ctx, clients.Kube)
	if err != nil {
		return err
	}
	frontends, err := o.frontends(ctx, env, clients, apiPort, nodes)
	if err != nil {
		return err
	}
	goal := octavia.Serve(frontends...)
	if o.id == "" {
		var addrs []netip.Addr
		for i := range nodes {
			addrs = append(addrs, nodeinfo.Addresses(&nodes[i])...)
		}
		goal = octavia.CheckOwner(apiPort, addrs, goal)
	}

	fmt.Fprintln(env.Out, "Load balancer", balancer)
	changes := 0
	report := func(summary string) {
		changes++
		fmt.Fprintln(env.Out, " ", summary)
	}
	if o.dryRun {
		var summaries []string
		summaries, err = balancer.Plan(ctx, goal)
		for _, summary := range summaries {
			report(summary)
		}
	} else {
		err = balancer.Reach(ctx, goal, report)
	}
	var ports []string
	for _, f := range frontends {
		ports = append(ports, fmt.Sprint(f.Port))
	}
	switch checked := strings.Join(ports, ", "); {
	case o.dryRun && changes > 0:
		fmt.Fprintln(env.Out, "Dry run: nothing was changed.")
	case err != nil:
	case changes > 0:
		fmt.Fprintf(env.Out, "Now in step (ports checked: %s).\n", checked)
	default:
		fmt.Fprintf(env.Out, "Nothing to change (ports checked: %s).\n", checked)
	}
	return err
}

func (o *syncOptions) frontends(ctx context.Context, env *cli.Env, clients *cli.Clients, apiPort int, nodes nodeinfo.Nodes) ([]octavia.Frontend, error) {
	service, err := clients.Kube.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("reading the API servers' port: %w", err)
	}
	frontends := []octavia.Frontend{octavia.APIFrontend(apiPort, service, nodes)}
	if o.ingress != "" {
		namespace, name, qualified := strings.Cut(o.ingress, "/")
		if !qualified {
			name = o.ingress
			if namespace, err = env.Namespace(); err != nil {
				return nil, err
			}
		}
		if service, err = clients.Kube.CoreV1().Services(namespace).Get(ctx, name, metav1.GetOptions{}); err != nil {
			return nil, fmt.Errorf("reading the ingress Service in namespace %s: %w", namespace, err)
		}
		web, err := octavia.IngressFrontends(service, nodes)
		if err != nil {
			return nil, err
		}
		frontends = append(frontends, web...)
	}
	for i := range frontends {
		if frontends[i].SubnetID = o.subnet; i > 0 && frontends[i].Port == apiPort {
			return nil, fmt.Errorf("port %d of the load balancer serves the API, so it cannot serve %s too", apiPort, o.ingress)
		}
	}
	return frontends, nil
}
