// Package await holds the wait command.
package await

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/printable"
	"picket.dev/picket/pkg/translate"
)

// Wait returns the wait command.
func Wait(env *cli.Env) *cobra.Command {
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "wait POLICY...",
		Short: "Wait until policies are in force on every node that matters",
		Long: `Wait until the current generation of each policy is in force on the nodes of the pods that it selects, or used to select.

POLICY is the name of a NetworkPolicy, or KIND/NAME, where KIND is networkpolicy (netpol) or clusternetworkpolicy (cnp).
The exit status is 0 when all are in force, 1 when time runs out or one cannot be enforced as written, and 2 on any other error.`,
		Example: `  kubectl picket wait -n shop allow-web
  kubectl picket wait cnp/tenant-isolation --timeout=1m
  kubectl picket wait -n shop $(kubectl apply -n shop -f policies/ -o name)`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			namespace, err := env.Namespace()
			if err != nil {
				return err
			}
			clients, err := env.Clients()
			if err != nil {
				return err
			}
			var waiters []*waiter
			for _, arg := range args {
				key, err := parsePolicy(arg, namespace)
				if err != nil {
					return err
				}
				waiters = append(waiters, &waiter{Clients: clients, key: key})
			}
			deadline := time.Now().Add(timeout)
			for _, w := range waiters {
				if err := w.wait(cmd.Context(), env, deadline); err != nil {
					return err
				}
			}
			return nil
		},
	}
	cmd.Flags().DurationVar(&timeout, "timeout", 5*time.Minute, "How long to wait. 0 checks once.")
	return cmd
}

// parsePolicy also takes the names that kubectl prints, which have the API group.
func parsePolicy(arg, namespace string) (resolve.PolicyKey, error) {
	resource, name, qualified := strings.Cut(arg, "/")
	if !qualified {
		resource, name = "netpol", arg
	}
	switch strings.TrimSuffix(strings.TrimSuffix(strings.ToLower(resource), ".networking.k8s.io"), ".policy") {
	case "netpol", "networkpolicy", "networkpolicies":
		return resolve.PolicyKey{Kind: translate.KindNetworkPolicy, Namespace: namespace, Name: name}, nil
	case "cnp", "clusternetworkpolicy", "clusternetworkpolicies":
		return resolve.PolicyKey{Kind: translate.KindClusterNetworkPolicy, Name: name}, nil
	}
	return resolve.PolicyKey{}, fmt.Errorf("%q is not NAME, networkpolicy/NAME or clusternetworkpolicy/NAME (give a namespace with -n)", arg)
}

func (w *waiter) wait(ctx context.Context, env *cli.Env, deadline time.Time) error {
	var last progress
	// The deadline never cuts a check short, so that the last one can name the nodes.
	err := cli.Poll(ctx, env.ErrOut, func(ctx context.Context) (pending string, err error) {
		switch last, err = w.check(ctx); {
		case err != nil:
			return "", err
		case last.fault != "":
			return "", &cli.ExitError{Status: cli.StatusNo, Err: fmt.Errorf("%s is not enforced as written: %s", last.source, printable.Text(last.fault))}
		case last.pending == "":
			return "", nil
		case time.Now().After(deadline):
			return "", &cli.ExitError{Status: cli.StatusNo, Err: errors.New(last.source.String() + " is not in force: " + last.pending)}
		}
		return last.source.String() + ": " + last.pending, nil
	})
	if err != nil {
		return err
	}
	mode := "in force"
	if last.audit {
		mode = "being audited, not enforced,"
	}
	fmt.Fprintf(env.Out, "%s, generation %d, is %s on the %s of its pods\n", last.source, last.source.Generation, mode, printable.Count(last.nodes, "node", "nodes"))
	return nil
}
