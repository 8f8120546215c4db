package lab_test

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/test/lab"
)

const service = `
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: web}
spec:
  ipFamilyPolicy: RequireDualStack
  selector: {app: web}
  ports:
  - {name: tcp, protocol: TCP, port: 80, targetPort: 8080}
  - {name: udp, protocol: UDP, port: 80, targetPort: 8080}
  - {name: sctp, protocol: SCTP, port: 80, targetPort: 8080}
`

func TestCluster(t *testing.T) {
	l := lab.New(t, lab.Options{ControllerManager: true, Nodes: []lab.NodeOptions{
		{NoPicketCNI: true, KubeProxy: lab.IPTables},
		{NoPicketCNI: true, KubeProxy: lab.NFTables, Bridged: true},
	}})
	ctx, core := t.Context(), l.Client.CoreV1()

	t.Run("Services lead to their backends", func(t *testing.T) {
		client := l.Nodes[0].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "client"})
		web := l.Nodes[1].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "web", Labels: map[string]string{"app": "web"}})
		onHost := l.Nodes[0].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "on-host", HostNetwork: true})
		lab.Must(t, l.Apply(ctx, service))
		svc, err := core.Services("shop").Get(ctx, "web", metav1.GetOptions{})
		lab.Must(t, err)
		var probes []lab.Probe
		for _, via := range lab.Addrs(svc.Spec.ClusterIPs...) {
			for _, port := range svc.Spec.Ports {
				for _, from := range []lab.Endpoint{client, web, onHost} {
					probes = append(probes, lab.Probe{From: from, To: web, Protocol: port.Protocol, Port: 8080,
						Via: netip.AddrPortFrom(via, 80), Want: lab.Answered})
				}
			}
		}
		l.MustExpect(t, probes...)
		results, err := l.Probe(ctx, probes...)
		lab.Must(t, err)
		for _, r := range results {
			if r.Server != "shop/web" {
				t.Errorf("%s: arrived at %q", r, r.Server)
			}
		}
	})

	t.Run("a service account has only its rights", func(t *testing.T) {
		_, err := l.Kubectl(ctx, "create", "serviceaccount", "nobody")
		lab.Must(t, err)
		kubeconfig, err := l.ServiceAccountKubeconfig(ctx, "default", "nobody", nil)
		lab.Must(t, err)
		_, err = l.Kubectl(ctx, "--kubeconfig="+kubeconfig, "get", "policyrecords")
		if err == nil || !strings.Contains(err.Error(), `"system:serviceaccount:default:nobody" cannot list`) {
			t.Errorf("got %v", err)
		}
	})

	t.Run("a namespace goes with its pods", func(t *testing.T) {
		pod := l.Nodes[0].MustStartPod(t, lab.PodSpec{Namespace: "brief", Name: "a"})
		lab.Must(t, pod.SetLabels(ctx, map[string]string{"new": "label"}))
		if pod.Object.Labels["new"] != "label" || pod.Object.Status.Phase != corev1.PodRunning || len(pod.Object.Status.PodIPs) != 2 {
			t.Errorf("got %+v", pod.Object)
		}
		lab.Must(t, l.DeleteNamespace(ctx, "brief"))
		if _, err := core.Namespaces().Get(ctx, "brief", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			t.Errorf("the namespace: %v", err)
		}
		if _, err := core.Pods("brief").Get(ctx, "a", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			t.Errorf("the pod: %v", err)
		}
	})

	t.Run("metrics are summed by label", func(t *testing.T) {
		all, err := l.APIServerMetric(ctx, "apiserver_request_total", "verb=POST")
		lab.Must(t, err)
		nodes, err := l.APIServerMetric(ctx, "apiserver_request_total", "verb=POST", "resource=nodes")
		lab.Must(t, err)
		if nodes != 2 || all <= nodes {
			t.Errorf("%v of %v creations were of nodes", nodes, all)
		}
	})

	t.Run("watches expire", func(t *testing.T) {
		list, err := core.Pods("").List(ctx, metav1.ListOptions{})
		lab.Must(t, err)
		lab.Must(t, l.ExpireWatches(ctx))
		lab.Must(t, lab.Eventually(ctx, func(ctx context.Context) error {
			watch, err := core.Pods("").Watch(ctx, metav1.ListOptions{ResourceVersion: list.ResourceVersion})
			if err == nil {
				defer watch.Stop()
				err = apierrors.FromObject((<-watch.ResultChan()).Object)
			}
			if !apierrors.IsResourceExpired(err) {
				return fmt.Errorf("the watch did not expire: %w", err)
			}
			return nil
		}))
	})
}
