// Package e2e checks verdicts with real packets, on one three-node cluster that
// its tests take turns to use.
package e2e

import (
	"testing"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/stage"
)

var shared = stage.Stage{Options: lab.Options{
	Nodes: []lab.NodeOptions{
		{KubeProxy: lab.IPTables},
		{KubeProxy: lab.NFTables, Bridged: true},
		{KubeProxy: lab.NFTables},
	},
	Picket:            true,
	ControllerManager: true,
	// Objects from before that validation still hold such CIDRs.
	APIServerFlags: []string{"--feature-gates=StrictIPCIDRValidation=false"},
}}

// cluster is the stage's lab, once a test has a scene.
var cluster *lab.Lab

func TestMain(m *testing.M) { shared.Main(m) }

// describe names a node by what sets it apart.
func describe(node *lab.Node) string {
	return map[bool]string{false: "routed", true: "bridged"}[node.Options.Bridged] + " with " + string(node.Options.KubeProxy)
}
