// Package aws runs the controller and the agents in AWS's format, with real packets.
package aws

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/controller/aws"
	awsclient "picket.dev/picket/pkg/generated/clientset/aws/typed/aws/v1alpha1"
	"picket.dev/picket/test/cyclonus"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/stage"
)

var shared = stage.Stage{Options: lab.Options{
	Nodes:  []lab.NodeOptions{{}, {Bridged: true}, {}},
	Picket: true, AWSCRD: true,
	// One writer keeps the policies in order, which Settle relies on.
	Controller: lab.DaemonOptions{Flags: []string{
		"--format=aws", "--enable-configmap-check=false", "--bind-address=127.0.0.1:9640",
		"--pod-update-batch-period-duration=0", "--pod-update-qps=10000", "--max-concurrent-reconciles=1", "--endpoint-chunk-size=8",
	}},
	Agent:          lab.DaemonOptions{Flags: []string{"--format=aws"}},
	APIServerFlags: []string{"--feature-gates=StrictIPCIDRValidation=false", "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"},
}}

var (
	every    = flag.Int("every", 1, "run only one in so many of the Cyclonus cases")
	patience = flag.Duration("patience", lab.Timeout, "how long a Cyclonus step may take to come right")
)

func TestMain(m *testing.M) {
	flag.Func("controller", "a program to run in the place of picket-controller, for TestCyclonus and TestSwap", func(program string) error {
		// AWS's leaves the objects of a deleted policy to the garbage collector.
		shared.Options.Controller.Binary, shared.Options.ControllerManager = program, true
		return nil
	})
	shared.Main(m)
}

func TestCyclonus(t *testing.T) {
	var cases []cyclonus.Case
	for i, c := range cyclonus.Load(t) {
		if i%max(1, *every) == 0 {
			cases = append(cases, c)
		}
	}
	shared.Scene(t).Cyclonus(cases, *patience)
}

func TestTheAgentHasNeitherOfAWSsLimits(t *testing.T) {
	s := shared.Scene(t)
	s.Namespace("shop", "")
	s.Pod(1, "shop/web", "app=web")
	s.Pod(2, "shop/db-0", "role=primary")
	s.Pod(2, "shop/db-1", "role=replica")
	allowed, denied := stage.Flows{"web db-0 TCP/158", "web db-0 TCP/100", "web db-1 TCP/101"}, stage.Flows{"web db-0 TCP/101", "outside db-0 TCP/100"}
	s.ExpectOpen(allowed, denied)
	ports := ""
	for i := range 30 {
		ports += fmt.Sprintf("{port: %d},", 100+2*i)
	}
	s.Policy("shop/db", "podSelector: {matchLabels: {role: primary}}, ingress: [{from: [{podSelector: {}}], ports: ["+ports+"]}]")
	s.Expect(allowed, denied)
	waitEvent(s, "db", "24 ports")

	s.Policy("guard", "tier: Admin, priority: 1, subject: {namespaces: {}}")
	waitEvent(s, "guard", "none of the policy is enforced")
}

func eventually(s *stage.Scene, check func(context.Context) error) {
	s.Helper()
	s.Must(lab.Eventually(s.Context(), check))
}

func waitEvent(s *stage.Scene, policy, text string) {
	s.Helper()
	s.Must(s.Lab.WaitEvent(s.Context(), policy, aws.ReasonLost, text))
}

func waitLog(s *stage.Scene, daemon *lab.Daemon, text string) {
	s.Helper()
	eventually(s, func(context.Context) error {
		if !strings.Contains(daemon.Log(), text) {
			return fmt.Errorf("%s has not logged %q", daemon, text)
		}
		return nil
	})
}

// manifestAccount applies the install file, and returns a kubeconfig with its rights.
func manifestAccount(s *stage.Scene) string {
	manifest, err := os.ReadFile(s.Lab.Path("manifests/aws/controller.yaml"))
	s.Must(err)
	s.Must(s.Lab.Apply(s.Context(), string(manifest)))
	config, err := clientcmd.LoadFromFile(s.Lab.Kubeconfig)
	s.Must(err)
	for _, user := range config.AuthInfos {
		user.Impersonate = "system:serviceaccount:kube-system:picket-aws-controller"
	}
	path := filepath.Join(s.Lab.Dir, "picket-aws-controller.kubeconfig")
	s.Must(clientcmd.WriteToFile(*config, path))
	return path
}

