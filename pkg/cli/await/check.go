package await

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/pager"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/controller/resolve"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/pkg/printable"
	"picket.dev/picket/pkg/translate"
)

// waiter follows one policy.
type waiter struct {
	*cli.Clients
	key resolve.PolicyKey

	// subjects are the nodes of the policy's pods, and former those that may
	// have pods which it selected before. Pods are listed once for each version
	// of the record, which is listedFor.
	subjects, former sets.Set[string]
	listedFor        string
}

// progress is the outcome of a check. With neither fault nor pending, the policy is in force.
type progress struct {
	source         v1alpha1.Source
	audit          bool
	nodes          int
	fault, pending string
}

func (w *waiter) check(ctx context.Context) (progress, error) {
	p, err := w.readSource(ctx)
	if err != nil {
		return p, err
	}
	api := w.Picket.PicketV1alpha1()
	// Before the records, so that no honest report is ahead of them.
	reports, err := api.PolicyNodes().List(ctx, metav1.ListOptions{})
	if apierrors.IsNotFound(err) {
		return p, fmt.Errorf("this cluster does not have Picket's CRDs: %w", err)
	} else if err != nil {
		return p, err
	}
	var checkpoint *v1alpha1.PolicyRecord
	record, err := api.PolicyRecords().Get(ctx, publish.PolicyName(w.key), metav1.GetOptions{})
	if err == nil {
		checkpoint, err = api.PolicyRecords().Get(ctx, v1alpha1.CheckpointName, metav1.GetOptions{})
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return p, err
	}
	// The mode is an annotation, so its change leaves the generation as it was.
	if policy := record.Spec.Policy; err != nil || policy == nil || policy.Source != p.source || policy.Audit != p.audit || checkpoint.Spec.Seq < record.Spec.Seq {
		p.pending = fmt.Sprintf("the controller has not published generation %d (see the policy's events and kubectl picket status)", p.source.Generation)
		return p, nil
	}
	if p.fault = record.Spec.Policy.Fault; p.fault != "" {
		return p, nil
	}
	if w.listedFor != record.ResourceVersion {
		if err := w.findNodes(ctx, &record.Spec, reports.Items); err != nil {
			return p, err
		}
		w.listedFor = record.ResourceVersion
	}
	w.judge(&p, &record.Spec, &checkpoint.Spec, reports.Items)
	return p, nil
}

func (w *waiter) readSource(ctx context.Context) (progress, error) {
	resource := networkingv1.SchemeGroupVersion.WithResource("networkpolicies")
	if w.key.Kind == translate.KindClusterNetworkPolicy {
		resource = schema.GroupVersion(policyv1beta1.GroupVersion).WithResource("clusternetworkpolicies")
	}
	object, err := w.Dynamic.Resource(resource).Namespace(w.key.Namespace).Get(ctx, w.key.Name, metav1.GetOptions{})
	source := v1alpha1.Source{Kind: w.key.Kind, Namespace: w.key.Namespace, Name: w.key.Name}
	if err != nil {
		return progress{}, fmt.Errorf("%s: %w", source, err)
	}
	source.UID, source.Generation = object.GetUID(), object.GetGeneration()
	return progress{source: source, audit: object.GetAnnotations()[translate.ModeAnnotation] == translate.ModeAudit}, nil
}

func (w *waiter) findNodes(ctx context.Context, record *v1alpha1.RecordSpec, reports []v1alpha1.PolicyNode) (err error) {
	if w.subjects, err = w.nodesOf(ctx, record.Policy.Subject); err != nil {
		return err
	}
	w.former = sets.New[string]()
	switch {
	case record.SubjectSeq == 0:
	case w.key.Namespace != "":
		w.former, err = w.nodesOf(ctx, v1alpha1.PodSelection{Namespace: w.key.Namespace})
	default:
		for _, report := range reports {
			w.former.Insert(report.Name)
		}
	}
	return err
}

