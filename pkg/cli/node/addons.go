package node

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"picket.dev/picket/pkg/apply"
	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/nodeadmin/addons"
)

func addonsCommand(env *cli.Env) *cobra.Command {
	timeout := span{5 * time.Minute}
	cmd := &cobra.Command{
		Use:   "apply DIR",
		Short: "Apply a folder of manifests server-side, CRDs first",
		Long: `Apply the .yaml, .yml and .json files in and below a folder, server-side.

Every file is read before anything is applied. CRDs go first and are waited for,
then namespaces, then the rest, with workloads last. Nothing is deleted.`,
		Example: `  kubectl picket node addons apply ./addons`,
		Args:    oneArg,
		RunE: func(cmd *cobra.Command, args []string) error {
			clients, err := env.Clients()
			if err != nil {
				return err
			}
			namespace, err := env.Namespace()
			if err != nil {
				return err
			}
			objects, err := addons.Read(args[0], namespace)
			if err != nil {
				return fmt.Errorf("%w\nNothing was applied", err)
			}
			client, err := apply.New(clients.Config, "picket-addons")
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout.Duration)
			defer cancel()
			return client.Apply(ctx, objects, env.Out)
		},
	}
	cmd.Flags().Var(&timeout, "timeout", "How long the whole may take")
	return group("addons", "Apply a cluster's add-ons", cmd)
}
