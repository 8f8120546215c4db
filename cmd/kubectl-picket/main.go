// Command kubectl-picket is Picket's plugin for kubectl.
package main

import (
	"github.com/spf13/cobra"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/cli/await"
	"picket.dev/picket/pkg/cli/insight"
	"picket.dev/picket/pkg/cli/lifecycle"
)

var plugin = cli.Plugin{
	Name:  "kubectl-picket",
	Short: "Install Picket, and see what network policies do",
	Commands: []func(*cli.Env) *cobra.Command{
		lifecycle.Install,
		lifecycle.Status,
		lifecycle.Uninstall,
		await.Wait,
		insight.Flows,
		insight.Explain,
		insight.Matrix,
		insight.Diff,
		insight.Lint,
		insight.Suggest,
	},
}

func main() { plugin.Main() }
