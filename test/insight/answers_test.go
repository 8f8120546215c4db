package insight

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"go4.org/netipx"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/explain"
	"picket.dev/picket/pkg/insight/inventory"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/insight/reach"
	"picket.dev/picket/pkg/insight/suggest"
	"picket.dev/picket/test/cyclonus"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
	"picket.dev/picket/test/stage"
)

var apiVersions = map[string]string{"NetworkPolicy": "networking.k8s.io/v1", "ClusterNetworkPolicy": "policy.networking.k8s.io/v1beta1"}

// typed returns objects with the kinds that kubectl get would print.
func typed[T runtime.Object](objects []T) (items []runtime.Object) {
	for _, object := range objects {
		item, kind := object.DeepCopyObject(), reflect.TypeOf(object).Elem().Name()
		item.GetObjectKind().SetGroupVersionKind(schema.FromAPIVersionAndKind(cmp.Or(apiVersions[kind], "v1"), kind))
		items = append(items, item)
	}
	return items
}

func list(items []runtime.Object) any {
	return map[string]any{"apiVersion": "v1", "kind": "List", "items": items}
}

func readInventory(t testing.TB, text []byte) *inventory.Inventory {
	t.Helper()
	inv, err := inventory.Files{Paths: []string{"-"}, Stdin: bytes.NewReader(text)}.Read()
	lab.Must(t, err)
	return inv
}

func resolve(t testing.TB, inv *inventory.Inventory) *model.Model {
	t.Helper()
	m, err := model.New(inv, model.Options{})
	lab.Must(t, err)
	return m
}

// modelOf reads a cluster as the commands read a dump of it.
func modelOf(t testing.TB, cluster *reference.Cluster) *model.Model {
	t.Helper()
	dump, err := json.Marshal(list(typed(scenario.Objects(cluster))))
	lab.Must(t, err)
	return resolve(t, readInventory(t, dump))
}

func ask(t testing.TB, m *model.Model, flow reference.Flow, audit bool) *explain.Answer {
	t.Helper()
	answer, err := explain.Explain(m, explain.Question{From: flow.From.String(), To: flow.To.String(), Protocol: flow.Protocol, Port: uint16(flow.Port), Audit: audit})
	lab.Must(t, err)
	return answer
}

func TestExplainAgreesWithCyclonus(t *testing.T) {
	cases, verdicts := cyclonus.Load(t), 0
	for _, c := range cases {
		for i, step := range c.Steps {
			m := modelOf(t, step.Cluster)
			for _, expected := range step.Expected {
				if verdicts++; ask(t, m, expected.Flow, false).Verdict != flowlog.VerdictOf(expected.Allowed) {
					t.Fatalf("%s (%s), step %d: %s should be allowed: %v", c.ID, c.Description, i+1, expected.Flow, expected.Allowed)
				}
			}
		}
	}
	t.Logf("%d cases, %d verdicts", len(cases), verdicts)
}

func generate(seed uint64) *scenario.Generator {
	g := scenario.New(seed, scenario.Options{GuardRails: seed%3 != 0, Audit: seed%2 == 1, Skew: true})
	for range 20 {
		g.Next()
	}
	return g
}

func TestExplainAgreesWithTheReferenceAndItsFixWorks(t *testing.T) {
	fixed := 0
	for seed := range uint64(24) {
		g, random := generate(seed), rand.New(rand.NewPCG(seed, 1))
		cluster, addresses, targets := g.Cluster(), g.Addresses(), scenario.Targets(scenario.Ports...)
		m := modelOf(t, cluster)
		for i := range 1000 {
			target := targets[random.IntN(len(targets))]
			flow := reference.Flow{From: addresses[random.IntN(len(addresses))], To: addresses[random.IntN(len(addresses))], Protocol: target.Protocol, Port: target.Port}
			if flow.From.Is4() != flow.To.Is4() {
				continue
			}
			flow.OpenedByNode = m.NodeAt(flow.From)
			answer, want := ask(t, m, flow, false), cluster.Judge(flow)
			fail := func(what string) {
				t.Helper()
				t.Fatalf("seed %d, %s: %s; the reference says %s\n%s\n%s", seed, flow, what, want, stage.Dump(answer), stage.Dump(cluster))
			}
			for got, want := range map[*explain.Side]reference.Decision{&answer.Cases[0].Egress: want.Egress, &answer.Cases[0].Ingress: want.Ingress} {
				if got.Verdict != flowlog.VerdictOf(want.Allowed) ||
					want.Policy != "" && want.Reason != reference.NamespaceRule && (got.Rule == nil || *got.Rule != want.Rule || got.Policies[0].Name != want.Policy) {
					fail("another decision")
				}
				if got.NearestMiss != nil && len(got.NearestMiss.Reasons) == 0 {
					fail("a miss with no reason")
				}
			}
			if ask(t, m, flow, true).Verdict != flowlog.VerdictOf(cluster.JudgeWithAudit(flow).Allowed()) {
				fail("another verdict in audit")
			}
			// A note says when no added policy can help.
			if !want.Allowed() && len(answer.Notes) == 0 && i%4 == 0 {
				var fix bytes.Buffer
				lab.Must(t, suggest.WriteYAML(&fix, answer.Fix))
				if fixed++; ask(t, resolve(t, m.With(readInventory(t, fix.Bytes()))), flow, false).Verdict != flowlog.Allowed {
					fail("the fix does not allow it")
				}
			}
		}
	}
	if fixed < 100 {
		t.Errorf("only %d fixes were tried", fixed)
	}
}

