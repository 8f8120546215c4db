// Package suite_test runs the upstream suite on the cluster that KUBECONFIG
// names. It is a module of its own to keep controller-runtime out of Picket's.
package suite_test

import (
	"flag"
	"os"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/network-policy-api/conformance/tests"
	"sigs.k8s.io/network-policy-api/conformance/utils/config"
	"sigs.k8s.io/network-policy-api/conformance/utils/suite"
)

var probeTimeout = flag.Duration("probe-timeout", 500*time.Millisecond, "How long a probe waits for its answer. Upstream's default is 3s.")

func TestConformance(t *testing.T) {
	must := func(err error) {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
	}
	if os.Getenv("KUBECONFIG") == "" {
		t.Fatal("KUBECONFIG is not set: run make test-conformance")
	}
	cluster, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	must(err)
	cluster.QPS = -1
	objects, err := client.New(cluster, client.Options{})
	must(err)
	must(v1beta1.Install(objects.Scheme()))
	clientset, err := kubernetes.NewForConfig(cluster)
	must(err)

	s := suite.New(suite.Options{
		Client: objects, ClientSet: clientset, KubeConfig: *cluster, EnableAllSupportedFeatures: true,
		TimeoutConfig: config.TimeoutConfig{RequestTimeout: *probeTimeout, PokeInterval: 50 * time.Millisecond},
	})
	s.Setup(t)
	s.Run(t, tests.ConformanceTests)
}
