package resident

import (
	"context"
	"sync"
	"sync/atomic"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	appsclient "k8s.io/client-go/kubernetes/typed/apps/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"picket.dev/picket/pkg/daemon"
)

// owner follows the agent's DaemonSet. It has to be a watch: deleting the
// manifests takes away the right to ask, but leaves an open watch running.
type owner struct {
	informer cache.Controller
	// seen is closed once it has existed. One that is misnamed is never gone.
	seen chan struct{}
	gone atomic.Bool
}

func newOwner(config *rest.Config, namespace, name string) (*owner, error) {
	client, err := appsclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	o := &owner{seen: make(chan struct{})}
	markSeen := sync.OnceFunc(func() { close(o.seen) })
	observe := func(object any) {
		o.gone.Store(object.(*appsv1.DaemonSet).DeletionTimestamp != nil)
		markSeen()
	}
	_, o.informer = cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType: &appsv1.DaemonSet{},
		ListerWatcher: cache.NewFilteredListWatchFromClient(client.RESTClient(), "daemonsets", namespace, func(options *metav1.ListOptions) {
			options.FieldSelector = "metadata.name=" + name
			daemon.ConsistentList(options)
		}),
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    observe,
			UpdateFunc: func(_, object any) { observe(object) },
			DeleteFunc: func(any) { o.gone.Store(true) },
		},
	})
	return o, nil
}

func (o *owner) wasSeen() bool {
	select {
	case <-o.seen:
		return true
	default:
		return false
	}
}

func (o *owner) waitUntilSeen(ctx context.Context) bool {
	select {
	case <-o.seen:
		return true
	case <-ctx.Done():
		return false
	}
}

func (o *owner) deleted() bool { return o.gone.Load() }
