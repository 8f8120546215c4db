package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/cli-runtime/pkg/printers"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/nodeadmin/etcd"
	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
	"picket.dev/picket/pkg/printable"
)

type nodeStatus struct {
	Name      string       `json:"name"`
	Ready     bool         `json:"ready"`
	Cordoned  bool         `json:"cordoned"`
	Leaving   bool         `json:"leaving"`
	Roles     []string     `json:"roles,omitempty"`
	Addresses []netip.Addr `json:"addresses,omitempty"`
	Etcd      string       `json:"etcd,omitempty"`
	Picket    string       `json:"picket"`
	// Problems are why the node is not fit for pods.
	Problems []string `json:"problems,omitempty"`
}

type statusOptions struct {
	name string
	// namespace is Picket's.
	namespace string
	wait      bool
	timeout   span
	etcd      etcdFlags
	output    format
}

func statusCommand(env *cli.Env) *cobra.Command {
	o := statusOptions{timeout: span{10 * time.Minute}}
	cmd := &cobra.Command{
		Use:   "status [NODE]",
		Short: "Show nodes' readiness, roles, addresses, etcd membership and enforcement",
		Long: `Show nodes' readiness, roles, addresses, etcd membership and enforcement.

The exit status is 1 if a node is not Ready, or if Picket is installed and does
not fully enforce on it.`,
		Example: `  kubectl picket node status

  # Wait for the API server, and then for a node that is joining
  kubectl picket node status worker-4 --wait`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeNodes(env),
		RunE: func(cmd *cobra.Command, args []string) error {
			if o.namespace = env.PicketNamespace(); len(args) > 0 {
				o.name = nodeName(args[0])
			}
			return o.run(cmd.Context(), env)
		},
	}
	cmd.Flags().BoolVar(&o.wait, "wait", false, "Wait for the API server, and then until the node is Ready and Picket enforces on it")
	cmd.Flags().Var(&o.timeout, "timeout", "How long --wait waits")
	o.etcd.addFlags(cmd)
	o.output.addFlag(cmd)
	return cmd
}

func (o *statusOptions) run(ctx context.Context, env *cli.Env) error {
	clients, err := env.Clients()
	if err != nil {
		return err
	}
	if o.wait {
		if err := o.await(ctx, clients, env.ErrOut); err != nil {
			return err
		}
	}
	nodes, statuses, err := o.read(ctx, clients)
	if err != nil {
		return err
	}
	o.addEtcd(ctx, env, nodes, statuses)
	if o.output != "" {
		err = o.output.print(env.Out, map[string]any{"nodes": statuses})
	} else {
		err = printStatuses(env.Out, statuses)
	}
	if err == nil && len(problems(statuses)) > 0 {
		return cli.ErrNo
	}
	return err
}

func (o *statusOptions) await(ctx context.Context, clients *cli.Clients, progress io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, o.timeout.Duration)
	defer cancel()
	waitingFor := "the API server"
	err := cli.Poll(ctx, progress, func(ctx context.Context) (string, error) {
		// A load balancer with no member may hold a connection open and never answer.
		attempt, cancel := context.WithTimeout(ctx, 30*time.Second)
		defer cancel()
		what, err := o.obstacle(attempt, clients)
		if err = cmp.Or(err, ctx.Err()); err != nil || what == "" {
			return "", err
		}
		waitingFor = what
		return "Waiting for " + what, nil
	})
	if err != nil && ctx.Err() != nil {
		return &cli.ExitError{Status: cli.StatusNo, Err: fmt.Errorf("gave up waiting for %s", waitingFor)}
	}
	return err
}

// obstacle returns what is still to be waited for, and an error if waiting cannot help.
func (o *statusOptions) obstacle(ctx context.Context, clients *cli.Clients) (string, error) {
	err := clients.Kube.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
	if apierrors.IsUnauthorized(err) {
		return "", fmt.Errorf("the API server does not accept your credentials: %w", err)
	} else if _, answered := errors.AsType[*apierrors.StatusError](err); answered {
		return "the API server to be ready", nil
	} else if err != nil {
		return "the API server: " + err.Error(), nil
	}
	_, statuses, err := o.read(ctx, clients)
	switch unmet := problems(statuses); {
	case apierrors.IsForbidden(err):
		return "", err
	case errors.Is(err, errNoNode), err == nil && len(statuses) == 0:
		return cmp.Or(o.name, "a node") + " to register", nil
	case err != nil:
		return "the API server: " + err.Error(), nil
	case len(unmet) > 0:
		return unmet[0], nil
	}
	return "", nil
}

