package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/cli-runtime/pkg/printers"

	"picket.dev/picket/pkg/apply"
	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/printable"
)

// Install returns the install command.
func Install(env *cli.Env) *cobra.Command {
	s := settingsOf(standardAgents())
	var dryRun bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Install or upgrade Picket, and wait until every node enforces",
		Long: `Install or upgrade Picket in kube-system, or in --namespace, and wait until every node enforces.
An upgrade keeps each setting for which no flag is given.`,
		Example: `  kubectl picket install --image registry.example/picket:v1

  # See what the policies would deny before they deny it
  kubectl picket install --image registry.example/picket:v1 --audit
  kubectl picket install --audit=false

  # Print the manifests, with no cluster
  kubectl picket install --image registry.example/picket:v1 --dry-run`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := s.validate(); err != nil {
				return err
			}
			if dryRun {
				return printYAML(env.Out, s.objects(env.PicketNamespace()))
			}
			in, err := open(env)
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
			defer cancel()
			if err := in.waitForAPIServer(ctx, env.Out); err != nil {
				return err
			}
			agents, err := in.ownAgents(ctx)
			if err != nil {
				return err
			}
			s.keep(agents, cmd.Flags())
			if err := in.apply(ctx, s.objects(in.namespace), env.Out); err != nil {
				return err
			}
			return in.waitUntilEnforcing(ctx, env.Out)
		},
	}
	flags := cmd.Flags()
	s.addNodeFlags(flags)
	flags.StringVar(&s.apiServer, "api-server", "", "The API server's URL as nodes reach it, for a cluster with no kube-proxy.")
	flags.BoolVar(&s.audit, "audit", false, "Enforce no policy, and report the flows that policies would deny.")
	flags.StringArrayVar(&s.agentArgs, "agent-arg", nil, "A further flag for the agent. Repeat it for more, or give '' for none.")
	flags.BoolVar(&dryRun, "dry-run", false, "Print the manifests, and contact no cluster.")
	flags.DurationVar(&timeout, "timeout", 10*time.Minute, "How long to wait.")
	return cmd
}

func printYAML(out io.Writer, objects []*apply.Object) error {
	var printer printers.YAMLPrinter
	for _, object := range objects {
		if err := printer.PrintObj(object, out); err != nil {
			return err
		}
	}
	return nil
}

// waitForAPIServer waits out what a starting server does. Bad credentials or a
// wrong address fail at once.
func (in *installation) waitForAPIServer(ctx context.Context, out io.Writer) error {
	var last error
	err := cli.Poll(ctx, out, func(ctx context.Context) (string, error) {
		err := in.Kube.CoreV1().RESTClient().Get().AbsPath("/readyz").Timeout(5 * time.Second).Do(ctx).Error()
		if utilnet.IsConnectionRefused(err) || utilnet.IsTimeout(err) || utilnet.IsProbableEOF(err) ||
			apierrors.IsInternalError(err) || apierrors.IsServiceUnavailable(err) {
			last = err
			return "Waiting for the API server at " + in.Config.Host, nil
		}
		return "", err
	})
	if err != nil && ctx.Err() != nil && last != nil {
		return fmt.Errorf("the API server did not become ready: %w", last)
	}
	return err
}

func (in *installation) apply(ctx context.Context, objects []*apply.Object, out io.Writer) error {
	if _, err := in.Kube.CoreV1().Namespaces().Get(ctx, in.namespace, metav1.GetOptions{}); err != nil {
		return fmt.Errorf("%w (a namespace other than kube-system must exist, and admit host-network pods)", err)
	}
	client, err := apply.New(in.Config, fieldManager)
	if err != nil {
		return err
	}
	return client.Apply(ctx, objects, out)
}

func (in *installation) waitUntilEnforcing(ctx context.Context, out io.Writer) error {
	var last *report
	err := cli.Poll(ctx, out, func(ctx context.Context) (string, error) {
		r, err := in.survey(ctx)
		if err != nil {
			return "", err
		}
		last = r
		return r.pending, nil
	})
	switch {
	case err == nil:
		verb := "enforces"
		if last.Audit {
			verb = "audits"
		}
		fmt.Fprintf(out, "Picket %s on %s.\n", verb, printable.Count(last.enforcing, "node", "nodes"))
		last.printProblems(out)
		return nil
	case ctx.Err() == nil || last == nil:
		return err
	}
	last.printProblems(out)
	return &cli.ExitError{Status: cli.StatusNo, Err: errors.New("stopped waiting, with the manifests applied: follow them with kubectl picket status")}
}