// TestTakeover starts from what AWS's controller leaves, with its command line.
func TestTakeover(t *testing.T) {
	s := shared.Scene(t)
	ctx, client := t.Context(), s.Lab.Client
	s.Namespace("shop", "")
	s.Namespace("other", "")
	web, db := s.Pod(1, "shop/web", "app=web"), s.Pod(2, "shop/db", "app=db")
	allowed, denied := stage.Flows{"web db TCP/5432 IPv4"}, stage.Flows{"web db TCP/80", "outside db TCP/5432"}
	s.ExpectOpen(allowed, denied)

	s.StopController()
	s.Policy("other/unwatched", stage.DenyAll)
	s.Policy("shop/db", "podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: 5432}]}]")
	policies := client.NetworkingV1().NetworkPolicies("shop")
	policy, err := policies.Patch(ctx, "db", types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"finalizers":[%q]}}`, awsv1alpha1.Finalizer), metav1.PatchOptions{})
	s.Must(err)
	s.Must(s.Lab.Apply(ctx, fmt.Sprintf(`
apiVersion: networking.k8s.aws/v1alpha1
kind: PolicyEndpoint
metadata:
  namespace: shop
  name: db-x7k2p
  ownerReferences: [{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, name: db, uid: %s, controller: true, blockOwnerDeletion: true}]
spec:
  policyRef: {namespace: shop, name: db}
  podIsolation: [Ingress]
  podSelectorEndpoints: [{namespace: shop, name: db, hostIP: %s, podIP: %s}]
  ingress: [{cidr: %s, ports: [{protocol: TCP, port: 5432}]}]
