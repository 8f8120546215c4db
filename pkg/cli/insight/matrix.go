package insight

import (
	"errors"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/insight/reach"
)

// gridWidth is the widest grid that is still easier to read than a list.
const gridWidth = 132

func addBy(cmd *cobra.Command) *string {
	return addChoice(cmd, "by", "", "What to group pods by", "workload", "namespace")
}

// Matrix returns the matrix command.
func Matrix(env *cli.Env) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "matrix",
		Short: "Show who can reach whom",
		Long: `Show who can open connections to whom, and on which ports. With -n, only connections with an end in that namespace.
The table is a grid if that fits, and otherwise a list. The HTML page has a graph, a filter and the reason behind each cell.`,
		Example: `  kubectl picket matrix -n shop
  kubectl picket matrix --by namespace -o html > matrix.html
  kubectl picket matrix -f manifests/ -o json`,
		Args: cobra.NoArgs,
	}
	s, by, scope, audit := newSource(env, cmd, insteadOfCluster), addBy(cmd), addAllNamespaces(env, cmd), addEnforceAudit(cmd)
	format := addChoice(cmd, "output", "o", "The format", "table", "list", "json", "html")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		m, err := s.model(cmd.Context())
		if err != nil {
			return err
		}
		if err := checkScope(scope(), m); err != nil {
			return err
		}
		matrix, err := reach.NewMatrix(reach.State{Model: m, Audit: *audit}, reach.Options{ByNamespace: *by == "namespace", Namespace: scope()})
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(matrix.Groups, func(g reach.Group) bool {
			return g.Kind != reach.KindAddresses && (scope() == "" || g.Namespace == scope())
		}) {
			return errors.New("there is no pod or workload to show")
		}
		switch *format {
		case "json":
			return matrix.WriteJSON(env.Out)
		case "html":
			return matrix.WriteHTML(env.Out)
		case "table":
			if grid, fits := matrix.Grid(gridWidth); fits {
				_, err := io.WriteString(env.Out, grid)
				return err
			}
		}
		return matrix.WriteList(env.Out)
	}
	return cmd
}
