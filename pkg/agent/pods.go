package agent

import (
	"context"
	"net/netip"
	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/agent/follow"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/podinfo"
)

// pod is a Pod that is bound to this node.
type pod struct {
	podFacts
	// addressesSince is when the status first showed these addresses.
	addressesSince time.Time
	// released lists the devices that the pod has given up, which its status may
	// be slow to show.
	released []int
}

// podFacts is what the agent needs of the object.
type podFacts struct {
	name types.NamespacedName
	uid  types.UID
	// mirrorOf is the UID that the runtime knows a static pod by.
	mirrorOf    string
	created     time.Time
	labels      labels.Set
	ports       []v1alpha1.NamedPort
	addresses   []netip.Addr
	networked   bool
	terminating bool
}

func factsOf(object *corev1.Pod) podFacts {
	return podFacts{
		name: types.NamespacedName{Namespace: object.Namespace, Name: object.Name}, uid: object.UID,
		mirrorOf: object.Annotations[corev1.MirrorPodAnnotationKey], created: object.CreationTimestamp.Time,
		labels: object.Labels, ports: podinfo.NamedPorts(object), addresses: podinfo.Addresses(object),
		networked: podinfo.Networked(object), terminating: object.DeletionTimestamp != nil,
	}
}

// updated returns a pod with new facts. It takes the place of p, which may be nil.
func (p *pod) updated(facts podFacts) *pod {
	if p == nil || p.uid != facts.uid {
		p = &pod{}
	}
	if !slices.Equal(p.addresses, facts.addresses) {
		p.addressesSince = time.Now()
	}
	p.podFacts = facts
	return p
}

func (a *Agent) followPods(ctx context.Context) {
	selector := fields.OneTermEqualSelector("spec.nodeName", a.options.NodeName).String()
	follow.Run(ctx, a.core.RESTClient(), "pods", selector, follow.Handler[corev1.Pod]{
		Put: func(object *corev1.Pod) {
			facts := factsOf(object)
			a.changePods(func() bool {
				old := a.pods[facts.name]
				if old != nil && reflect.DeepEqual(old.podFacts, facts) {
					return false
				}
				a.pods[facts.name] = old.updated(facts)
				return true
			})
		},
		Delete: func(object *corev1.Pod) {
			a.changePods(func() bool {
				delete(a.pods, types.NamespacedName{Namespace: object.Namespace, Name: object.Name})
				return true
			})
		},
		Replace: func(objects []*corev1.Pod) {
			a.changePods(func() bool {
				pods := make(map[types.NamespacedName]*pod, len(objects))
				for _, object := range objects {
					facts := factsOf(object)
					pods[facts.name] = a.pods[facts.name].updated(facts)
				}
				a.pods = pods
				return true
			})
		},
	})
}

// changePods runs an edit under the lock, and acts on it if it changed anything.
func (a *Agent) changePods(edit func() bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if edit() {
		_ = a.commitPods() // upkeep tries again
		a.nudge()
	}
}
