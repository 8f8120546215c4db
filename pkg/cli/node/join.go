package node

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/nodeadmin/join"
)

type invitation struct {
	Command            string    `json:"command"`
	Endpoint           string    `json:"endpoint"`
	Token              string    `json:"token"`
	CACertHashes       []string  `json:"caCertHashes"`
	Expires            time.Time `json:"expires"`
	EtcdInitialCluster string    `json:"etcdInitialCluster,omitempty"`
}

func joinCommand(env *cli.Env) *cobra.Command {
	var (
		ttl          = span{2 * time.Hour}
		controlPlane bool
		access       etcdFlags
		output       format
	)
	cmd := &cobra.Command{
		Use:   "join-command",
		Short: "Create a bootstrap token, and print the line that joins a node with it",
		Example: `  # Join a worker
  kubectl picket node join-command | ssh worker-4 sudo sh

  # For a control-plane node, with etcd's initial cluster
  kubectl picket node join-command --control-plane --ttl=30m`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			clients, err := env.Clients()
			if err != nil {
				return err
			}
			info, err := join.ReadClusterInfo(ctx, clients.Kube)
			if err != nil {
				return err
			}
			initialCluster := ""
			if controlPlane {
				_, members, err := access.members(ctx, env)
				if err != nil {
					return err
				}
				if initialCluster, err = members.InitialCluster(); err != nil {
					return err
				}
			}
			// Last, so that a failure leaves no token behind.
			token, err := join.CreateToken(ctx, clients.Kube, ttl.Duration)
			if err != nil {
				return err
			}
			command := join.Command(info, token, controlPlane)
			if output != "" {
				return output.print(env.Out, invitation{command, info.Endpoint.String(), token.Value, info.CAHashes, token.Expires, initialCluster})
			}
			fmt.Fprintln(env.Out, command)
			if controlPlane {
				// A comment, kept to one line, because the output may be piped to a shell.
				fmt.Fprintln(env.Out, "# etcd initial-cluster:", strings.Join(strings.Fields(initialCluster), " "))
				fmt.Fprintln(env.ErrOut, "Unless the node has the cluster's certificates, add --certificate-key with the key that\n"+
					"`kubeadm init phase upload-certs --upload-certs` prints on a control-plane node.")
			}
			fmt.Fprintf(env.ErrOut, "The token is valid until %s. To revoke it:\n  kubectl -n kube-system delete secret %s\n",
				token.Expires.Format(time.RFC3339), token.SecretName)
			return nil
		},
	}
	cmd.Flags().Var(&ttl, "ttl", "How long the token is valid")
	cmd.Flags().BoolVar(&controlPlane, "control-plane", false, "Join a control-plane node, and print etcd's initial cluster")
	access.addFlags(cmd)
	output.addFlag(cmd)
	return cmd
}
