package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"

	"picket.dev/picket/pkg/controller"
	"picket.dev/picket/pkg/controller/aws"
	"picket.dev/picket/pkg/controller/aws/plan"
	"picket.dev/picket/pkg/daemon"
)

// awsFlags are the flags of AWS's controller, and Picket's own for that format.
type awsFlags struct {
	own, all                      *pflag.FlagSet
	options                       aws.Options
	metricsAddress, healthAddress string
	logLevel                      string
	profiling                     bool
}

func addAWSFlags(all *pflag.FlagSet, common *controller.Options) *awsFlags {
	f := &awsFlags{own: pflag.NewFlagSet("aws", pflag.ContinueOnError), all: all}
	f.own.BoolVar(&f.options.CheckSwitch, "enable-configmap-check", true, "Work only while kube-system/amazon-vpc-cni has enable-network-policy-controller set to true.")
	f.own.StringVar(&f.options.Namespace, "watch-namespace", "", "The only namespace to read. Empty means all.")
	f.own.BoolVar(&f.options.TrustAnnotation, "trust-pod-ip-annotation", false, "Until a pod's status has an address, take it from vpc.amazonaws.com/pod-ips, which the pod's author can write.")
	f.own.Float64Var(&f.options.PodUpdateQPS, "pod-update-qps", aws.DefaultPodUpdateQPS, "How many policies a second may be rewritten for peers and Services that come and go.")
	f.own.BoolVar(&common.Election.LeaderElect, "enable-leader-election", true, "The same as --leader-elect.")
	f.own.StringVar(&f.options.Election.ResourceName, "leader-election-id", aws.LeaseName, "The same as --leader-elect-resource-name.")
	f.own.StringVar(&f.options.Election.ResourceNamespace, "leader-election-namespace", "", "The same as --leader-elect-resource-namespace.")
	f.own.StringVar(&f.metricsAddress, "metrics-bind-addr", ":8080", "Also serve /metrics here. 0, the default with --bind-address, means nowhere.")
	f.own.StringVar(&f.healthAddress, "health-probe-bind-addr", ":8081", "Also serve /healthz and /readyz here. 0, the default with --bind-address, means nowhere.")
	f.own.StringVar(&f.logLevel, "log-level", "info", "info, or debug for -v=4.")
	f.own.BoolVar(&f.profiling, "enable-goprofiling", false, "Serve /debug/pprof on localhost:6060.")
	f.own.VisitAll(func(flag *pflag.Flag) { flag.Usage = "AWS format: " + flag.Usage })
	all.AddFlagSet(f.own)
	return f
}

// check runs before logging is set up.
func (f *awsFlags) check(format daemon.Format) (err error) {
	f.own.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed && format != daemon.FormatAWS {
			err = fmt.Errorf("--%s needs --format=aws", flag.Name)
		}
	})
	switch {
	case err != nil:
		return err
	case !(f.options.PodUpdateQPS > 0): // NaN too
		return errors.New("--pod-update-qps must be positive")
	case f.logLevel == "info":
		return nil
	case f.logLevel == "debug":
		return f.all.Set("v", "4")
	}
	return fmt.Errorf("--log-level must be info or debug, not %q", f.logLevel)
}

func (f *awsFlags) build(ctx context.Context, config *rest.Config, common controller.Options) (daemon.Service, error) {
	if !f.all.Changed("endpoint-chunk-size") {
		common.ChunkSize = plan.DefaultChunkSize
	}
	if !f.all.Changed("leader-elect-resource-name") {
		common.Election.ResourceName = f.options.Election.ResourceName
	}
	common.Election.ResourceNamespace = cmp.Or(f.options.Election.ResourceNamespace, common.Election.ResourceNamespace)
	f.options.Options = common
	service, err := aws.New(config, f.options)
	if err != nil {
		return nil, err
	}

	endpoints := map[string]daemon.Endpoint{}
	for name, address := range map[string]string{"metrics-bind-addr": f.metricsAddress, "health-probe-bind-addr": f.healthAddress} {
		if address != "0" && address != "" && (f.all.Changed(name) || !f.all.Changed("bind-address")) {
			endpoints[name] = daemon.Endpoint{Address: address}
		}
	}
	if f.profiling {
		endpoints["enable-goprofiling"] = daemon.Endpoint{Address: "localhost:6060", Profiling: true}
	}
	for name, endpoint := range endpoints {
		if err := endpoint.Serve(ctx, service); err != nil {
			return nil, fmt.Errorf("--%s: %w", name, err)
		}
	}
	return service, nil
}