`, policy.UID, s.Lab.Nodes[1].Addr(lab.IPv4), db.Addr(lab.IPv4), web.Addr(lab.IPv4))))
	s.Lab.MustExpect(t, s.Verdicts(allowed, denied)...)
	leases := client.CoordinationV1().Leases(metav1.NamespaceSystem)
	lease, err := leases.Create(ctx, &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: aws.LeaseName},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("aws"), LeaseDurationSeconds: new(int32(3600))},
	}, metav1.CreateOptions{})
	s.Must(err)

	controller, err := s.Lab.StartController(lab.DaemonOptions{Flags: []string{
		"--format=aws", "--kubeconfig=" + manifestAccount(s), "--enable-configmap-check=true", "--watch-namespace=shop",
		"--enable-leader-election=true", "--leader-election-id=" + aws.LeaseName, "--leader-election-namespace=kube-system",
		"--metrics-bind-addr=127.0.0.1:8080", "--health-probe-bind-addr=127.0.0.1:8081", "--log-level=debug", "--enable-goprofiling",
	}})
	s.Must(err)
	defer controller.Kill()
	waitLog(s, controller, "Working only while")
	for _, url := range []string{"127.0.0.1:8080/metrics", "127.0.0.1:8081/healthz", "127.0.0.1:8081/readyz", "127.0.0.1:6060/debug/pprof/"} {
		_, err := s.Lab.Control.Get(ctx, "http://"+url)
		s.Must(err)
	}
	if strings.Contains(controller.Log(), "Attempting to acquire") {
		t.Fatal("it stands for election while it is switched off")
	}
	configMaps := client.CoreV1().ConfigMaps(metav1.NamespaceSystem)
	_, err = configMaps.Create(ctx, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "amazon-vpc-cni"}, Data: map[string]string{"enable-network-policy-controller": "true"},
	}, metav1.CreateOptions{})
	s.Must(err)
	waitLog(s, controller, "Failed to acquire lease")

	awsClient, err := awsclient.NewForConfig(s.Lab.Config)
	s.Must(err)
	objects := awsClient.PolicyEndpoints("shop")
	s.Throughout(s.Verdicts(allowed, denied), func() {
		lease.Spec.HolderIdentity = nil
		_, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
		s.Must(err)
		// AWS's controller writes one family only.
		s.Lab.MustExpect(t, s.Probes(lab.Answered, stage.Flows{"web db TCP/5432 IPv6"})...)
	})
	expectObjects := func(want string) {
		t.Helper()
		eventually(s, func(ctx context.Context) error {
			list, err := awsClient.PolicyEndpoints("").List(ctx, metav1.ListOptions{FieldSelector: "metadata.namespace!=sentinel"})
			s.Must(err)
			got := ""
			for _, object := range list.Items {
				got += fmt.Sprintf("%s has %d entries;", object.Name, len(object.Spec.Ingress))
			}
			if got != want {
				return errors.New(got)
			}
			return nil
		})
	}
	expectObjects("db-x7k2p has 2 entries;")

	_, err = objects.Patch(ctx, "db-x7k2p", types.MergePatchType, []byte(`{"spec":{"ingress":[{"cidr":"0.0.0.0/0"}]}}`), metav1.PatchOptions{})
	s.Must(err)
	expectObjects("db-x7k2p has 2 entries;")
	s.Must(objects.Delete(ctx, "db-x7k2p", metav1.DeleteOptions{}))
	expectObjects("db-0 has 2 entries;")
	s.Must(policies.Delete(ctx, "db", metav1.DeleteOptions{})) // the finalizer would keep it, and its object
	expectObjects("")

	s.Must(configMaps.Delete(ctx, "amazon-vpc-cni", metav1.DeleteOptions{}))
	exit, cancel := context.WithTimeout(ctx, lab.Timeout)
	defer cancel()
	s.Must(controller.Wait(exit))
}

// TestSwap passes the lease to Picket's controller and back, under traffic.
func TestSwap(t *testing.T) {
	s := shared.Scene(t)
	s.Namespace("shop", "team=shop")
	s.Namespace("other", "")
	s.Pod(1, "shop/web", "app=web")
	s.Pod(2, "shop/db", "app=db")
	s.Pod(3, "other/guest", "app=web")
	allowed := stage.Flows{"web db TCP/5432 IPv4", "guest web TCP/80 IPv4", "web 198.51.100.1 UDP/53"}
	denied := stage.Flows{"web db TCP/80 IPv4", "guest db TCP/5432 IPv4", "db web TCP/80 IPv4", "web 198.51.100.200 UDP/53"}
	s.ExpectOpen(allowed, denied)

	s.StopController()
	start := func(program string) *lab.Daemon {
		controller, err := s.Lab.StartController(lab.DaemonOptions{Binary: program, Flags: []string{
			"--format=aws", "--enable-configmap-check=false", "--metrics-bind-addr=0", "--health-probe-bind-addr=0",
			"--leader-elect=true", "--leader-election-id=swap", "--leader-election-namespace=kube-system",
			"--max-concurrent-reconciles=1",
		}})
		s.Must(err)
		t.Cleanup(controller.Kill)
		return controller
	}
	leader := start(shared.Options.Controller.Binary)
	s.Policy("shop/closed", "policyTypes: [Ingress, Egress]")
	s.Policy("shop/db", "podSelector: {matchLabels: {app: db}}, ingress: [{from: [{namespaceSelector: {matchLabels: {team: shop}}}], ports: [{port: 5432}]}]")
	s.Policy("shop/web", "podSelector: {matchLabels: {app: web}}, ingress: [{ports: [{port: 80}]}], "+
		"egress: [{to: [{podSelector: {}}, {ipBlock: {cidr: 198.51.100.0/24, except: [198.51.100.128/25]}}]}]")
	s.Expect(allowed, denied)
	s.Throughout(s.Verdicts(allowed, denied), func() {
		for _, program := range []string{"", shared.Options.Controller.Binary} {
			next := start(program)
			s.Must(leader.Stop(t.Context()))
			leader = next
			s.Settle()
		}
	})
}

func TestMigrationToPicketsFormatAndBack(t *testing.T) {
	s := shared.Scene(t)
	s.Namespace("shop", "")
	s.Pod(1, "shop/web", "app=web")
	s.Pod(1, "shop/db", "app=db")
	allowed, denied := stage.Flows{"web db TCP/5432"}, stage.Flows{"web db TCP/80", "outside db TCP/5432"}
	s.ExpectOpen(allowed, denied)
	s.Policy("shop/db", "podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {}}], ports: [{port: 5432}]}]")
	s.Expect(allowed, denied)

	s.Throughout(s.Verdicts(allowed, denied), func() {
		controller, err := s.Lab.StartController(lab.DaemonOptions{})
		s.Must(err)
		defer controller.Kill()
		agent := s.Lab.Nodes[0].Agent
		for _, format := range []string{"picket", "aws"} {
			agent.Args = append(agent.Args, "--format="+format)
			s.Must(agent.Restart())
			s.Must(agent.WaitReady(t.Context()))
		}
	})
}
