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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/cli-runtime/pkg/printers"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/lifecycle/etcd"
	"picket.dev/picket/pkg/lifecycle/nodeinfo"
)

const (
	enforcing    = "enforcing"
	notInstalled = "not installed"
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
	name    string
	wait    bool
	timeout span
	etcd    etcdFlags
	output  format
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
			if len(args) > 0 {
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

// await says what it is waiting for, each time that changes.
func (o *statusOptions) await(ctx context.Context, clients *cli.Clients, progress io.Writer) error {
	waitingFor := "the API server"
	err := wait.PollUntilContextTimeout(ctx, time.Second, o.timeout.Duration, true, func(ctx context.Context) (bool, error) {
		// A load balancer with no member may hold a connection open and never answer.
		attempt, cancel := context.WithTimeout(ctx, 30*time.Second)
		defer cancel()
		what, err := o.obstacle(attempt, clients)
		if what != "" && what != waitingFor && ctx.Err() == nil {
			waitingFor = what
			fmt.Fprintln(progress, "Waiting for", what)
		}
		return what == "", err
	})
	if wait.Interrupted(err) {
		return &cli.ExitError{Status: cli.StatusNo, Err: fmt.Errorf("gave up waiting for %s", waitingFor)}
	}
	return err
}

// obstacle returns what is still to be waited for, and an error if waiting cannot help.
func (o *statusOptions) obstacle(ctx context.Context, clients *cli.Clients) (string, error) {
	err := clients.Kube.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
	if apierrors.IsUnauthorized(err) {
		return "", err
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
	list, err := clients.Picket.PicketV1alpha1().PolicyNodes().List(ctx, metav1.ListOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, nil, fmt.Errorf("listing Picket's reports: %w", err)
	}
	var reports map[string]*v1alpha1.PolicyNode // Nil without Picket.
	if err == nil {
		reports = map[string]*v1alpha1.PolicyNode{}
		for i := range list.Items {
			reports[list.Items[i].Name] = &list.Items[i]
		}
	}
	statuses := []nodeStatus{}
	for i := range nodes {
		if node := &nodes[i]; o.name == "" || o.name == node.Name {
			statuses = append(statuses, statusOf(node, reports))
		}
	}
	return nodes, statuses, nil
}

func statusOf(node *corev1.Node, reports map[string]*v1alpha1.PolicyNode) nodeStatus {
	s := nodeStatus{
		Name: node.Name, Ready: nodeinfo.Ready(node), Cordoned: node.Spec.Unschedulable, Leaving: nodeinfo.Leaving(node),
		Roles: nodeinfo.Roles(node), Addresses: nodeinfo.Addresses(node),
	}
	if !s.Ready {
		s.Problems = append(s.Problems, "not Ready: "+cmp.Or(nodeinfo.Readiness(node).Message, "its kubelet does not say why"))
	}
	switch report := reports[node.Name]; {
	case reports == nil:
		s.Picket = notInstalled
	case nodeinfo.Unreachable(node):
		s.Picket = "unknown"
	// A report can outlive its node for a moment, and a new node can take the name.
	case report == nil || len(report.Status.Conditions) == 0 ||
		slices.ContainsFunc(report.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.UID != node.UID }):
		s.Picket, s.Problems = "no agent", append(s.Problems, "Picket's agent has not reported")
	default:
		s.readConditions(report.Status.Conditions)
	}
	return s
}

func (s *nodeStatus) readConditions(conditions []metav1.Condition) {
	s.Picket = enforcing
	for _, c := range conditions {
		switch main := c.Type == v1alpha1.ConditionEnforcing; {
		case c.Status != metav1.ConditionTrue:
			if s.Problems = append(s.Problems, fmt.Sprintf("Picket reports %s: %s", c.Reason, c.Message)); main {
				s.Picket = "not enforcing"
			} else if s.Picket == enforcing {
				s.Picket = "partly enforcing"
			}
		case main && c.Reason == "AuditOnly":
			s.Picket = "auditing only"
		}
	}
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
			all = append(all, s.Name+": "+plain(problem))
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
		cells[i] = cmp.Or(plain(cells[i]), "-")
	}
	fmt.Fprintln(table, strings.Join(cells, "\t"))
}

// plain keeps what a node has written to one line, with no control over the terminal.
func plain(text string) string {
	return printers.EscapeTerminal(strings.Join(strings.Fields(text), " "))
}
