package insight

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/insight/lint"
	"picket.dev/picket/pkg/printable"
)

// Lint returns the lint command.
func Lint(env *cli.Env) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "lint",
		Short: "Find likely mistakes in policies",
		Long: `Find policies that are valid, and probably not what was meant. Those in audit mode count as enforced.

  fault           a rule that Picket cannot enforce as written, or a mistyped mode
  no-dns          egress isolation that forgets DNS
  cluster-ip      an ipBlock that names a Service's address, which policies never see
  unknown-port    a named port that resolves nowhere
  empty-selector  a selector that matches nothing
  shadowed        a cluster rule that earlier ones always overrule
  unprotected     pods that no policy selects

The exit status is 0 with no finding, 1 with any, and 2 on an error.`,
		Example: `  kubectl picket lint -n shop
  kubectl picket lint -f manifests/ -R --skip unprotected`,
		Args: cobra.NoArgs,
	}
	s, scope := newSource(env, cmd, insteadOfCluster), addAllNamespaces(env, cmd)
	skip := cmd.Flags().StringSlice("skip", nil, "Checks to leave out.")
	format := addChoice(cmd, "output", "o", "The format", "text", "json", "yaml")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		options := lint.Options{Namespace: scope()}
		for _, text := range *skip {
			check, err := oneOf(text, lint.Checks)
			if err != nil {
				return fmt.Errorf("--skip: %w", err)
			}
			options.Skip = append(options.Skip, check)
		}
		m, err := s.model(cmd.Context())
		if err != nil {
			return err
		}
		if err := checkScope(scope(), m); err != nil {
			return err
		}
		if len(m.Workloads) == 0 {
			s.warn("there is no pod or workload, and most checks need them")
		}
		findings, err := lint.Lint(m, options)
		if err != nil {
			return err
		}
		if *format != "text" {
			return answer(len(findings) == 0, writeData(env.Out, *format, findings))
		}
		var text strings.Builder
		for _, finding := range findings {
			fmt.Fprintf(&text, "%s: %s [%s]\n", finding.Policy, finding.Message, finding.Check)
		}
		_, err = fmt.Fprintf(env.Out, "%s%s.\n", &text, printable.Count(len(findings), "finding", "findings"))
		return answer(len(findings) == 0, err)
	}
	return cmd
}
