package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/printers"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/nodeadmin/etcd"
	"picket.dev/picket/pkg/nodeadmin/removal"
)

type etcdFlags struct{ etcd.Access }

func (f *etcdFlags) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringSliceVar(&f.Endpoints, "etcd-endpoints", nil, "URLs of etcd's API. Without them, etcdctl is run in one of etcd's pods")
	flags.StringVar(&f.CAFile, "etcd-cacert", "", "File of etcd's certificate authority")
	flags.StringVar(&f.CertFile, "etcd-cert", "", "File of a client certificate for etcd")
	flags.StringVar(&f.KeyFile, "etcd-key", "", "File of that certificate's key")
}

func (f *etcdFlags) cluster(ctx context.Context, env *cli.Env) (*etcd.Cluster, error) {
	if len(f.Endpoints) > 0 {
		return etcd.Direct(f.Access)
	}
	if cmp.Or(f.CAFile, f.CertFile, f.KeyFile) != "" {
		return nil, errors.New("etcd's certificates need --etcd-endpoints")
	}
	clients, err := env.Clients()
	if err != nil {
		return nil, err
	}
	cluster, err := etcd.ThroughPods(ctx, clients.Config, clients.Kube)
	if errors.Is(err, etcd.ErrNoPods) {
		err = fmt.Errorf("%w: say where etcd is with --etcd-endpoints", err)
	}
	return cluster, err
}

func (f *etcdFlags) members(ctx context.Context, env *cli.Env) (*etcd.Cluster, etcd.Members, error) {
	cluster, err := f.cluster(ctx, env)
	if err != nil {
		return nil, nil, err
	}
	members, err := cluster.Members(ctx)
	return cluster, members, err
}

func etcdCommand(env *cli.Env) *cobra.Command {
	return group("etcd", "List and remove etcd's members", etcdMembersCommand(env), etcdRemoveCommand(env))
}

func etcdRole(member etcd.Member) string {
	switch {
	case member.Leader:
		return "leader"
	case member.Learner:
		return "learner"
	}
	return "member"
}

func etcdMembersCommand(env *cli.Env) *cobra.Command {
	var (
		access etcdFlags
		output format
	)
	cmd := &cobra.Command{
		Use:   "members",
		Short: "List etcd's members, with their health",
		Long:  "List etcd's members, with their health. The exit status is 1 if any is unhealthy.",
		Example: `  # Through one of kubeadm's etcd pods
  kubectl picket node etcd members

  # Through etcd's API
  kubectl picket node etcd members --etcd-endpoints=https://10.0.0.11:2379 \
    --etcd-cacert=ca.crt --etcd-cert=client.crt --etcd-key=client.key`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, members, err := access.members(cmd.Context(), env)
			if err != nil {
				return err
			}
			if output != "" {
				err = output.print(env.Out, map[string]any{"members": members})
			} else {
				err = printMembers(env, members)
			}
			for _, member := range members {
				if err == nil && !member.Healthy {
					err = cli.ErrNo
				}
			}
			return err
		},
	}
	access.addFlags(cmd)
	output.addFlag(cmd)
	return cmd
}

func printMembers(env *cli.Env, members etcd.Members) error {
	table := printers.GetNewTabWriter(env.Out)
	fmt.Fprintln(table, "NAME\tID\tROLE\tPEER URLS\tHEALTH")
	for _, m := range members {
		health := m.Problem
		if m.Healthy {
			health = strings.TrimSuffix("healthy, "+m.Problem, ", ")
		}
		printRow(table, m.Name, m.ID.String(), etcdRole(m), strings.Join(m.PeerURLs, ","), health)
	}
	switch votes := members.Votes(); {
	case votes.Spare() < 0:
		fmt.Fprintf(table, "\n%s: etcd has no quorum.\n", votes)
	case votes.Spare() == 0:
		fmt.Fprintf(table, "\n%s: one failure would stop etcd.\n", votes)
	default:
		fmt.Fprintf(table, "\n%s: %d may fail.\n", votes, votes.Spare())
	}
	return table.Flush()
}

func etcdRemoveCommand(env *cli.Env) *cobra.Command {
	var (
		access  etcdFlags
		consent consent
	)
	cmd := &cobra.Command{
		Use:   "remove NAME",
		Short: "Remove a member from etcd, unless that would lose quorum",
		Long:  "Remove a member from etcd, by its name or its ID, unless that would lose quorum.",
		Example: `  kubectl picket node etcd remove cp-3
  kubectl picket node etcd remove 8e9e05c52164694d --yes`,
		Args: oneArg,
		RunE: func(cmd *cobra.Command, args []string) error {
			cluster, members, err := access.members(cmd.Context(), env)
			if err != nil {
				return err
			}
			member, err := members.Find(args[0])
			if errors.Is(err, etcd.ErrNoMember) && consent.ignoreNotFound {
				fmt.Fprintf(env.Out, "etcd has no member %s\n", args[0])
				return nil
			} else if err != nil {
				return err
			}
			step, err := removal.EtcdStep(cluster, members, member, env.Out)
			if err != nil {
				return err
			}
			return consent.carryOut(cmd.Context(), env, "Plan:", []removal.Step{step}, nil)
		},
	}
	access.addFlags(cmd)
	consent.addFlags(cmd, "member")
	return cmd
}
