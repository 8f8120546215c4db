package node

import (
	"errors"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/nodeadmin/drain"
)

type drainFlags struct {
	drain.Options
	timeout span
}

func (f *drainFlags) addFlags(cmd *cobra.Command, timeoutUsage string) {
	f.timeout.Duration = 5 * time.Minute
	flags := cmd.Flags()
	flags.BoolVar(&f.Force, "force", false, "Evict pods that no controller would replace")
	flags.BoolVar(&f.DeleteEmptyDirData, "delete-emptydir-data", false, "Evict pods that have emptyDir volumes, whose data is lost")
	flags.IntVar(&f.GracePeriodSeconds, "grace-period", -1, "Seconds that each pod has to end. If negative, the pod's own period")
	flags.Var(&f.timeout, "timeout", timeoutUsage)
}

func (f *drainFlags) options() drain.Options {
	f.Timeout = f.timeout.Duration
	return f.Options
}

// drainStatus gives a drain that ran out of time the status of an answer.
func drainStatus(err error) error {
	if errors.Is(err, drain.ErrUnfinished) {
		return &cli.ExitError{Status: cli.StatusNo, Err: err}
	}
	return err
}

func drainCommand(env *cli.Env) *cobra.Command {
	var flags drainFlags
	cmd := &cobra.Command{
		Use:   "drain NODE",
		Short: "Cordon a node and evict its pods",
		Long: `Cordon a node and evict its pods, within their disruption budgets. DaemonSet
pods and static pods stay. kubectl uncordon puts the node back in service.`,
		Example: `  kubectl picket node drain worker-2
  kubectl picket node drain worker-2 --delete-emptydir-data --timeout=15m`,
		Args:              oneArg,
		ValidArgsFunction: completeNodes(env),
		RunE: func(cmd *cobra.Command, args []string) error {
			clients, err := env.Clients()
			if err != nil {
				return err
			}
			node, err := clients.Kube.CoreV1().Nodes().Get(cmd.Context(), nodeName(args[0]), metav1.GetOptions{})
			if err != nil {
				return err
			}
			return drainStatus(drain.Run(cmd.Context(), clients.Kube, node, flags.options(), env.Out))
		},
	}
	flags.addFlags(cmd, "How long to wait for the pods to go")
	return cmd
}
