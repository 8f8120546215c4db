package publish

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/controller/resolve"
)

const (
	// MaxRecordBytes bounds a policy, a batch or a namespace's labels as JSON, safely below etcd's 1.5 MiB.
	MaxRecordBytes = 1 << 20
	// maxItemBytes bounds any one peer, port, label or value as JSON.
	maxItemBytes = 512
	// refusalPeriod is how often a refused policy is offered again, in case an
	// admission rule or the CRD has been mended, or other policies have gone.
	refusalPeriod = time.Minute
)

// revision is one policy's part in a round.
type revision struct {
	source *v1alpha1.Policy
	// last is what the record held before the round.
	last    *v1alpha1.RecordSpec
	outcome Outcome
}

func policyOf(spec *v1alpha1.RecordSpec) *v1alpha1.Policy {
	if spec == nil {
		return nil
	}
	return spec.Policy
}

func (p *Publisher) revisePolicy(key resolve.PolicyKey) {
	r, policy := p.record(PolicyName(key)), p.resolver.Policy(key)
	p.faults.Delete(r.name)
	delete(p.refused, key)
	if policy == nil {
		p.wantPolicy(r, nil)
		p.forget(r)
		return
	}
	v := &revision{source: policy, last: r.want, outcome: Outcome{Source: policy.Source, Published: true, Audit: policy.Audit, Fault: policy.Fault}}
	p.round.policies[r] = v
	if size, over := oversize(policy); over {
		p.wantPolicy(r, p.standIn(v, fmt.Sprintf("it resolves to %d bytes, and the limit is %d", size, MaxRecordBytes)))
	} else if !p.resolver.Affords(policy) {
		p.refused[key] = p.now.Add(refusalPeriod)
		p.wantPolicy(r, p.standIn(v, fmt.Sprintf("with it the policies of its scope would select peers in more than %d different ways", resolve.MaxSets)))
	} else if policy.Fault != "" && policy.Ingress == nil && policy.Egress == nil && v.hasLastVersion() {
		// Nothing of this version could be understood, and it would open its pods.
		v.outcome = Outcome{Source: policy.Source, Fault: "an earlier version stays in force: " + policy.Fault}
	} else {
		p.wantPolicy(r, p.policySpec(policy))
	}
}

func (p *Publisher) wantPolicy(r *record, want *v1alpha1.RecordSpec) {
	if sameFact(r.want, want) {
		if want != nil {
			r.want.Policy = want.Policy // one copy in memory is enough
		}
		return
	}
	p.resolver.Hold(policyOf(want))
	if r.want != nil {
		p.round.superseded = append(p.round.superseded, r.want.Policy)
	}
	if last := policyOf(r.want); last != nil && want != nil {
		if want.SubjectSeq = r.want.SubjectSeq; !equality.Semantic.DeepEqual(last.Subject, want.Policy.Subject) {
			want.SubjectSeq = want.Seq
		}
	}
	p.revise(r, want)
}

func (p *Publisher) policySpec(policy *v1alpha1.Policy) *v1alpha1.RecordSpec {
	spec := &v1alpha1.RecordSpec{Type: v1alpha1.RecordPolicy, Seq: p.history.seq + 1, Summary: summarise(policy), Policy: policy}
	if policy.Tier == v1alpha1.TierNamespace {
		spec.Namespace = policy.Subject.Namespace
	}
	return spec
}

func (v *revision) hasLastVersion() bool {
	last := policyOf(v.last)
	return last != nil && last.Source.UID == v.source.Source.UID && last.Source.Generation != v.source.Source.Generation &&
		(last.Ingress != nil || last.Egress != nil)
}

