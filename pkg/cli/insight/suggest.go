package insight

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/insight/flowstream"
	"picket.dev/picket/pkg/insight/inventory"
	"picket.dev/picket/pkg/insight/suggest"
	"picket.dev/picket/pkg/printable"
)

// Suggest returns the suggest command.
func Suggest(env *cli.Env) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "suggest",
		Short: "Write least-privilege policies for a namespace, from recorded flows",
		Long: `Write the NetworkPolicies that allow a namespace's recorded flows and nothing else.
To record, apply a default-deny policy in audit mode, or run flows --allowed, and then use the application.
Connections that were dropped are left out. Read the result first: it allows whoever connected during the recording.`,
		Example: `  kubectl picket suggest -n shop --since 30m > policies.yaml
  kubectl picket suggest -n shop --flows flows.json -f dump.json`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	s, connect := newSource(env, cmd, "Files or folders that give the pods' labels, in place of a cluster."), addAgents(env, cmd)
	saved := flags.StringSlice("flows", nil, "Files of records, as from flows -o json, in place of the agents' logs; - is standard input.")
	since := flags.Duration("since", time.Hour, "Read the agents' logs from this long ago.")
	includeDenied := flags.Bool("include-denied", false, "Also allow the connections that were dropped.")
	format := addChoice(cmd, "output", "o", "The format", "yaml", "json")
	cmd.MarkFlagsMutuallyExclusive("flows", "since")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *since <= 0 {
			return errors.New("--since must be positive")
		}
		namespace, err := s.home(len(s.paths) > 0)
		if err != nil {
			return err
		}
		m, err := s.model(cmd.Context())
		if err != nil {
			return err
		}
		if err := errors.Join(checkScope(namespace, m), s.claimStdin(*saved)); err != nil {
			return err
		}
		suggester := suggest.New(m, namespace)
		suggester.IncludeDenied = *includeDenied
		for _, path := range *saved {
			text, err := inventory.ReadText(path, env.In)
			if err != nil {
				return err
			}
			if flowstream.Saved(text, suggester.Add) == 0 && len(bytes.TrimSpace(text)) > 0 {
				return fmt.Errorf("%s holds no flow records: save them with flows -o json", inventory.Title(path))
			}
		}
		if len(*saved) == 0 {
			agents, err := connect()
			if err != nil {
				return err
			}
			if err := agents.Recent(cmd.Context(), *since, suggester.Add); err != nil {
				return err
			}
		}

		policies := suggester.Policies()
		for _, warning := range suggester.Warnings() {
			s.warn("%s", warning)
		}
		if suggester.Denied > 0 {
			fmt.Fprintf(env.ErrOut, "Left out: %s (see --include-denied).\n", printable.Count(suggester.Denied, "record of a drop", "records of drops"))
		}
		switch {
		case policies == nil:
			return fmt.Errorf("no flows of the namespace %q were recorded: apply a default-deny policy in audit mode or run flows --allowed, and use the application", namespace)
		case *format == "json":
			return writeData(env.Out, *format, map[string]any{"apiVersion": "v1", "kind": "List", "items": policies})
		}
		return suggest.WriteYAML(env.Out, policies)
	}
	return cmd
}
