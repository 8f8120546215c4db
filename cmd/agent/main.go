// Command picket-agent enforces network policy on one node.
package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/component-base/cli"

	"picket.dev/picket/pkg/agent"
	"picket.dev/picket/pkg/agent/dump"
	"picket.dev/picket/pkg/agent/resident"
	"picket.dev/picket/pkg/daemon"
)

// gcPercent is half of Go's usual: every node holds this heap, and little of it changes.
const gcPercent = 50

func main() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	os.Exit(cli.Run(command()))
}

func command() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "picket-agent",
		Short: "Enforce network policy on this node",
		Long:  "Loads the controller's records into BPF programs, and serves picket-cni.\nThe last verdicts stay in force when it stops.",
	}
	var options agent.Options
	var node resident.Options
	var exempt []string
	flags := cmd.Flags()
	node.AddFlags(flags)
	flags.StringVar(&options.NodeName, "node-name", "", "Name of this node's Node object. Required.")
	flags.BoolVar(&options.Audit, "audit", false, "Enforce no policy on this node, and report the flows that would be denied.")
	flags.StringArrayVar(&exempt, "source-guard-exempt", nil, "Pods that may send from any address, as NAMESPACE or NAMESPACE:SELECTOR. Can be repeated.")
	format := daemon.FormatPicket
	flags.Var(&format, "format", "What to enforce: PolicyRecords, or AWS's PolicyEndpoints.")
	daemon.Configure(cmd, "127.0.0.1:9641", func(ctx context.Context, config *rest.Config) (daemon.Service, error) {
		for _, text := range exempt {
			exemption, err := agent.ParseExemption(text)
			if err != nil {
				return nil, fmt.Errorf("--source-guard-exempt=%q: %w", text, err)
			}
			options.Exempt = append(options.Exempt, exemption)
		}
		namespace, _, _ := strings.Cut(node.DaemonSet, "/")
		options.Namespace = cmp.Or(namespace, metav1.NamespaceSystem)
		if format == daemon.FormatAWS {
			if err := options.UseAWSFormat(config); err != nil {
				return nil, err
			}
		}
		enforcer, err := agent.New(ctx, config, options)
		if err != nil {
			return nil, err
		}
		return resident.New(config, node, enforcer, agent.Cleanup)
	})

	cleanup := &cobra.Command{
		Use:   "cleanup",
		Short: "Remove Picket from this node, which opens its pods",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return node.Clean(agent.Cleanup) },
	}
	node.AddDirFlags(cleanup.Flags())
	cmd.AddCommand(cleanup, &cobra.Command{
		Use:     "dump [NAMESPACE/POD]",
		Short:   "Print what the kernel holds for a pod, or list this node's pods",
		Example: "  kubectl -n kube-system exec picket-agent-x7k2p -- /picket-agent dump shop/db-0",
		Args:    cobra.MaximumNArgs(1),
		// With logging never set up, an error is printed for people.
		PersistentPreRun: func(*cobra.Command, []string) {},
		RunE: func(cmd *cobra.Command, args []string) error {
			return dump.Ask(cmd.Context(), agent.DumpSocket, strings.Join(args, ""), cmd.OutOrStdout())
		},
	})
	return cmd
}
