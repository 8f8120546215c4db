// Command kubectl-picket is Picket's plugin for kubectl.
package main

import (
	"github.com/spf13/cobra"

	"picket.dev/picket/pkg/cli"
)

var plugin = cli.Plugin{
	Name:     "kubectl-picket",
	Short:    "Install Picket, and see what network policies do",
	Commands: []func(*cli.Env) *cobra.Command{
		// One line a command.
	},
}

func main() { plugin.Main() }
