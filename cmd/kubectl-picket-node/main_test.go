package main

import (
	"os/exec"
	"strings"
	"testing"
)

func TestItsLibrariesReachNoOtherProgram(t *testing.T) {
	const self = "picket.dev/picket/cmd/kubectl-picket-node"
	list := exec.CommandContext(t.Context(), "go", "list", "-buildvcs=false", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "picket.dev/picket/cmd/...")
	list.Stderr = t.Output()
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	programs := map[string]string{}
	for line := range strings.Lines(string(out)) {
		program, dependencies, _ := strings.Cut(line, " ")
		programs[program] = dependencies
	}
	if len(programs) < 5 {
		t.Fatalf("go list found only %d programs", len(programs))
	}
	for _, library := range []string{
		"github.com/gophercloud/", "go.etcd.io/", "k8s.io/cluster-bootstrap/", "k8s.io/kubectl/", "picket.dev/picket/pkg/nodeadmin/",
	} {
		for program, dependencies := range programs {
			if links, want := strings.Contains(dependencies, library), program == self; links != want {
				t.Errorf("%s links %s: %t, want %t", program, library, links, want)
			}
		}
	}
}
