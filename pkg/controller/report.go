package controller

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/controller/apiclient"
	"picket.dev/picket/pkg/controller/feed"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/translate"
)

// The conditions of a ClusterNetworkPolicy.
const (
	// ConditionAccepted is false when some part is not enforced as written.
	ConditionAccepted = "Accepted"
	// ConditionPublished is true once a checkpoint has given agents this generation.
	ConditionPublished = "Published"
)

// ReasonFaulty is the reason of the Event on a policy that is not enforced as written.
const ReasonFaulty = "PolicyFaulty"

// reporter tells a policy's author what became of it, in Events and conditions.
type reporter struct {
	hub     *feed.Hub
	clients *apiclient.Clients
	queue   workqueue.TypedRateLimitingInterface[string]

	// The ClusterNetworkPolicies and their outcomes, by name. The hub guards them.
	policies map[string]*policyv1beta1.ClusterNetworkPolicy
	outcomes map[string]publish.Outcome
}

func newReporter(hub *feed.Hub, clients *apiclient.Clients) *reporter {
	return &reporter{
		hub: hub, clients: clients,
		queue: workqueue.NewTypedRateLimitingQueueWithConfig(workqueue.DefaultTypedControllerRateLimiter[string](),
			workqueue.TypedRateLimitingQueueConfig[string]{Name: "conditions"}),
		policies: map[string]*policyv1beta1.ClusterNetworkPolicy{},
		outcomes: map[string]publish.Outcome{},
	}
}

func (r *reporter) report(outcome publish.Outcome) {
	source := outcome.Source
	if outcome.Fault != "" {
		r.clients.Warn(source, ReasonFaulty, outcome.Fault)
	}
	if source.Kind == translate.KindClusterNetworkPolicy && r.policies[source.Name] != nil {
		r.outcomes[source.Name] = outcome
		r.queue.Add(source.Name)
	}
}

func (r *reporter) setClusterPolicy(name string, policy *policyv1beta1.ClusterNetworkPolicy) {
	if policy == nil {
		delete(r.policies, name)
		delete(r.outcomes, name)
		return
	}
	r.policies[name] = policy
	if _, known := r.outcomes[name]; known {
		r.queue.AddRateLimited(name) // somebody may have changed its status
	}
}

func (r *reporter) run(ctx context.Context) {
	context.AfterFunc(ctx, r.queue.ShutDown)
	for {
		name, stopped := r.queue.Get()
		if stopped || ctx.Err() != nil {
			return
		}
		switch wrote, err := r.writeConditions(ctx, name); {
		case err != nil:
			klog.ErrorS(err, "Cannot write a ClusterNetworkPolicy's conditions; retrying", "name", name)
			r.queue.AddRateLimited(name)
		case !wrote: // only then, so that a quarrel with another writer slows down
			r.queue.Forget(name)
		}
		r.queue.Done(name)
	}
}

func (r *reporter) writeConditions(ctx context.Context, name string) (wrote bool, err error) {
	r.hub.Lock()
	policy, outcome := r.policies[name], r.outcomes[name]
	r.hub.Unlock()
	if policy == nil || policy.UID != outcome.Source.UID {
		return false, nil
	}
	conditions := slices.Clone(policy.Status.Conditions)
	for _, condition := range conditionsOf(outcome) {
		wrote = meta.SetStatusCondition(&conditions, condition) || wrote
	}
	if !wrote {
		return false, nil
	}
	patch, err := json.Marshal(map[string]any{
		"metadata": map[string]string{"resourceVersion": policy.ResourceVersion},
		"status":   policyv1beta1.ClusterNetworkPolicyStatus{Conditions: conditions},
	})
	if err != nil {
		return false, err
	}
	err = r.clients.Policy.Patch(types.MergePatchType).Resource(apiclient.ClusterPolicies).Name(name).SubResource("status").
		Timeout(apiclient.WriteTimeout).Body(patch).Do(ctx).Error()
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return true, nil // the watch will bring the news
	}
	return true, err
}

func conditionsOf(outcome publish.Outcome) []metav1.Condition {
	generation := outcome.Source.Generation
	accepted := metav1.Condition{
		Type: ConditionAccepted, Status: metav1.ConditionTrue, ObservedGeneration: generation,
		Reason: "Accepted", Message: "Picket supports all of the policy.",
	}
	published := metav1.Condition{
		Type: ConditionPublished, Status: metav1.ConditionTrue, ObservedGeneration: generation,
		Reason: "Enforce", Message: fmt.Sprintf("Generation %d is published for agents to enforce.", generation),
	}
	if outcome.Fault != "" {
		accepted.Status, accepted.Reason, accepted.Message = metav1.ConditionFalse, ReasonFaulty, outcome.Fault
	}
	switch {
	case !outcome.Published:
		published.Status, published.Reason, published.Message = metav1.ConditionFalse, ReasonFaulty, outcome.Fault
	case outcome.Audit:
		published.Reason, published.Message = "Audit", fmt.Sprintf("Generation %d is published for agents to audit, not to enforce.", generation)
	}
	return []metav1.Condition{accepted, published}
}
