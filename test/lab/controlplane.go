package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"picket.dev/picket/pkg/generated/clientset/versioned"
)

const etcdURL = "http://127.0.0.1:2379"

func (l *Lab) startControlPlane(ctx context.Context) (err error) {
	l.Etcd, err = l.Control.Start("etcd", "etcd", "--data-dir=/run/etcd", "--unsafe-no-fsync", "--log-level=warn",
		"--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL, "--listen-peer-urls=http://127.0.0.1:2380",
		"--heartbeat-interval=20", "--election-timeout=100", "--quota-backend-bytes=8589934592")
	if err != nil {
		return err
	}
	if err := l.writeCredentials(); err != nil {
		return err
	}
	if err := l.makeClients(); err != nil {
		return err
	}
	err = l.Etcd.waitUntil(ctx, func(ctx context.Context) error {
		_, err := l.Control.Get(ctx, etcdURL+"/health")
		return err
	})
	if err != nil {
		return err
	}
	key := filepath.Join(l.Dir, keyFile)
	// These wait for controllers that the lab does not run.
	unusedAdmission := "TaintNodesByCondition"
	if !l.options.Kubelet {
		unusedAdmission += ",ServiceAccount"
	}
	l.APIServer, err = l.Control.Start("kube-apiserver", "kube-apiserver", append([]string{
		"--etcd-servers=" + etcdURL,
		"--advertise-address=" + l.Control.Addr(IPv4).String(),
		"--service-cluster-ip-range=" + serviceCIDRs,
		"--tls-cert-file=" + filepath.Join(l.Dir, certFile),
		"--tls-private-key-file=" + key,
		"--token-auth-file=" + filepath.Join(l.Dir, tokenFile),
		"--enable-bootstrap-token-auth",
		"--client-ca-file=" + filepath.Join(l.Dir, certFile),
		"--authorization-mode=Node,RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + key,
		"--service-account-signing-key-file=" + key,
		"--allow-privileged",
		"--kubelet-preferred-address-types=InternalIP",
		"--disable-admission-plugins=" + unusedAdmission,
	}, l.options.APIServerFlags...)...)
	if err != nil {
		return err
	}
	return l.waitForAPIServer(ctx)
}

func (l *Lab) makeClients() (err error) {
	if l.Config, err = l.RESTConfig(l.Kubeconfig); err != nil {
		return err
	}
	client, err := rest.HTTPClientFor(l.Config)
	if err != nil {
		return err
	}
	if l.Client, err = kubernetes.NewForConfigAndClient(l.Config, client); err != nil {
		return err
	}
	if l.Picket, err = versioned.NewForConfigAndClient(l.Config, client); err != nil {
		return err
	}
	l.Dynamic, err = dynamic.NewForConfigAndClient(l.Config, client)
	return err
}

func (l *Lab) waitForAPIServer(ctx context.Context) error {
	return l.APIServer.waitUntil(ctx, func(ctx context.Context) error {
		return l.Client.CoreV1().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
	})
}

// StopAPIServer kills the API server. etcd keeps its data.
func (l *Lab) StopAPIServer() { l.APIServer.Kill() }

// StartAPIServer ends an outage, and returns when the server is ready.
func (l *Lab) StartAPIServer(ctx context.Context) error {
	if err := l.APIServer.Start(); err != nil {
		return err
	}
	return l.waitForAPIServer(ctx)
}

// ExpireWatches restarts the API server with its history compacted, so that
// every watcher is told "410 Gone" and has to list again.
func (l *Lab) ExpireWatches(ctx context.Context) error {
	l.StopAPIServer()
	// Two writes put the compaction past the revision that follows any that a client has seen.
	var put struct{ Header struct{ Revision string } }
	for range 2 {
		answer, err := l.Control.request(ctx, http.MethodPost, etcdURL+"/v3/kv/put", `{"key":"bGFi"}`)
		if err != nil {
			return err
		}
		if err := json.Unmarshal([]byte(answer), &put); err != nil {
			return err
		}
	}
	compaction := fmt.Sprintf(`{"revision":%q}`, put.Header.Revision)
	if _, err := l.Control.request(ctx, http.MethodPost, etcdURL+"/v3/kv/compaction", compaction); err != nil {
		return err
	}
	return l.StartAPIServer(ctx)
}

func (l *Lab) startControllerManager(ctx context.Context) error {
	controllers := "endpointslice-controller,endpointslice-mirroring-controller,namespace-controller,garbage-collector-controller"
	if l.options.Kubelet {
		// Not the node controller, which would take a busy machine for a dead node.
		controllers += ",deployment,replicaset,daemonset,statefulset,job,disruption,serviceaccount,root-ca-cert-publisher," +
			"clusterrole-aggregation,validatingadmissionpolicy-status-controller,bootstrapsigner,csrapproving,csrsigning"
	}
	p, err := l.Control.Start("kube-controller-manager", "kube-controller-manager", "--kubeconfig="+l.Kubeconfig,
		"--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=1000",
		"--root-ca-file="+filepath.Join(l.Dir, certFile), "--controllers="+controllers,
		"--cluster-signing-cert-file="+filepath.Join(l.Dir, certFile), "--cluster-signing-key-file="+filepath.Join(l.Dir, keyFile))
	if err != nil {
		return err
	}
	return p.waitUntil(ctx, func(context.Context) error {
		if !strings.Contains(p.Log(), "Caches are synced") {
			return errors.New("no cache is synced yet")
		}
		return nil
	})
}

// startScheduler returns when pods can be created in the default namespace.
func (l *Lab) startScheduler(ctx context.Context) error {
	p, err := l.Control.Start("kube-scheduler", "kube-scheduler", "--kubeconfig="+l.Kubeconfig, "--leader-elect=false", "--secure-port=0")
	if err != nil {
		return err
	}
	return p.waitUntil(ctx, func(ctx context.Context) error {
		_, err := l.Client.CoreV1().ServiceAccounts("default").Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

// Kubectl runs kubectl as the administrator and returns its standard output.
func (l *Lab) Kubectl(ctx context.Context, args ...string) (string, error) {
	return l.Control.Run(ctx, "kubectl", args...)
}

// Apply is kubectl apply of YAML documents. Client is far quicker.
func (l *Lab) Apply(ctx context.Context, manifest string) error {
	cmd := l.Control.Command(ctx, "kubectl", "apply", "-f", "-")
	cmd.Stdin = strings.NewReader(manifest)
	_, err := output(l.Control.Enter, cmd)
	return err
}
