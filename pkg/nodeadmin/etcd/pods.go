package etcd

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"

	"picket.dev/picket/pkg/podinfo"
)

// ErrNoPods means that the cluster's etcd is not one that kubeadm runs.
var ErrNoPods = errors.New("kube-system has no etcd pod")

// ThroughPods returns a cluster that is reached by running etcdctl in one of
// kubeadm's etcd pods. No certificate leaves the pod.
func ThroughPods(ctx context.Context, config *rest.Config, client kubernetes.Interface) (*Cluster, error) {
	list, err := client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "component=etcd,tier=control-plane"})
	if err != nil {
		return nil, fmt.Errorf("looking for etcd's pods: %w", err)
	}
	if len(list.Items) == 0 {
		return nil, ErrNoPods
	}
	p := &pods{config: config, client: client}
	for _, pod := range list.Items {
		if podinfo.Ready(&pod) {
			p.pods = slices.Insert(p.pods, 0, pod)
		} else {
			p.pods = append(p.pods, pod)
		}
	}
	return &Cluster{p}, nil
}

type pods struct {
	config *rest.Config
	client kubernetes.Interface
	// pods start with the one that last worked.
	pods []corev1.Pod
}

// serverFlag returns the value of a flag on etcd's own command line.
func serverFlag(pod *corev1.Pod, name string) string {
	server := pod.Spec.Containers[0]
	for _, arg := range slices.Backward(slices.Concat(server.Command, server.Args)) {
		if value, ok := strings.CutPrefix(arg, "--"+name+"="); ok {
			return value
		}
	}
	return ""
}

// etcdctl runs in the first pod, and returns its output even if it fails.
func (p *pods) etcdctl(ctx context.Context, endpoints string, args ...string) ([]byte, error) {
	pod := &p.pods[0]
	command := append([]string{
		"etcdctl", "--endpoints=" + endpoints, "--write-out=json",
		"--dial-timeout=" + callTimeout.String(), "--command-timeout=" + callTimeout.String(),
		"--cacert=" + serverFlag(pod, "trusted-ca-file"),
		// A peer's certificate is always good for a client too.
		"--cert=" + serverFlag(pod, "peer-cert-file"), "--key=" + serverFlag(pod, "peer-key-file"),
	}, args...)
	request := p.client.CoreV1().RESTClient().Get().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{Container: pod.Spec.Containers[0].Name, Command: command, Stdout: true, Stderr: true}, scheme.ParameterCodec)
	executor, err := remotecommand.NewWebSocketExecutor(p.config, http.MethodGet, request.URL().String())
	if err != nil {
		return nil, err
	}
	// etcdctl asks endpoints one after another, and has to start first.
	ctx, cancel := context.WithTimeout(ctx, callTimeout*time.Duration(4+strings.Count(endpoints, ",")))
	defer cancel()
	var stdout, stderr bytes.Buffer
	err = executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr})
	if ctx.Err() != nil {
		return nil, fmt.Errorf("etcdctl in %s: %w", pod.Name, ctx.Err()) // The buffers may still be in use.
	}
	if _, said, ok := strings.Cut("\n"+stderr.String(), "\nError: "); ok && err != nil {
		err = errors.New(strings.TrimSpace(said))
	}
	if err != nil {
		err = fmt.Errorf("etcdctl in %s: %w", pod.Name, err)
	}
	return stdout.Bytes(), err
}

func (p *pods) list(ctx context.Context) ([]*pb.Member, []string, error) {
	var errs []error
	for range p.pods {
		out, err := p.etcdctl(ctx, serverFlag(&p.pods[0], "advertise-client-urls"), "member", "list")
		if err == nil {
			var list pb.MemberListResponse
			err := json.Unmarshal(out, &list)
			return list.Members, nil, err
		}
		if strings.Contains(err.Error(), context.DeadlineExceeded.Error()) {
			err = fmt.Errorf("%w (its member is down, or has no quorum)", err)
		}
		errs = append(errs, err)
		p.pods = append(p.pods[1:], p.pods[0])
	}
	return nil, nil, errors.Join(errs...)
}

func (p *pods) statuses(ctx context.Context, endpoints []string) (map[string]*pb.StatusResponse, error) {
	// It fails if any endpoint is silent, and still prints the others' answers.
	out, err := p.etcdctl(ctx, strings.Join(endpoints, ","), "endpoint", "status")
	var answers []struct {
		Endpoint string
		Status   *pb.StatusResponse
	}
	if decodeErr := json.Unmarshal(out, &answers); decodeErr != nil {
		return nil, cmp.Or(err, decodeErr)
	}
	statuses := map[string]*pb.StatusResponse{}
	for _, answer := range answers {
		statuses[answer.Endpoint] = answer.Status
	}
	return statuses, nil
}

func (p *pods) remove(ctx context.Context, endpoint string, id ID) error {
	_, err := p.etcdctl(ctx, endpoint, "member", "remove", id.String())
	return err
}
