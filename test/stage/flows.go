package stage

import (
	"context"
	"errors"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"picket.dev/picket/test/lab"
)

// Flows are written "from to PROTOCOL[/port] [IPv4|IPv6] [via=Service] [size=bytes]".
// An end is a pod's name, a node's name, "outside" or an outside address.
// Both families are probed unless the flow implies one.
type Flows []string

func (s *Scene) Probes(want lab.Outcome, flows Flows) []lab.Probe {
	s.Helper()
	var probes []lab.Probe
	for _, flow := range flows {
		words := strings.Fields(flow)
		protocol, port, _ := strings.Cut(words[2], "/")
		probe := lab.Probe{From: s.end(words[0]), To: s.end(words[1]), Protocol: lab.Protocol(protocol), Want: want}
		if port != "" {
			probe.Port = s.number(port)
		}
		families, via := lab.Families, make([]netip.AddrPort, len(lab.Families))
		for _, word := range words[3:] {
			switch option, value, _ := strings.Cut(word, "="); option {
			case "IPv4":
				families = []lab.Family{lab.IPv4}
			case "IPv6":
				families = []lab.Family{lab.IPv6}
			case "via":
				via = s.Services[value]
			case "size":
				probe.Size = s.number(value)
			default:
				s.Fatalf("%q has an unknown option", flow)
			}
		}
		before := len(probes)
		for _, family := range families {
			if probe.From.Addr(family).IsValid() && probe.To.Addr(family).IsValid() {
				probe.Family, probe.Via = family, via[family]
				probes = append(probes, probe)
			}
		}
		if len(probes) == before {
			s.Fatalf("the ends of %q share no family", flow)
		}
	}
	return probes
}

func (s *Scene) number(text string) int {
	s.Helper()
	number, err := strconv.Atoi(text)
	s.Must(err)
	return number
}

func (s *Scene) end(name string) lab.Endpoint {
	switch pod, node := s.Pods[name], s.nodeNamed(name); {
	case pod != nil:
		return pod
	case node != nil:
		return node
	case name == "outside":
		return s.Lab.Outside
	default:
		return s.Lab.Outside.At(name)
	}
}

func (s *Scene) Verdicts(allowed, denied Flows) []lab.Probe {
	s.Helper()
	return append(s.Probes(lab.Answered, allowed), s.Probes(lab.Dropped, denied)...)
}

// ExpectOpen shows that paths work, before a policy closes some of them.
func (s *Scene) ExpectOpen(paths ...Flows) {
	s.Helper()
	var probes []lab.Probe
	for _, flows := range paths {
		probes = append(probes, s.Probes(lab.Answered, flows)...)
	}
	s.Lab.MustExpect(s, probes...)
}

// Expect waits for these verdicts under the policies written so far.
func (s *Scene) Expect(allowed, denied Flows) {
	s.Helper()
	s.Settle()
	s.Lab.MustExpect(s, s.Verdicts(allowed, denied)...)
}

// Check demands these verdicts at the first try.
func (s *Scene) Check(allowed, denied Flows) {
	s.Helper()
	s.Lab.MustCheck(s, s.Verdicts(allowed, denied)...)
}

// Throughout demands the probes' outcomes before, all during and after change.
func (s *Scene) Throughout(probes []lab.Probe, change func()) {
	s.Helper()
	during, stop := context.WithCancel(s.Context())
	var group errgroup.Group
	s.Lab.MustCheck(s, probes...)
	group.Go(func() error {
		for during.Err() == nil {
			if err := s.Lab.Check(s.Context(), probes...); err != nil {
				return err
			}
		}
		return s.Lab.Check(s.Context(), probes...)
	})
	defer func() {
		stop()
		if err := group.Wait(); err != nil {
			s.Error(err)
		}
	}()
	change()
}

// Open opens a long-lived connection for each flow and family.
func (s *Scene) Open(flows Flows) (connections []*lab.Flow) {
	s.Helper()
	s.ExpectOpen(flows)
	for _, path := range s.Probes(lab.Answered, flows) {
		connections = append(connections, s.Lab.MustOpenFlow(s, path))
	}
	return connections
}

// Carry demands that connections deliver both ways, or neither way.
func (s *Scene) Carry(want lab.Outcome, connections []*lab.Flow) {
	s.Helper()
	results := make(chan error, len(connections))
	for _, connection := range connections {
		go func() { results <- connection.Check(s.Context(), want) }()
	}
	var err error
	for range connections {
		err = errors.Join(err, <-results)
	}
	s.Must(err)
}
