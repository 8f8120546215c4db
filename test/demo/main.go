// Command picket-demo shows NetworkPolicy at work on a two-node cluster that it
// starts in Linux namespaces. Run it with make demo.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"picket.dev/picket/test/lab"
)

const usage = `Usage:
  picket-demo [--keep]               run the demo; --keep leaves the cluster up until Ctrl-C
  picket-demo kubectl ARG...         run kubectl against the cluster that is up
  picket-demo exec NAME COMMAND...   run one of this machine's programs in a pod or on a node
`

func main() {
	keep := flag.Bool("keep", false, "")
	flag.Usage = func() { fmt.Fprint(os.Stderr, usage) }
	flag.Parse()
	// While another program runs in the foreground, Ctrl-C is its to handle.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	var err error
	switch args := flag.Args(); {
	case len(args) == 0:
		err = run(ctx, *keep)
	case args[0] == "kubectl":
		err = visit(controlPlane, args)
	case args[0] == "exec" && len(args) > 2:
		err = visit(args[1], args[2:])
	default:
		flag.Usage()
		os.Exit(2)
	}
	stop()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && flag.NArg() > 0 {
		os.Exit(exit.ExitCode())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "picket-demo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, keep bool) (err error) {
	l, err := lab.Start(ctx, lab.Options{Nodes: make([]lab.NodeOptions, 2), Picket: true, Progress: os.Stdout})
	if err != nil {
		return err
	}
	defer func() {
		if err != nil && ctx.Err() == nil {
			fmt.Fprint(os.Stderr, l.LogTails())
		}
		fmt.Println("\nStopping the cluster")
		err = errors.Join(err, l.Close())
	}()
	shop, err := openShop(ctx, l)
	if err != nil {
		return err
	}
	if err := shop.tour(ctx); err != nil || !keep {
		return err
	}
	return shop.stayUp(ctx)
}
