package insight

import (
	"errors"
	"fmt"
	"math"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/explain"
	"picket.dev/picket/pkg/insight/suggest"
)

// Explain returns the explain command.
func Explain(env *cli.Env) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain SOURCE DESTINATION --port N",
		Short: "Say whether a connection is allowed, and why",
		Long: `Say whether a connection is allowed, with the reasoning at each end, tier by tier.
For a denial, show the rule that came nearest and a policy that would allow it.

An end is an address, or [NAMESPACE/][KIND/]NAME of a pod, a workload or a Service.
The exit status is 0 if it is allowed, 1 if it is denied for any of the pods, and 2 on an error.`,
		Example: `  kubectl picket explain shop/web shop/db --port 5432
  kubectl picket explain -n shop deploy/web svc/api --port 80
  kubectl picket explain shop/web 192.0.2.53 --port 53 --protocol UDP
  helm template shop ./chart | kubectl picket explain -f - web db --port 5432`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 2 {
				return errors.New("give a source and a destination, as in: explain shop/web shop/db --port 5432")
			}
			return nil
		},
	}
	s := newSource(env, cmd, insteadOfCluster)
	port := cmd.Flags().Int("port", 0, "The destination's port. For a Service, the Service's own.")
	protocol := addChoice(cmd, "protocol", "", "The protocol", "TCP", "UDP", "SCTP", string(explain.ICMP))
	format := addChoice(cmd, "output", "o", "The format", "text", "json", "yaml", "policy")
	audit := addEnforceAudit(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		q := explain.Question{From: args[0], To: args[1], Protocol: corev1.Protocol(*protocol), Port: uint16(*port), Audit: *audit}
		switch given := cmd.Flags().Changed("port"); {
		case q.Protocol == explain.ICMP && given:
			return errors.New("ICMP has no ports: leave out --port")
		case q.Protocol != explain.ICMP && !given:
			return errors.New("give the destination's --port")
		case given && (*port < 1 || *port > math.MaxUint16):
			return fmt.Errorf("--port is from 1 to 65535, not %d", *port)
		}
		if q.Namespace, err = s.home(len(s.paths) > 0); err != nil {
			return err
		}
		m, err := s.model(cmd.Context())
		if err != nil {
			return err
		}
		result, err := explain.Explain(m, q)
		switch {
		case err != nil:
			return err
		case *format == "text":
			err = result.WriteText(env.Out)
		case *format == "policy":
			for _, note := range result.Notes {
				fmt.Fprintln(env.ErrOut, "Note:", note)
			}
			err = suggest.WriteYAML(env.Out, result.Fix)
		default:
			err = writeData(env.Out, *format, result)
		}
		return answer(result.Verdict == flowlog.Allowed, err)
	}
	return cmd
}
