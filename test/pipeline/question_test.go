package pipeline

import (
	"fmt"
	"math/rand/v2"
	"net/netip"

	"sigs.k8s.io/yaml"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
)

// question asks what a local pod's rules, in one direction, say of a flow.
type question struct {
	reference.Flow
	direction table.Direction
}

func (q question) String() string { return fmt.Sprint(q.direction, " of ", q.Flow) }

// targets favour the ports that rules name, and include the ends of ranges.
var targets = append(scenario.Targets(scenario.Ports...), scenario.Targets(append([]int32{1, 79, 83, 65535}, scenario.Ports...)...)...)

// questions covers every local pod with every address of its family, in both
// directions, on a number of random targets.
func questions(random *rand.Rand, cluster *reference.Cluster, addresses []netip.Addr, perPair int) []question {
	var all []question
	for _, subject := range addresses {
		if !isLocal(cluster.PodAt(subject)) {
			continue
		}
		for _, peer := range addresses {
			for i := 0; i < perPair && peer.Is4() == subject.Is4(); i++ {
				in, out := targets[random.IntN(len(targets))], targets[random.IntN(len(targets))]
				all = append(all,
					question{reference.Flow{From: peer, To: subject, Protocol: in.Protocol, Port: in.Port}, table.Ingress},
					question{reference.Flow{From: subject, To: peer, Protocol: out.Protocol, Port: out.Port}, table.Egress})
			}
		}
	}
	return all
}

// answer is a verdict as enforced, and as if audit policies were.
type answer struct{ Allowed, AllowedInAudit bool }

func (q question) decision(verdict reference.Verdict) reference.Decision {
	if q.direction == table.Ingress {
		return verdict.Ingress
	}
	return verdict.Egress
}

func (p *pipeline) want(cluster *reference.Cluster, q question) answer {
	return answer{p.options.Audit || q.decision(cluster.Judge(q.Flow)).Allowed, q.decision(cluster.JudgeWithAudit(q.Flow)).Allowed}
}

func (p *pipeline) judge(q question) (datapath.Verdict, error) {
	return p.kernel.Judge(datapath.Connection{Client: q.From, Server: q.To, Service: table.ServiceOf(q.Protocol, uint16(q.Port))})
}

func (q question) answerIn(verdict datapath.Verdict) answer {
	return answer{!verdict.Enforced[q.direction].Denies(), !verdict.Audited[q.direction].Denies()}
}

// expect demands the reference's answers, on the same grounds.
func (p *pipeline) expect(cluster *reference.Cluster, questions []question, when string) {
	p.Helper()
	for key, local := range p.locals {
		if !p.compiler.Published(key) || p.compiler.Held(key) {
			p.Fatalf("%s: %s/%s is still unpublished or held", when, local.Namespace, local.Name)
		}
	}
	generation := p.compiler.Stats().Generation
	for _, q := range questions {
		verdict, err := p.judge(q)
		must(p.T, err)
		decision := q.decision(cluster.JudgeWithAudit(q.Flow))
		decider, _ := p.compiler.Decider(generation, verdict.Audited[q.direction])
		if got, want := q.answerIn(verdict), p.want(cluster, q); got != want || !sameGrounds(decider, decision) {
			p.Fatalf("%s: %v: got %+v by %+v, want %+v: %v\n%s", when, q, got, decider, want, decision, dump(cluster))
		}
	}
}

func sameGrounds(got compiler.Decider, want reference.Decision) bool {
	switch want.Reason {
	case reference.AdminRule, reference.BaselineRule:
		return got.Cause == compiler.CauseRule && got.Policy.Source.Name == want.Policy && got.Index == want.Rule
	case reference.NamespaceRule:
		// Any of the rules that match will do.
		return got.Cause == compiler.CauseRule && got.Policy.Source.Namespace != ""
	case reference.Isolated:
		return got.Cause == compiler.CauseIsolation
	}
	return got.Cause == compiler.CauseOpen || got.Cause == compiler.CauseRule // a Baseline Pass
}

func dump(cluster *reference.Cluster) string {
	text, err := yaml.Marshal(cluster)
	if err != nil {
		return err.Error()
	}
	return string(text)
}
