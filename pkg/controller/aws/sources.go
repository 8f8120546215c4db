package aws

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/apiclient"
	"picket.dev/picket/pkg/controller/aws/plan"
	"picket.dev/picket/pkg/controller/feed"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/translate"
)

const networkPolicies = "networkpolicies"

func (c *Controller) sourceFeeds() []*feed.Feed {
	clients, scope, only := c.clients, c.options.Namespace, ""
	if scope != "" {
		only = "metadata.name=" + scope
	}
	return []*feed.Feed{
		feed.New(c.hub, feed.From(clients.Core, "pods", scope, ""),
			func(pod *corev1.Pod) *resolve.PodFacts { return plan.TrimPod(pod, c.options.TrustAnnotation) },
			feed.ByKey(func(key types.NamespacedName, pod *resolve.PodFacts) { c.resolver.SetPod(key.Namespace, key.Name, pod) })),
		feed.New(c.hub, feed.From(clients.Core, "namespaces", "", only), resolve.TrimNamespace,
			feed.ByKey(func(key types.NamespacedName, namespace *resolve.Namespace) {
				c.resolver.SetNamespace(key.Name, namespace)
			})),
		feed.New(c.hub, feed.From(clients.Networking, networkPolicies, scope, ""), trimPolicy, feed.ByKey(c.setPolicy)),
		feed.New(c.hub, feed.From(clients.Core, "services", scope, ""), plan.TrimService, feed.ByKey(c.planner.SetService)),
		feed.New(c.hub, feed.From(clients.Discovery, "endpointslices", scope, ""), plan.TrimSlice,
			feed.ByKey(func(key types.NamespacedName, slice *plan.Slice) { c.planner.SetSlice(time.Now(), key, slice) })),
	}
}

// clusterPolicyFeed only warns. Nothing waits for it.
func (c *Controller) clusterPolicyFeed() *feed.Feed {
	source := feed.From(c.clients.Policy, apiclient.ClusterPolicies, "", "")
	source.Optional = true
	return feed.New(c.hub, source, (*policyv1beta1.ClusterNetworkPolicy).GetUID, feed.ByKey(func(key types.NamespacedName, uid types.UID) {
		if uid != "" {
			c.clients.Warn(v1alpha1.Source{Kind: translate.KindClusterNetworkPolicy, Name: key.Name, UID: uid},
				ReasonLost, "the format has no tiers and no denials, so none of the policy is enforced")
		}
	}))
}

type networkPolicy struct {
	policy     *v1alpha1.Policy
	finalizers []string
}

func trimPolicy(source *networkingv1.NetworkPolicy) networkPolicy {
	// A deletion in the foreground waits for the policy's objects to go.
	if source.DeletionTimestamp != nil && slices.Contains(source.Finalizers, metav1.FinalizerDeleteDependents) {
		return networkPolicy{finalizers: source.Finalizers}
	}
	return networkPolicy{translate.NetworkPolicy(source), source.Finalizers}
}

func (c *Controller) setPolicy(name types.NamespacedName, source networkPolicy) {
	c.resolver.SetPolicy(resolve.PolicyKey{Kind: translate.KindNetworkPolicy, Namespace: name.Namespace, Name: name.Name}, source.policy)
	delete(c.holders, name)
	if at := slices.Index(source.finalizers, awsv1alpha1.Finalizer); at >= 0 {
		c.holders[name] = at
		c.finalized.Add(name)
	}
}

// release takes AWS's finalizer off a policy. It does not wait for a deletion,
// which may come when no controller of this format runs any more.
func (c *Controller) release(ctx context.Context, name types.NamespacedName) error {
	c.hub.Lock()
	at, holds := c.holders[name]
	c.hub.Unlock()
	if !holds {
		return nil
	}
	patch := fmt.Appendf(nil, `[{"op":"test","path":"/metadata/finalizers/%d","value":%q},{"op":"remove","path":"/metadata/finalizers/%[1]d"}]`, at, awsv1alpha1.Finalizer)
	err := c.clients.Networking.Patch(types.JSONPatchType).Namespace(name.Namespace).Resource(networkPolicies).Name(name.Name).
		Timeout(apiclient.WriteTimeout).Body(patch).Do(ctx).Error()
	if err == nil || apierrors.IsNotFound(err) {
		return nil
	}
	klog.ErrorS(err, "Cannot release AWS's finalizer; retrying", "policy", name)
	return err
}