// standIn returns what to publish in place of a policy that cannot be: its last
// version, if that closes the same pods in the same way, and otherwise a stub.
func (p *Publisher) standIn(v *revision, reason string) *v1alpha1.RecordSpec {
	v.outcome.Published = false
	stub := v.source.Stub("the policy allows nothing, because " + reason)
	if last := policyOf(v.last); v.hasLastVersion() && last.Fault == "" {
		shape := last.Stub(stub.Fault)
		shape.Source = stub.Source
		if equality.Semantic.DeepEqual(shape, stub) {
			v.outcome.Fault = fmt.Sprintf("generation %d stays in force, because %s", last.Source.Generation, reason)
			return v.last
		}
	}
	if _, over := oversize(stub); over {
		if stub.Tier != v1alpha1.TierNamespace {
			v.outcome.Fault = "the policy is not published, because " + reason
			return v.last
		}
		stub.Subject.PodSelector = nil
		stub.Fault = "the policy isolates its whole namespace, because " + reason
	}
	v.outcome.Fault = stub.Fault
	return p.policySpec(stub)
}

// refuse falls back from a policy that the server will not take, and reports
// whether there was anything to fall back to.
func (p *Publisher) refuse(r *record, err error) bool {
	if p.round == nil || p.round.policies[r] == nil || r.want == p.round.policies[r].last {
		return false
	}
	v := p.round.policies[r]
	p.refused[resolve.KeyOf(v.source.Source)] = p.now.Add(refusalPeriod)
	reason := fmt.Sprintf("the API server refused its record: %.300s", err)
	if v.outcome.Published {
		p.wantPolicy(r, p.standIn(v, reason))
		return true
	}
	// The stub was refused too. If records were lost while nobody led, agents
	// may have this policy, and a checkpoint without it would open its pods.
	if v.last == nil && p.round.recovers {
		return false
	}
	v.outcome.Fault = "the policy is not published, because " + reason
	p.wantPolicy(r, v.last)
	return true
}

// oversize reports whether a policy is too large, and then its size. It encodes
// only a policy with enough parts for that to be possible.
func oversize(policy *v1alpha1.Policy) (int, bool) {
	items := selectionItems(policy.Subject)
	for _, list := range [...]*v1alpha1.RuleList{policy.Ingress, policy.Egress} {
		if list == nil {
			continue
		}
		for _, rule := range list.Rules {
			items += 2 + len(rule.Ports) + len(rule.Blocks)
			for _, block := range rule.Blocks {
				items += len(block.Except)
			}
			for _, peer := range rule.Pods {
				items += selectionItems(peer.PodSelection)
			}
		}
	}
	if items*maxItemBytes < MaxRecordBytes/2 {
		return 0, false
	}
	encoded, _ := json.Marshal(policy) // plain data
	return len(encoded), len(encoded) > MaxRecordBytes
}

func selectionItems(selection v1alpha1.PodSelection) int {
	items := 1
	for _, selector := range [...]*metav1.LabelSelector{selection.NamespaceSelector, selection.PodSelector} {
		if selector != nil {
			items += len(selector.MatchLabels) + len(selector.MatchExpressions)
			for _, requirement := range selector.MatchExpressions {
				items += len(requirement.Values)
			}
		}
	}
	return items
}

// summarise describes a policy in a line, such as
// "app=web: ingress 2 rules, egress closed".
func summarise(policy *v1alpha1.Policy) string {
	subject := "all pods"
	if selector := policy.Subject.PodSelector; selector != nil {
		if subject = "some pods"; len(selector.MatchExpressions) == 0 && len(selector.MatchLabels) <= 2 {
			subject = fmt.Sprintf("%.60s", labels.Set(selector.MatchLabels))
		}
	}
	if policy.Tier != v1alpha1.TierNamespace {
		subject = fmt.Sprintf("%s tier, priority %d", policy.Tier, policy.Priority)
	}
	var parts []string
	describe := func(direction string, list *v1alpha1.RuleList) {
		switch {
		case list == nil:
		case len(list.Rules) == 0 && policy.Tier == v1alpha1.TierNamespace:
			parts = append(parts, direction+" closed")
		default:
			parts = append(parts, direction+" "+count(len(list.Rules), "rule"))
		}
	}
	describe("ingress", policy.Ingress)
	describe("egress", policy.Egress)
	if len(parts) == 0 {
		parts = append(parts, "no rules")
	}
	if policy.Audit {
		parts = append(parts, "audit")
	}
	if policy.Fault != "" {
		parts = append(parts, "faulty")
	}
	return subject + ": " + strings.Join(parts, ", ")
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