func (w *waiter) nodesOf(ctx context.Context, selection v1alpha1.PodSelection) (sets.Set[string], error) {
	var namespaces sets.Set[string] // nil for any
	if selection.NamespaceSelector != nil {
		options, err := matching(selection.NamespaceSelector)
		if err != nil {
			return nil, err
		}
		list, err := w.Kube.CoreV1().Namespaces().List(ctx, options)
		if err != nil {
			return nil, err
		}
		namespaces = sets.New[string]()
		for _, namespace := range list.Items {
			namespaces.Insert(namespace.Name)
		}
	}
	options, err := matching(selection.PodSelector)
	if err != nil {
		return nil, err
	}
	nodes := sets.New[string]()
	pods := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return w.Kube.CoreV1().Pods(selection.Namespace).List(ctx, options)
	})
	return nodes, pods.EachListItem(ctx, options, func(object runtime.Object) error {
		if pod := object.(*corev1.Pod); podinfo.Networked(pod) && pod.Spec.NodeName != "" && (namespaces == nil || namespaces.Has(pod.Namespace)) {
			nodes.Insert(pod.Spec.NodeName)
		}
		return nil
	})
}

// matching takes nil for everything.
func matching(selector *metav1.LabelSelector) (options metav1.ListOptions, err error) {
	parsed := labels.Everything()
	if selector != nil {
		if parsed, err = metav1.LabelSelectorAsSelector(selector); err != nil {
			return options, err
		}
	}
	return metav1.ListOptions{LabelSelector: parsed.String()}, nil
}

// judge fills p in from the nodes' reports.
func (w *waiter) judge(p *progress, record, checkpoint *v1alpha1.RecordSpec, reports []v1alpha1.PolicyNode) {
	statuses := make(map[string]v1alpha1.NodeStatus, len(reports))
	for _, report := range reports {
		statuses[report.Name] = report.Status
	}
	lagging := map[string][]string{}
	for _, node := range sets.List(w.subjects.Union(w.former)) {
		status, seq := statuses[node], record.SubjectSeq
		if w.subjects.Has(node) {
			seq = record.Seq
		}
		if why := lag(status, seq, checkpoint); why != "" {
			lagging[why] = append(lagging[why], node)
		} else if why := shortfall(status, p); why != "" && w.subjects.Has(node) {
			p.fault = "on " + node + ", " + why
		}
	}
	var groups []string
	for _, why := range slices.Sorted(maps.Keys(lagging)) {
		groups = append(groups, fmt.Sprintf("%s (%s)", printable.Some(lagging[why], 10), printable.Text(why)))
	}
	if p.nodes = w.subjects.Len(); len(groups) > 0 {
		p.pending = "waiting for " + strings.Join(groups, "; ")
	}
}

// lag says why a node does not have the checkpoint numbered seq, if it does not.
func lag(status v1alpha1.NodeStatus, seq int64, latest *v1alpha1.RecordSpec) string {
	enforcing := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionEnforcing)
	switch reached := status.Checkpoint; {
	case enforcing == nil:
		return "no agent has reported"
	case enforcing.Status != metav1.ConditionTrue:
		return enforcing.Message
	// A report from ahead of the controller is from before the records were lost.
	case reached == nil || reached.Seq < seq || reached.Seq > latest.Seq || reached.Term > latest.Term:
		return "at an earlier checkpoint"
	}
	return ""
}

// shortfall says why a node that has a policy does not enforce it, if it does not.
func shortfall(status v1alpha1.NodeStatus, p *progress) string {
	if !p.audit && meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionEnforcing).Reason == v1alpha1.ReasonAuditOnly {
		return "the agent runs with --audit"
	}
	loaded := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionPoliciesLoaded)
	// The message names a few policies and counts the rest, of which this may be one.
	if loaded != nil && loaded.Status != metav1.ConditionTrue && (strings.Contains(loaded.Message, p.source.String()+":") || strings.HasSuffix(loaded.Message, " more")) {
		return loaded.Message
	}
	return ""
}
