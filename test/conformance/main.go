// Command conformance installs Picket on a lab with kubelets, and runs the
// upstream ClusterNetworkPolicy suite there. Its arguments go to the suite's
// test binary. Run it with make test-conformance.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"picket.dev/picket/test/lab"
)

// agnhostImage is the name that the suite's pods ask for.
const agnhostImage = "registry.k8s.io/e2e-test-images/agnhost:2.45"

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	l, err := lab.Start(ctx, lab.Options{Kubelet: true, Progress: os.Stderr, Nodes: []lab.NodeOptions{{}, {Bridged: true}}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.Close()) }()

	standIn, err := l.Busybox(ctx)
	if err != nil {
		return err
	}
	standIn.Programs["/agnhost"] = l.Path("bin/conformance/agnhost")
	// The pods' commands are single ones, given to bash -c.
	standIn.Programs["/bin/bash"] = standIn.Programs["/agnhost"]
	fmt.Fprintln(os.Stderr, "Installing Picket")
	if err := errors.Join(l.LoadImage(ctx, agnhostImage, standIn), l.InstallClusterPolicyCRD(ctx), l.InstallPicket(ctx)); err != nil {
		return err
	}
	suite := l.Control.Command(ctx, l.Path("bin/conformance/suite"), append([]string{"-test.v"}, os.Args[1:]...)...)
	suite.Stdout, suite.Stderr = os.Stdout, os.Stderr
	return l.Control.Enter(suite.Run)
}
