// picket-controller resolves network policies and publishes them for the agents.
package main

import (
	"context"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	componentconfig "k8s.io/component-base/config"
	componentoptions "k8s.io/component-base/config/options"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/controller"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/daemon"
)

func main() {
	err := newCommand().Execute()
	klog.Flush()
	if err != nil {
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:          "picket-controller",
		Short:        "Resolve network policies and publish them for Picket's agents",
		SilenceUsage: true,
	}
	options := controller.Options{Election: componentconfig.LeaderElectionConfiguration{
		LeaderElect:       true,
		LeaseDuration:     metav1.Duration{Duration: 15 * time.Second},
		RenewDeadline:     metav1.Duration{Duration: 10 * time.Second},
		RetryPeriod:       metav1.Duration{Duration: 2 * time.Second},
		ResourceName:      "picket-controller",
		ResourceNamespace: ownNamespace(),
	}}
	flags := cmd.Flags()
	flags.IntVar(&options.ChunkSize, "endpoint-chunk-size", publish.DefaultChunkSize, "The most pods in one record. In the AWS format, the most entries in a list, 200 by default.")
	flags.IntVar(&options.Writers, "max-concurrent-reconciles", 16, "The most writes in flight.")
	flags.DurationVar(&options.BatchPeriod, "pod-update-batch-period-duration", publish.DefaultBatchPeriod,
		"The longest that a pod's change waits to share a write. New pods wait only when the write budget is spent.")
	componentoptions.BindLeaderElectionFlags(&options.Election, flags)
	flags.Lookup("leader-elect-resource-lock").Hidden = true // it is always a Lease

	format := daemon.FormatPicket
	flags.Var(&format, "format", "What to publish: PolicyRecords, or AWS's PolicyEndpoints.")
	aws := addAWSFlags(flags, &options)
	cmd.PreRunE = func(*cobra.Command, []string) error { return aws.check(format) }

	daemon.Configure(cmd, "127.0.0.1:9640", func(ctx context.Context, config *rest.Config) (daemon.Service, error) {
		switch {
		case options.ChunkSize < 1 || options.ChunkSize > 1000:
			return nil, errors.New("--endpoint-chunk-size must be from 1 to 1000")
		case options.Writers < 1:
			return nil, errors.New("--max-concurrent-reconciles must be at least 1")
		case options.BatchPeriod < 0:
			return nil, errors.New("--pod-update-batch-period-duration must not be negative")
		case format == daemon.FormatAWS:
			return aws.build(ctx, config, options)
		}
		return controller.New(config, options)
	})
	return cmd
}

// ownNamespace is the pod's namespace, and outside a pod kube-system.
func ownNamespace() string {
	name, err := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
	if err != nil {
		return metav1.NamespaceSystem
	}
	return strings.TrimSpace(string(name))
}
