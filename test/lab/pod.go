package lab

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

// PodSpec describes a pod.
type PodSpec struct {
	// Namespace defaults to "default", and is created if it is missing.
	Namespace, Name string
	Labels          map[string]string
	// Ports are declared on the pod's container. Probes start their own servers.
	Ports []corev1.ContainerPort
	// Addrs requests addresses in the node's ranges. A family with none gets any.
	Addrs []netip.Addr
	// Families limits the pod to these. Empty means both.
	Families    []Family
	HostNetwork bool
	// Edit changes the Pod object before it is created.
	Edit func(*corev1.Pod)
}

// Pod is a pod for which the lab plays kubelet. StartPod is Create, NewSandbox,
// Sandbox.Add and Report; Remove is Sandbox.Del, Sandbox.Close and Delete. A
// test may take those steps itself, in any order.
type Pod struct {
	Namespace, Name string
	Node            *Node
	// Object is the pod as of the lab's last write.
	Object *corev1.Pod

	spec    PodSpec
	created bool
	sandbox atomic.Pointer[Sandbox]
}

// NewPod describes a pod of this node, and does nothing yet.
func (n *Node) NewPod(spec PodSpec) *Pod {
	object := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: cmp.Or(spec.Namespace, "default"), Name: spec.Name, Labels: spec.Labels},
		Spec: corev1.PodSpec{
			NodeName:    n.Name,
			HostNetwork: spec.HostNetwork,
			Containers:  []corev1.Container{{Name: "main", Image: "none", Ports: spec.Ports}},
		},
	}
	if spec.Edit != nil {
		spec.Edit(object)
	}
	spec.HostNetwork = object.Spec.HostNetwork
	return &Pod{Namespace: object.Namespace, Name: object.Name, Node: n, Object: object, spec: spec}
}

// StartPod returns a pod that is wired, Running and Ready. It leaves nothing of
// a pod that fails to start.
func (n *Node) StartPod(ctx context.Context, spec PodSpec) (*Pod, error) {
	p := n.NewPod(spec)
	if err := p.Start(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("start pod %s: %w", p, err), p.Remove(ctx))
	}
	return p, nil
}

// Start takes the steps of StartPod that have not been taken.
func (p *Pod) Start(ctx context.Context) error {
	hasAPI := !p.Node.lab.options.NoControlPlane
	if hasAPI && !p.created {
		if err := p.Create(ctx); err != nil {
			return err
		}
	}
	if !p.Object.Spec.HostNetwork {
		if p.Sandbox() == nil {
			if _, err := p.NewSandbox(); err != nil {
				return err
			}
		}
		if s := p.Sandbox(); s.Result == nil {
			if err := s.Add(ctx); err != nil {
				return err
			}
		}
	}
	if !hasAPI {
		return nil
	}
	return p.Report(ctx)
}

func (p *Pod) String() string { return p.Namespace + "/" + p.Name }

// Sandbox returns the pod's latest sandbox, or nil.
func (p *Pod) Sandbox() *Sandbox { return p.sandbox.Load() }

// Addr returns the pod's address, or the zero Addr if it has none.
func (p *Pod) Addr(f Family) netip.Addr {
	if s := p.Sandbox(); s != nil {
		return s.Addr(f)
	}
	if p.spec.HostNetwork {
		return p.Node.Addr(f)
	}
	return netip.Addr{}
}

func (p *Pod) netns() *Netns {
	if s := p.Sandbox(); s != nil {
		return s.Netns
	}
	if p.spec.HostNetwork {
		return p.Node.Netns
	}
	return nil
}

// Do runs fn in the pod's network namespace: see Netns.Do.
func (p *Pod) Do(fn func() error) error {
	ns, err := netnsOf(p)
	if err != nil {
		return err
	}
	return ns.Do(fn)
}

