// Package lint finds policies that are valid, and probably not what was meant.
package lint

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/printable"
	"picket.dev/picket/pkg/selectorindex"
	"picket.dev/picket/pkg/translate"
)

// Check names a kind of finding.
type Check string

// The checks.
const (
	Fault         Check = "fault"
	NoDNS         Check = "no-dns"
	ClusterIP     Check = "cluster-ip"
	UnknownPort   Check = "unknown-port"
	EmptySelector Check = "empty-selector"
	Shadowed      Check = "shadowed"
	Unprotected   Check = "unprotected"
)

// Checks lists them all, gravest first.
var Checks = []Check{Fault, NoDNS, ClusterIP, UnknownPort, EmptySelector, Shadowed, Unprotected}

// Finding is one thing to look at.
type Finding struct {
	Check Check `json:"check"`
	// Kind, Namespace and Name identify a policy, or the namespace of some pods.
	flowlog.Policy
	Message string `json:"message"`
}

// Options say what to check.
type Options struct {
	// Namespace, if set, leaves out other namespaces and the cluster's policies.
	Namespace string
	Skip      []Check
}

var directions = [...]table.Direction{table.Ingress, table.Egress}

type linter struct {
	*model.Model
	Options
	findings []Finding
	// pods indexes each namespace's pods, one for each set of labels and ports.
	pods map[string]*selectorindex.Labelled[*model.Pod]
	// whole means that the objects come from a cluster, so what they lack does not exist.
	whole bool
}

// Lint checks a model. Policies in audit mode count as enforced.
func Lint(m *model.Model, options Options) ([]Finding, error) {
	l := &linter{Model: m, Options: options, findings: []Finding{}, pods: map[string]*selectorindex.Labelled[*model.Pod]{}}
	m.HoldAll()
	for _, w := range m.Workloads {
		for _, pod := range distinct(w) {
			if l.pods[w.Namespace] == nil {
				l.pods[w.Namespace] = &selectorindex.Labelled[*model.Pod]{}
			}
			l.pods[w.Namespace].Add(pod, pod.Labels)
		}
	}
	l.whole = m.Namespaces[metav1.NamespaceSystem] != nil && m.Namespaces[metav1.NamespaceSystem].UID != ""
	for check, run := range map[Check]func(){
		Fault: l.faults, NoDNS: l.dns, ClusterIP: l.clusterIPs, UnknownPort: l.namedPorts,
		EmptySelector: l.selectors, Shadowed: l.shadows, Unprotected: l.unprotected,
	} {
		if !slices.Contains(options.Skip, check) {
			run()
		}
	}
	slices.SortStableFunc(l.findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(slices.Index(Checks, a.Check), slices.Index(Checks, b.Check)), strings.Compare(a.Namespace, b.Namespace), strings.Compare(a.Name, b.Name))
	})
	return slices.Compact(l.findings), m.Err()
}

// distinct returns a workload's pods, less those on the host's network and those like the one before.
func distinct(w *model.Workload) []*model.Pod {
	return slices.CompactFunc(slices.DeleteFunc(slices.Clone(w.Pods), (*model.Pod).HostNetwork), func(a, b *model.Pod) bool {
		return maps.Equal(a.Labels, b.Labels) && slices.Equal(a.Ports, b.Ports)
	})
}

func (l *linter) inScope(namespace string) bool { return l.Namespace == "" || l.Namespace == namespace }

func (l *linter) report(check Check, policy *v1alpha1.Policy, format string, args ...any) {
	l.findings = append(l.findings, Finding{check, flowlog.PolicyOf(policy), fmt.Sprintf(format, args...)})
}

// reportPods adds a finding for each namespace in which some workloads fail a test.
func (l *linter) reportPods(check Check, fails func(*model.Pod) bool, format string) {
	var names []string
	for i, w := range l.Workloads {
		if l.inScope(w.Namespace) && slices.ContainsFunc(distinct(w), fails) {
			names = append(names, printable.Text(w.Name))
		}
		if len(names) > 0 && (i+1 == len(l.Workloads) || l.Workloads[i+1].Namespace != w.Namespace) {
			where := flowlog.Policy{Kind: "Namespace", Name: w.Namespace}
			l.findings, names = append(l.findings, Finding{check, where, fmt.Sprintf(format, printable.Some(names, 8))}), nil
		}
	}
}

// policies returns those in scope that users wrote.
func (l *linter) policies() []*v1alpha1.Policy {
	return slices.DeleteFunc(slices.Clone(l.Resolved), func(policy *v1alpha1.Policy) bool {
		return policy.Source.Kind == translate.KindNamespace || !l.inScope(policy.Source.Namespace)
	})
}

func (l *linter) eachRule(visit func(policy *v1alpha1.Policy, direction table.Direction, name string, rule *v1alpha1.Rule)) {
	for _, policy := range l.policies() {
		for _, direction := range directions {
			rules := model.RulesOf(policy, direction)
			for i := range rules {
				visit(policy, direction, flowlog.RuleName(direction.String(), i, rules[i].Name), &rules[i])
			}
		}
	}
}

func (l *linter) faults() {
	for _, policy := range l.policies() {
		if policy.Fault != "" {
			l.report(Fault, policy, "%s", printable.Text(policy.Fault))
		}
		mode, set := l.annotations(policy)[translate.ModeAnnotation]
		if set && mode != translate.ModeAudit {
			l.report(Fault, policy, "it is enforced: %s is %q, and only %q has an effect", translate.ModeAnnotation, mode, translate.ModeAudit)
		}
	}
}

func (l *linter) annotations(policy *v1alpha1.Policy) map[string]string {
	if policy.Source.Kind == translate.KindClusterNetworkPolicy {
		return l.ClusterPolicies[policy.Source.Name].Annotations
	}
	return l.Policies[types.NamespacedName{Namespace: policy.Source.Namespace, Name: policy.Source.Name}].Annotations
}

func (l *linter) unprotected() {
	l.reportPods(Unprotected, func(pod *model.Pod) bool { return len(l.PoliciesOf(pod)) == 0 }, "no policy selects the pods of %s")
}
