package aws

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/controller/apiclient"
	"picket.dev/picket/pkg/controller/aws/plan"
	"picket.dev/picket/pkg/controller/feed"
)

// followObjects reads the PolicyEndpoints once, and then watches only their
// metadata. Nearly every event is an echo, and decoding those costs more than
// all else that the controller does.
func (c *Controller) followObjects(ctx context.Context) {
	once, stop := context.WithCancel(ctx)
	defer stop()
	whole := feed.New(c.hub, feed.From(c.clients.AWS, awsv1alpha1.Plural, c.options.Namespace, ""), plan.Trim, feed.Handler[*plan.Chunk]{
		Put:    func(types.NamespacedName, *plan.Chunk) {},
		Delete: func(types.NamespacedName, string) {},
		Replace: func(_ []types.NamespacedName, chunks []*plan.Chunk, _ string) {
			stop()
			for _, chunk := range chunks {
				c.planner.Observe(chunk)
			}
		},
	})
	c.follow(once, whole)

	client := c.clients.Metadata.Resource(awsv1alpha1.SchemeGroupVersion.WithResource(awsv1alpha1.Plural)).Namespace(c.options.Namespace)
	source := feed.Source{Resource: awsv1alpha1.Plural, ListerWatcherWithContext: &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return client.List(ctx, options)
		},
		WatchFuncWithContext: client.Watch,
	}}
	put := func(name types.NamespacedName, version string) {
		c.planner.ObserveVersion(name, version, func() { c.unread.Add(name) })
	}
	c.follow(ctx, feed.New(c.hub, source, (*metav1.PartialObjectMetadata).GetResourceVersion, feed.Handler[string]{
		Put: put,
		Delete: func(name types.NamespacedName, version string) {
			c.planner.ObserveDeletion(name, version)
			c.overtaken(name)
		},
		Replace: func(names []types.NamespacedName, versions []string, listVersion string) {
			c.planner.Relist(names, listVersion)
			c.overtaken(c.reading)
			for i, name := range names {
				put(name, versions[i])
			}
		},
	}))
}

// overtaken has a read done again, if its object may have been deleted under it.
func (c *Controller) overtaken(name types.NamespacedName) {
	if name == c.reading && name.Name != "" {
		c.reading = types.NamespacedName{}
		c.unread.Add(name)
	}
}

// read fetches an object that somebody else has written. One runs at a time.
func (c *Controller) read(ctx context.Context, name types.NamespacedName) error {
	c.hub.Change(func() { c.reading = name })
	var object awsv1alpha1.PolicyEndpoint
	err := c.clients.AWS.Get().Namespace(name.Namespace).Resource(awsv1alpha1.Plural).Name(name.Name).Timeout(apiclient.WriteTimeout).Do(ctx).Into(&object)
	c.hub.Change(func() {
		if err == nil && c.reading == name {
			c.planner.Observe(plan.Trim(&object))
		}
		c.reading = types.NamespacedName{}
	})
	if err == nil || apierrors.IsNotFound(err) {
		return nil
	}
	klog.ErrorS(err, "Cannot read a PolicyEndpoint; retrying", "object", name)
	return err
}