type cell struct {
	from, to string
	target   scenario.Target
}

// cellsOf expands a matrix, and says for each open cell whether it is partial.
func cellsOf(matrix *reach.Matrix) map[cell]bool {
	cells := map[cell]bool{}
	for from, row := range matrix.Rows {
		for _, run := range row {
			for _, to := range matrix.Groups[run.First:run.End] {
				for _, target := range scenario.Targets(scenario.Ports...) {
					if run.Ports.Has(table.ServiceOf(target.Protocol, uint16(target.Port))) {
						cells[cell{matrix.Groups[from].Name, to.Name, target}] = run.Partial
					}
				}
			}
		}
	}
	return cells
}

// eachFlow visits flows among a matrix's groups: those of the running pods, and
// of an address in each range.
func eachFlow(cluster *reference.Cluster, groups []reach.Group, visit func(cell, reference.Flow)) {
	names := map[netip.Addr]string{}
	for _, group := range groups {
		for _, pod := range cluster.Pods {
			for _, addr := range scenario.Addresses(pod) {
				if cluster.PodAt(addr) == pod && (group.Name == pod.Namespace+"/"+pod.Name || group.Name == pod.Namespace) {
					names[addr] = group.Name
				}
			}
		}
		if prefix, err := netip.ParsePrefix(group.Name); err == nil {
			last := netipx.PrefixLastIP(prefix)
			if cluster.PodAt(last) == nil && !slices.ContainsFunc(group.Except, func(hole netip.Prefix) bool { return hole.Contains(last) }) {
				names[last] = group.Name
			}
		}
	}
	for from, fromName := range names {
		for to, toName := range names {
			if from != to && from.Is4() == to.Is4() && (cluster.PodAt(from) != nil || cluster.PodAt(to) != nil) {
				for _, target := range scenario.Targets(scenario.Ports...) {
					visit(cell{fromName, toName, target}, reference.Flow{From: from, To: to, Protocol: target.Protocol, Port: target.Port})
				}
			}
		}
	}
}

// compare demands that a matrix is the union of the flows that pass a test.
func compare(t *testing.T, what string, matrix *reach.Matrix, cluster *reference.Cluster, test func(reference.Flow) bool) (open int) {
	t.Helper()
	got, some, all := cellsOf(matrix), map[cell]bool{}, map[cell]bool{}
	eachFlow(cluster, matrix.Groups, func(c cell, flow reference.Flow) {
		passes := test(flow)
		earlier, seen := all[c]
		some[c], all[c] = some[c] || passes, passes && (earlier || !seen)
	})
	for c, want := range some {
		if partial, has := got[c]; has != want || has && !partial && !all[c] {
			t.Fatalf("%s: %v is there: %v, partly: %v; want %v, for all: %v\n%s", what, c, has, partial, want, all[c], stage.Dump(cluster))
		}
		if want {
			open++
		}
	}
	return open
}

func TestMatrixAndDiffAgreeWithTheReference(t *testing.T) {
	var open, changed int
	for seed := range uint64(24) {
		g := generate(seed)
		before := *g.Cluster()
		// The reference has no verdict for a pod without an address.
		before.Pods = slices.DeleteFunc(slices.Clone(before.Pods), func(pod *corev1.Pod) bool { return len(pod.Status.PodIPs) == 0 })
		for range 12 {
			g.Next()
		}
		after := before
		after.Policies, after.ClusterPolicies = g.Cluster().Policies, g.Cluster().ClusterPolicies
		options, what := reach.Options{ByNamespace: seed%4 == 3}, fmt.Sprint("seed ", seed)
		was := func(flow reference.Flow) bool { return before.Judge(flow).Allowed() }
		is := func(flow reference.Flow) bool { return after.JudgeWithAudit(flow).Allowed() }

		matrix, err := reach.NewMatrix(reach.State{Model: modelOf(t, &before)}, options)
		lab.Must(t, err)
		open += compare(t, what, matrix, &before, was)
		diff, err := reach.NewDiff(reach.State{Model: modelOf(t, &before)}, reach.State{Model: modelOf(t, &after), Audit: true}, options)
		lab.Must(t, err)
		changed += compare(t, what+", opened", diff.Opened, &before, func(flow reference.Flow) bool { return !was(flow) && is(flow) })
		changed += compare(t, what+", closed", diff.Closed, &before, func(flow reference.Flow) bool { return was(flow) && !is(flow) })
	}
	if open == 0 || changed == 0 {
		t.Errorf("%d open cells and %d changed ones prove nothing", open, changed)
	}
}