// Run runs a program in the pod's network, with its node's files.
func (p *Pod) Run(ctx context.Context, program string, args ...string) (string, error) {
	ns, err := netnsOf(p)
	if err != nil {
		return "", err
	}
	return output(func(run func() error) error {
		return p.Node.Enter(func() error {
			if err := setns(ns.file, unix.CLONE_NEWNET); err != nil {
				return err
			}
			return run()
		})
	}, p.Node.Command(ctx, program, args...))
}

func (p *Pod) api() typedcorev1.PodInterface { return p.Node.lab.Client.CoreV1().Pods(p.Namespace) }

// Create creates the Pod object, bound to the node and Pending.
func (p *Pod) Create(ctx context.Context) error {
	l := p.Node.lab
	object, err := p.api().Create(ctx, p.Object, metav1.CreateOptions{})
	if apierrors.IsNotFound(err) {
		ns := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: p.Namespace}}
		if _, err := l.Client.CoreV1().Namespaces().Create(ctx, ns, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
		object, err = p.api().Create(ctx, p.Object, metav1.CreateOptions{})
	}
	if err != nil {
		return err
	}
	p.Object, p.created = object, true
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pods[p] = struct{}{}
	return nil
}

// Report writes the pod's status: Running and Ready, with its addresses.
func (p *Pod) Report(ctx context.Context) error {
	status := corev1.PodStatus{
		Phase:      corev1.PodRunning,
		Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
	}
	for _, f := range Families {
		status.HostIPs = append(status.HostIPs, corev1.HostIP{IP: p.Node.Addr(f).String()})
		if addr := p.Addr(f); addr.IsValid() {
			status.PodIPs = append(status.PodIPs, corev1.PodIP{IP: addr.String()})
			status.PodIP = status.PodIPs[0].IP
		}
	}
	status.HostIP = status.HostIPs[0].IP
	return p.patch(ctx, types.MergePatchType, map[string]any{"status": status}, "status")
}

// SetPhase changes the phase alone, so that a finished pod still shows its addresses.
func (p *Pod) SetPhase(ctx context.Context, phase corev1.PodPhase) error {
	return p.patch(ctx, types.MergePatchType, map[string]any{"status": corev1.PodStatus{Phase: phase}}, "status")
}

// SetLabels replaces the pod's labels.
func (p *Pod) SetLabels(ctx context.Context, labels map[string]string) error {
	if labels == nil {
		labels = map[string]string{}
	}
	return p.patch(ctx, types.JSONPatchType, []map[string]any{{"op": "add", "path": "/metadata/labels", "value": labels}})
}

func (p *Pod) patch(ctx context.Context, kind types.PatchType, patch any, subresource ...string) error {
	data, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	object, err := p.api().Patch(ctx, p.Name, kind, data, metav1.PatchOptions{}, subresource...)
	if err == nil {
		p.Object = object
	}
	return err
}

// Terminate starts a graceful deletion, which lasts until Delete.
func (p *Pod) Terminate(ctx context.Context) error {
	return p.api().Delete(ctx, p.Name, metav1.DeleteOptions{})
}

// Delete deletes the Pod object at once, and leaves its sandbox. It spares a
// successor of the same name.
func (p *Pod) Delete(ctx context.Context) error {
	if !p.created {
		return nil
	}
	options := immediately
	options.Preconditions = metav1.NewUIDPreconditions(string(p.Object.UID))
	if err := ignoreNotFound(p.api().Delete(ctx, p.Name, options)); err != nil && !apierrors.IsConflict(err) {
		return err
	}
	p.created = false
	l := p.Node.lab
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.pods, p)
	return nil
}

// Remove tears the sandbox down and deletes the object. It can be repeated.
func (p *Pod) Remove(ctx context.Context) error {
	if s := p.Sandbox(); s != nil && !s.isClosed() {
		if err := errors.Join(s.Del(ctx), s.Close()); err != nil {
			return err
		}
	}
	return p.Delete(ctx)
}
