package lifecycle

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/cli-runtime/pkg/printers"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/printable"
)

// Status returns the status command.
func Status(env *cli.Env) *cobra.Command {
	var format string
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the leader, each node's state, and what to do about each problem",
		Long: `Show the leader, each node's version, conditions and lag, and what to do about each problem.
The exit status is 0 with no problem, 1 with any, and 2 if the cluster cannot be read.`,
		Example: `  kubectl picket status
  kubectl picket status -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			write, known := statusFormats[format]
			if !known {
				return fmt.Errorf("--output is json, yaml or wide, not %q", format)
			}
			in, err := open(env)
			if err != nil {
				return err
			}
			r, err := in.survey(cmd.Context())
			if err != nil {
				return err
			}
			if err := write(r, env.Out); err != nil || len(r.Problems) == 0 {
				return err
			}
			return cli.ErrNo
		},
	}
	cmd.Flags().StringVarP(&format, "output", "o", "", "json, yaml or wide.")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"json", "yaml", "wide"}, cobra.ShellCompDirectiveNoFileComp)))
	return cmd
}

var statusFormats = map[string]func(*report, io.Writer) error{
	"":     func(r *report, out io.Writer) error { return r.printTable(out, false) },
	"wide": func(r *report, out io.Writer) error { return r.printTable(out, true) },
	"json": func(r *report, out io.Writer) error {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(r)
	},
	"yaml": func(r *report, out io.Writer) error {
		data, err := yaml.Marshal(r)
		if err == nil {
			_, err = out.Write(data)
		}
		return err
	},
}

func checkpointText(c *v1alpha1.CheckpointRef) string {
	if c == nil {
		return "none"
	}
	return fmt.Sprintf("%d (term %d)", c.Seq, c.Term)
}

func (r *report) printTable(out io.Writer, wide bool) error {
	defer r.printProblems(out)
	if len(r.Nodes) == 0 {
		return nil
	}
	fmt.Fprintf(out, "Leader:      %s (%s ready)\n", printable.Text(cmp.Or(r.Leader, "none")), printable.Count(r.ReadyControllers, "controller", "controllers"))
	fmt.Fprintf(out, "Checkpoint:  %s\nPolicies:    %d\n", checkpointText(r.Checkpoint), r.Policies)
	if r.Audit {
		fmt.Fprintln(out, "Mode:        audit (no policy is enforced)")
	}
	table := printers.GetNewTabWriter(out)
	fmt.Fprint(table, "\nNODE\tAGENT\tVERSION\tENFORCING\tCOVERED\tLOADED\tLAG")
	if wide {
		fmt.Fprint(table, "\tCHECKPOINT")
	}
	for _, node := range r.Nodes {
		fmt.Fprintf(table, "\n%s\t%s\t%s", node.Name, printable.Text(node.Agent), printable.Text(cmp.Or(node.Version, "-")))
		for _, kind := range []string{v1alpha1.ConditionEnforcing, v1alpha1.ConditionTrafficCovered, v1alpha1.ConditionPoliciesLoaded} {
			status := "-"
			if condition := meta.FindStatusCondition(node.Conditions, kind); condition != nil {
				status = string(condition.Status)
			}
			fmt.Fprint(table, "\t", status)
		}
		fmt.Fprint(table, "\t", duration.HumanDuration(time.Duration(node.LagSeconds)*time.Second))
		if wide {
			fmt.Fprint(table, "\t", checkpointText(node.Checkpoint))
		}
	}
	fmt.Fprintln(table)
	return table.Flush()
}

func (r *report) printProblems(out io.Writer) {
	for _, p := range r.Problems {
		fmt.Fprintf(out, "\n%s: %s\n  %s\n", printable.Text(printable.Some(p.Subjects, 10)), printable.Text(p.Cause), p.Advice)
	}
}
