// Package daemon is what the controller and the agent have in common as
// programs: flags, logging, the API client's settings, and the HTTP endpoints.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	_ "k8s.io/component-base/logs/json/register" // --logging-format=json
	"k8s.io/component-base/metrics/legacyregistry"
	_ "k8s.io/component-base/metrics/prometheus/clientgo"  // rest_client_* and leader_election_*
	_ "k8s.io/component-base/metrics/prometheus/workqueue" // workqueue_*
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/version"
)

// Service is a daemon's own part.
type Service interface {
	// Run works until the context ends, which is no error.
	Run(ctx context.Context) error
	// Ready says what the service is still waiting for, if anything.
	Ready() error
}

type options struct {
	kubeconfig string
	master     string
	endpoint   Endpoint
}

// Endpoint is a place to serve a daemon's health and metrics.
type Endpoint struct {
	Address   string
	SharePort bool
	Profiling bool
}

// Configure adds the common flags to a command and makes it run the service
// that build returns, until SIGTERM or SIGINT.
func Configure(cmd *cobra.Command, bindAddress string, build func(context.Context, *rest.Config) (Service, error)) {
	var opts options
	flags := cmd.Flags()
	flags.StringVar(&opts.kubeconfig, "kubeconfig", "", "Path to a kubeconfig. Empty means the pod's service account.")
	flags.StringVar(&opts.master, "master", "", "URL of the API server, in place of the kubeconfig's or the kubernetes Service's.")
	flags.StringVar(&opts.endpoint.Address, "bind-address", bindAddress, "Host and port that serve /livez, /readyz, /healthz and /metrics.")
	flags.BoolVar(&opts.endpoint.SharePort, "permit-port-sharing", false, "Bind with SO_REUSEPORT, so that replicas on one node can share the port.")
	flags.BoolVar(&opts.endpoint.Profiling, "profiling", false, "Also serve /debug/pprof.")
	logging := logsapi.NewLoggingConfiguration()
	logsapi.AddFlags(logging, flags)

	cmd.Version = version.Version
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		gates := featuregate.NewFeatureGate()
		if err := errors.Join(logsapi.AddFeatureGates(gates), logsapi.ValidateAndApply(logging, gates)); err != nil {
			return err
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()

		config, err := opts.restConfig()
		if err != nil {
			return fmt.Errorf("finding the API server: %w", err)
		}
		config.UserAgent = cmd.Name() + "/" + version.Version
		// Each daemon paces its own writes, and the server's fairness does the rest.
		config.QPS = -1

		klog.InfoS("Starting", "program", cmd.Name(), "version", version.Version)
		service, err := build(ctx, config)
		if err != nil {
			return err
		}
		if err := opts.endpoint.Serve(ctx, service); err != nil {
			return fmt.Errorf("--bind-address: %w", err)
		}
		if err := service.Run(ctx); err != nil {
			return err
		}
		klog.InfoS("Stopped")
		return nil
	}
}

func (o *options) restConfig() (*rest.Config, error) {
	if o.kubeconfig != "" {
		return clientcmd.BuildConfigFromFlags(o.master, o.kubeconfig)
	}
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("no --kubeconfig, and %w", err)
	}
	if o.master != "" {
		config.Host = o.master
	}
	return config, nil
}

// Serve binds the address, and serves there in the background until the process ends.
func (e Endpoint) Serve(ctx context.Context, service Service) error {
	var config net.ListenConfig
	if e.SharePort {
		config.Control = func(_, _ string, conn syscall.RawConn) (err error) {
			controlErr := conn.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
			return errors.Join(controlErr, err)
		}
	}
	listener, err := config.Listen(ctx, "tcp", e.Address)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: e.handler(service), ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }() // a failure shows as a failed liveness probe
	return nil
}

func (e Endpoint) handler(service Service) http.Handler {
	mux := http.NewServeMux()
	ok := func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") }
	mux.HandleFunc("/livez", ok)
	mux.HandleFunc("/healthz", ok)
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, r *http.Request) {
		if err := service.Ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		ok(w, r)
	})
	mux.Handle("/metrics", legacyregistry.Handler())
	if e.Profiling {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	return mux
}
