// Package node holds the commands of kubectl picket node.
package node

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/nodeadmin/nodeinfo"
	"picket.dev/picket/pkg/nodeadmin/removal"
)

// Plugin is kubectl picket node.
var Plugin = cli.Plugin{
	Name:     "kubectl-picket-node",
	Short:    "Add and retire the nodes of a kubeadm cluster",
	Commands: []func(*cli.Env) *cobra.Command{joinCommand, statusCommand, drainCommand, removeCommand, etcdCommand, lbCommand, addonsCommand},
}

// group returns a command that only holds others. Cobra would answer a mistyped
// one with help and the status 0.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

// oneArg is cobra.ExactArgs(1), with an error that says what is wanted.
func oneArg(cmd *cobra.Command, args []string) error {
	if len(args) != 1 || args[0] == "" {
		_, wanted, _ := strings.Cut(cmd.Use, " ")
		return fmt.Errorf("give one %s\nSee '%s --help'", wanted, cmd.CommandPath())
	}
	return nil
}

// nodeName accepts a name as kubectl get -o name prints it.
func nodeName(arg string) string { return strings.TrimPrefix(arg, "node/") }

var errNoNode = errors.New("the cluster has no node")

func notFound(name string) error { return fmt.Errorf("%w %q", errNoNode, name) }

func completeNodes(env *cli.Env) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) (names []string, _ cobra.ShellCompDirective) {
		if clients, err := env.Clients(); err == nil && len(args) == 0 {
			nodes, _ := nodeinfo.List(cmd.Context(), clients.Kube)
			for _, node := range nodes {
				names = append(names, node.Name)
			}
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

// span is a flag's duration, which has to be positive.
type span struct{ time.Duration }

func (s *span) Type() string { return "duration" }

func (s *span) Set(text string) (err error) {
	if s.Duration, err = time.ParseDuration(text); err != nil || s.Duration < time.Second {
		return errors.New("give a second or more, such as 90s or 2h")
	}
	return nil
}

// format is the value of -o. Empty means text for people.
type format string

func (f *format) addFlag(cmd *cobra.Command) {
	cmd.Flags().VarP(f, "output", "o", "Output format: json or yaml")
}

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "string" }

func (f *format) Set(text string) error {
	if *f = format(text); text != "json" && text != "yaml" {
		return errors.New("give json or yaml")
	}
	return nil
}

func (f *format) print(out io.Writer, value any) error {
	data, err := json.MarshalIndent(value, "", "  ")
	if data = append(data, '\n'); err == nil && *f == "yaml" {
		data, err = yaml.JSONToYAML(data)
	}
	if err == nil {
		_, err = out.Write(data)
	}
	return err
}

// consent is the flags of a command that removes something.
type consent struct{ dryRun, yes, ignoreNotFound bool }

func (c *consent) addFlags(cmd *cobra.Command, what string) {
	cmd.Flags().BoolVar(&c.dryRun, "dry-run", false, "Print the plan, and change nothing")
	cmd.Flags().BoolVarP(&c.yes, "yes", "y", false, "Do not ask")
	cmd.Flags().BoolVar(&c.ignoreNotFound, "ignore-not-found", false, "Succeed if there is no such "+what)
}

// carryOut prints a plan, asks, and runs it.
func (c *consent) carryOut(ctx context.Context, env *cli.Env, heading string, plan []removal.Step, notes []string) error {
	fmt.Fprintln(env.Out, heading)
	for i, step := range plan {
		fmt.Fprintf(env.Out, "  %d. %s\n", i+1, step.Title)
		for _, detail := range step.Details {
			fmt.Fprintln(env.Out, "      ", detail)
		}
	}
	for _, note := range notes {
		fmt.Fprintln(env.Out, note)
	}
	if c.dryRun {
		fmt.Fprintln(env.Out, "Dry run: nothing was changed.")
		return nil
	}
	if !c.yes {
		if err := ask(ctx, env); err != nil {
			return err
		}
	}
	fmt.Fprintln(env.Out)
	for i, step := range plan {
		if err := step.Run(ctx); err != nil && len(plan) == 1 {
			return err
		} else if err != nil {
			return fmt.Errorf("%w\nStopped at step %d of %d. Run the same command again to go on", err, i+1, len(plan))
		}
	}
	return nil
}

func ask(ctx context.Context, env *cli.Env) error {
	fmt.Fprint(env.ErrOut, "Go ahead? [y/N] ")
	answers := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(env.In).ReadString('\n')
		answers <- line
	}()
	reason := "nothing was changed"
	select {
	case answer := <-answers:
		switch strings.ToLower(strings.TrimSpace(answer)) {
		case "y", "yes":
			return nil
		}
		if answer == "" {
			fmt.Fprintln(env.ErrOut)
			reason = "there was no answer, so nothing was changed. In a script, pass --yes"
		}
	case <-ctx.Done():
		fmt.Fprintln(env.ErrOut)
	}
	return &cli.ExitError{Status: cli.StatusNo, Err: errors.New(reason)}
}
