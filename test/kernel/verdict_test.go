package kernel

import (
	"testing"

	"picket.dev/picket/test/lab"
)

func TestVerdicts(t *testing.T) {
	needCluster(t)
	for direction, spec := range directions {
		t.Run(direction, func(t *testing.T) {
			probes := everyPath(lab.TCP, lab.UDP, lab.SCTP)
			for _, probe := range everyPath(lab.UDP) {
				probe.Size = 8000
				probes = append(probes, probe)
			}
			for _, s := range []*site{&routed, &bridged} {
				probes = append(probes,
					lab.Probe{From: s.Node, To: s.server, Port: 81, Want: lab.Answered},
					lab.Probe{From: s.client, To: s.Node, Port: 81, Want: lab.Allowed(direction == "ingress")},
					lab.Probe{From: s.client, To: s.server, Protocol: lab.ICMP, Want: lab.Dropped})
			}
			enforce(t, spec, probes...)
		})
	}
}

func TestOpenConnectionsThroughARevocationAndATakeover(t *testing.T) {
	needCluster(t)
	probes := append(toServer(&routed, &routed, lab.TCP, lab.UDP), toServer(&routed, &bridged, lab.UDP)...)
	var flows []*lab.Flow
	for _, probe := range probes {
		cluster.MustExpect(t, probe.Wanting(lab.Answered))
		flows = append(flows, cluster.MustOpenFlow(t, probe))
	}
	check := func() {
		t.Helper()
		for i, flow := range flows {
			lab.Must(t, flow.Check(t.Context(), probes[i].Want))
		}
		cluster.MustCheck(t, probes...)
	}
	enforce(t, clientsEgress, probes...)
	check()
	routed.Agent.Kill()
	check()
	lab.Must(t, routed.Agent.Start())
	lab.Must(t, routed.Agent.WaitReady(t.Context()))
	check()
}