// read returns all the nodes, and the statuses of those that were asked for.
func (o *statusOptions) read(ctx context.Context, clients *cli.Clients) (nodeinfo.Nodes, []nodeStatus, error) {
	nodes, err := nodeinfo.List(ctx, clients.Kube)
	if err != nil {
		return nil, nil, err
	}
	if o.name != "" && nodes.Find(o.name) == nil {
		return nil, nil, notFound(o.name)
	}
	agents, err := readAgents(ctx, clients, o.namespace)
	if err != nil {
		return nil, nil, err
	}
	statuses := []nodeStatus{}
	for i := range nodes {
		if node := &nodes[i]; o.name == "" || o.name == node.Name {
			statuses = append(statuses, statusOf(node, agents))
		}
	}
	return nodes, statuses, nil
}

func statusOf(node *corev1.Node, agents *agents) nodeStatus {
	s := nodeStatus{
		Name: node.Name, Ready: nodeinfo.Ready(node), Cordoned: node.Spec.Unschedulable, Leaving: nodeinfo.Leaving(node),
		Roles: nodeinfo.Roles(node), Addresses: nodeinfo.Addresses(node),
	}
	if s.Picket, s.Problems = agents.on(node); !s.Ready {
		s.Problems = slices.Insert(s.Problems, 0, "not Ready: "+cmp.Or(printable.Text(nodeinfo.Readiness(node).Message), "its kubelet does not say why"))
	}
	return s
}

// addEtcd only warns if etcd is out of reach, since the rest is still of use.
func (o *statusOptions) addEtcd(ctx context.Context, env *cli.Env, nodes nodeinfo.Nodes, statuses []nodeStatus) {
	_, members, err := o.etcd.members(ctx, env)
	warn := err != nil && !errors.Is(err, etcd.ErrNoPods)
	for i := range statuses {
		s := &statuses[i]
		if err != nil && slices.Contains(s.Roles, "control-plane") {
			s.Etcd, warn = "unknown", true
		}
		for _, member := range members.On(s.Name, nodes) {
			if s.Etcd = etcdRole(member); !member.Healthy {
				s.Etcd, s.Problems = "unhealthy", append(s.Problems, fmt.Sprintf("etcd member %s %s", member, member.Problem))
			}
		}
	}
	if warn {
		fmt.Fprintln(env.ErrOut, "warning: etcd's members are unknown:", err)
	}
}

func problems(statuses []nodeStatus) []string {
	var all []string
	for _, s := range statuses {
		for _, problem := range s.Problems {
			all = append(all, s.Name+": "+printable.Text(problem))
		}
	}
	return all
}

func printStatuses(out io.Writer, statuses []nodeStatus) error {
	table := printers.GetNewTabWriter(out)
	fmt.Fprintln(table, "NAME\tSTATUS\tROLES\tADDRESSES\tETCD\tPICKET")
	for _, s := range statuses {
		state := "Ready"
		if !s.Ready {
			state = "NotReady"
		}
		if s.Leaving {
			state += ",Leaving"
		} else if s.Cordoned {
			state += ",Cordoned"
		}
		var addrs []string
		for _, addr := range s.Addresses {
			addrs = append(addrs, addr.String())
		}
		printRow(table, s.Name, state, cmp.Or(strings.Join(s.Roles, ","), "worker"), strings.Join(addrs, ","), s.Etcd, s.Picket)
	}
	if all := problems(statuses); len(all) > 0 {
		fmt.Fprintf(table, "\n%s\n", strings.Join(all, "\n"))
	}
	return table.Flush()
}

func printRow(table io.Writer, cells ...string) {
	for i := range cells {
		cells[i] = cmp.Or(printable.Text(cells[i]), "-")
	}
	fmt.Fprintln(table, strings.Join(cells, "\t"))
}
