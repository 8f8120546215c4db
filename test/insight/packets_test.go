package insight

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"testing"

	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/explain"
	"picket.dev/picket/pkg/insight/inventory"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/reference"
	"picket.dev/picket/test/scenario"
	"picket.dev/picket/test/stage"
)

// The plugin reads the live cluster, and the kernel judges the packets.
func TestExplainAgreesWithPacketsAndTheirRecords(t *testing.T) {
	s := shared.Scene(t)
	askForAllowed(s, 600)
	seen := map[string]int{}
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			g := scenario.New(seed+1, s.ScenarioOptions(scenario.Options{GuardRails: true, Audit: true}))
			r := s.Within(t).Replay()
			for range 2 {
				r.Become(g.Cluster())
				r.Settle()
				compareWithPackets(r, r.FlowsAmong(g.Addresses()), seen)
				for range 10 {
					g.Next()
				}
			}
		})
	}
	t.Log(seen)
	for _, kind := range []string{"allowed open", "allowed rule", "denied rule", "denied isolation", "would-deny"} {
		if seen[kind] == 0 {
			t.Errorf("no record was of the kind %q", kind)
		}
	}
}

func compareWithPackets(r *stage.Replay, flows []reference.Flow, seen map[string]int) {
	inv, err := inventory.FromCluster(r.Context(), r.Lab.Client.Discovery().RESTClient())
	r.Must(err)
	m := resolve(r, inv)
	cases := map[reference.Flow]*explain.Case{}
	var probes []lab.Probe
	for _, flow := range flows {
		answer := ask(r, m, flow, false)
		probes = append(probes, r.Probe(flow, answer.Verdict == flowlog.Allowed))
		// The programs let a node's connections to its own pods by, unjudged.
		if c := answer.Cases[0]; c.Ingress.Reason != flowlog.ReasonOwnNode {
			flow.OpenedByNode = ""
			cases[flow] = c
		}
	}
	r.Lab.MustExpect(r, probes...)
	seen["packets"] += len(probes)

	// Rate limits leave records out, so the flows that lack one are sent again.
	j := openJournal(r.Scene)
	r.Must(lab.Eventually(r.Context(), func(ctx context.Context) error {
		recorded := map[reference.Flow]bool{}
		counts := map[string]int{}
		for _, record := range j.records() {
			if record.Flow == nil || record.Time.Before(j.opened) {
				continue
			}
			flow := reference.Flow{From: record.Source.IP, To: record.Destination.IP, Protocol: lab.Protocol(record.Protocol), Port: int32(record.Destination.Port)}
			if flow.Port == 0 {
				flow.Protocol = reference.ICMP
			}
			c := cases[flow]
			if c == nil {
				continue
			}
			side := map[string]explain.Side{"egress": c.Egress, "ingress": c.Ingress}[record.Direction]
			if !reflect.DeepEqual(record.Decision, side.Decision) || record.Audit != nil && !reflect.DeepEqual(record.Audit, side.Audit) ||
				record.Source.String() != c.Sources[0] || record.Destination.String() != c.Destinations[0] || record.Verdict == flowlog.Denied && c.Verdict != flowlog.Denied {
				r.Fatalf("the record\n%s\ndisagrees with\n%s", stage.Dump(record), stage.Dump(c))
			}
			recorded[flow] = recorded[flow] || record.Verdict == c.Verdict
			counts[fmt.Sprint(record.Verdict, " ", record.Reason)]++
			counts[string(record.Outcome())]++
		}
		var missing []lab.Probe
		for flow, c := range cases {
			if !recorded[flow] && len(missing) < 800 {
				missing = append(missing, r.Probe(flow, c.Verdict == flowlog.Allowed))
			}
		}
		if len(missing) > 0 {
			return errors.Join(fmt.Errorf("no record of %s", missing[0]), r.Lab.Check(ctx, missing...))
		}
		for kind, count := range counts {
			seen[kind] += count
		}
		return nil
	}))
}
