// Package cli is what the commands of the kubectl plugins share: the cluster's
// flags and clients, the standard streams, and exit statuses. Each group of
// commands is a package below this one. All of it builds for macOS and Windows.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // the providers that kubectl knows
	"k8s.io/client-go/rest"

	"picket.dev/picket/pkg/generated/clientset/versioned"
	"picket.dev/picket/pkg/version"
)

// Env is a command's surroundings. Its flags are parsed by the time RunE runs.
type Env struct {
	genericiooptions.IOStreams
	// Flags are kubectl's: --kubeconfig, --context, -n and the rest.
	Flags *genericclioptions.ConfigFlags
}

// Clients reach one cluster.
type Clients struct {
	Config  *rest.Config
	Kube    kubernetes.Interface
	Picket  versioned.Interface
	Dynamic dynamic.Interface
}

// Clients returns clients for the cluster that the flags name. It sends nothing.
func (e *Env) Clients() (*Clients, error) {
	config, err := e.Flags.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	config.UserAgent = "kubectl-picket/" + version.Version
	config.QPS = -1 // A command makes few requests, and the server's fairness paces them.
	http, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	c := &Clients{Config: config}
	if c.Kube, err = kubernetes.NewForConfigAndClient(config, http); err != nil {
		return nil, err
	}
	if c.Picket, err = versioned.NewForConfigAndClient(config, http); err != nil {
		return nil, err
	}
	c.Dynamic, err = dynamic.NewForConfigAndClient(config, http)
	return c, err
}

// Namespace returns the value of -n, or else the kubeconfig's namespace.
func (e *Env) Namespace() (string, error) {
	namespace, _, err := e.Flags.ToRawKubeConfigLoader().Namespace()
	return namespace, err
}

// PicketNamespace returns where Picket is installed: the value of -n, or else kube-system.
func (e *Env) PicketNamespace() string { return cmp.Or(*e.Flags.Namespace, "kube-system") }

// Exit statuses, as diff and grep use them.
const (
	// StatusNo means that the command worked, and its answer is no: a flow is
	// denied, a node is unhealthy, a wait timed out.
	StatusNo = 1
	// StatusFailed means that there is no answer. Any plain error gives it.
	StatusFailed = 2
)

// ExitError ends the program with a status of its own.
type ExitError struct {
	Status int
	// Err is printed, unless it is nil because the output has said it all.
	Err error
}

// ErrNo ends the program with StatusNo and prints nothing.
var ErrNo = &ExitError{Status: StatusNo}

func (e *ExitError) Error() string {
	if e.Err == nil {
		return fmt.Sprint("exit status ", e.Status)
	}
	return e.Err.Error()
}

func (e *ExitError) Unwrap() error { return e.Err }

// Plugin describes a kubectl plugin.
type Plugin struct {
	// Name is the program's, such as kubectl-picket.
	Name     string
	Short    string
	Commands []func(*Env) *cobra.Command
}

// Main runs the plugin on the process's arguments and streams, and exits.
func (p Plugin) Main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal kills.
	os.Exit(p.Run(ctx, genericiooptions.IOStreams{In: os.Stdin, Out: os.Stdout, ErrOut: os.Stderr}, os.Args[1:]))
}

// Run runs the plugin and returns its exit status.
func (p Plugin) Run(ctx context.Context, streams genericiooptions.IOStreams, args []string) int {
	root := &cobra.Command{
		Use:           p.Name,
		Short:         p.Short,
		Version:       version.Version,
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: strings.ReplaceAll(p.Name, "-", " ")},
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetArgs(args)
	root.SetIn(streams.In)
	root.SetOut(streams.Out)
	root.SetErr(streams.ErrOut)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w\nSee '%s --help'", err, cmd.CommandPath())
	})
	env := &Env{IOStreams: streams, Flags: genericclioptions.NewConfigFlags(true)}
	env.Flags.AddFlags(root.PersistentFlags())
	for _, command := range p.Commands {
		root.AddCommand(command(env))
	}

	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	exit, ok := errors.AsType[*ExitError](err)
	if !ok {
		exit = &ExitError{Status: StatusFailed, Err: err}
	}
	if exit.Err != nil {
		fmt.Fprintln(streams.ErrOut, "error:", err)
	}
	return exit.Status
}
