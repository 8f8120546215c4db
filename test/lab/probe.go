package lab

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// Protocol is a Kubernetes protocol, or ICMP.
type Protocol = corev1.Protocol

const (
	TCP  = corev1.ProtocolTCP
	UDP  = corev1.ProtocolUDP
	SCTP = corev1.ProtocolSCTP
	// ICMP is an echo request of either family. It has no port.
	ICMP Protocol = "ICMP"
)

// Endpoint is an end of a probe: a *Pod, *KubeletPod, *Sandbox, *Node, *Host or *Outside.
type Endpoint interface {
	fmt.Stringer
	Addr(Family) netip.Addr
	netns() *Netns
}

func netnsOf(e Endpoint) (*Netns, error) {
	if ns := e.netns(); ns != nil {
		return ns, nil
	}
	return nil, fmt.Errorf("%s has no sandbox", e)
}

// Outcome is what became of a probe.
type Outcome int

const (
	// Answered means that the answer came back. For TCP, data was echoed.
	Answered Outcome = iota + 1
	// Unanswered means that the probe arrived and no answer came back.
	Unanswered
	// Dropped means that the probe never arrived.
	Dropped
)

func (o Outcome) String() string {
	return [...]string{"unknown", "answered", "unanswered", "dropped"}[o]
}

// Allowed returns Answered or Dropped.
func Allowed(allowed bool) Outcome {
	if allowed {
		return Answered
	}
	return Dropped
}

// Probe is one attempt at a new connection.
type Probe struct {
	From, To Endpoint
	// Protocol defaults to TCP.
	Protocol Protocol
	// Port is the one on which To serves.
	Port   int
	Family Family
	// Via is dialled in place of To's address and Port, and decides the family:
	// a ClusterIP, a NodePort, a hostPort. To is then the backend, and may be nil.
	Via netip.AddrPort
	// Size pads the payload of a UDP or ICMP probe, to have it fragmented.
	Size int
	// Want is the outcome for which Check and Expect look.
	Want Outcome
}

// Wanting returns the probe with Want set.
func (p Probe) Wanting(want Outcome) Probe {
	p.Want = want
	return p
}

func (p Probe) withDefaults() Probe {
	p.Protocol = cmp.Or(p.Protocol, TCP)
	if p.Via.IsValid() {
		p.Family = FamilyOf(p.Via.Addr())
	}
	return p
}

func (p Probe) String() string {
	p = p.withDefaults()
	text := fmt.Sprintf("%s -> %v %s %s", p.From, p.To, p.Family, p.Protocol)
	if p.Protocol != ICMP {
		text += fmt.Sprint("/", p.Port)
	}
	if p.Via.IsValid() {
		text += " via " + p.Via.String()
	}
	return text
}

// Result is a probe and what became of it.
type Result struct {
	Probe
	Outcome Outcome
	// Server names the pod or host at which the probe arrived, and Source is the
	// address that it saw.
	Server string
	Source netip.Addr
	// Retransmitted means that TCP got its answer only after a loss.
	Retransmitted bool
	// Rejection is the reset or ICMP error, if any, that a TCP or UDP probe met.
	Rejection error
}

// OK reports whether the outcome is the wanted one, with no packet lost on the way.
func (r Result) OK() bool { return r.Outcome == r.Want && !r.Retransmitted }

func (r Result) String() string {
	text := fmt.Sprintf("%s: %s", r.Probe, r.Outcome)
	if r.Retransmitted {
		text += " after a retransmission"
	}
	if r.Rejection != nil {
		text += fmt.Sprintf(" (%v)", r.Rejection)
	}
	return text
}

// patience is how long one try waits for what ought to come.
const patience = 5 * time.Second

// Probe sends all the probes at once. It waits seconds for those that want to
// arrive or be answered, and for the rest only until the network is quiet.
func (l *Lab) Probe(ctx context.Context, probes ...Probe) ([]Result, error) {
	return l.prober.run(ctx, probes, patience)
}

// Check probes once. Its error lists the probes whose outcome is not the wanted one.
func (l *Lab) Check(ctx context.Context, probes ...Probe) error {
	results, err := l.Probe(ctx, probes...)
	if err != nil {
		return err
	}
	return Diff(results)
}

// Expect probes until one whole round has the wanted outcomes, or Timeout passes.
func (l *Lab) Expect(ctx context.Context, probes ...Probe) error {
	// A round that comes too early must not hold up the next, so patience starts
	// low. It grows in case the machine is what is slow.
	wait := 2 * quietPeriod
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var invalid error
	err := Eventually(ctx, func(ctx context.Context) error {
		results, err := l.prober.run(ctx, probes, wait)
		if err != nil {
			if ctx.Err() == nil {
				invalid = err
				cancel()
			}
			return err
		}
		wait = min(wait*5/4, time.Second)
		return Diff(results)
	})
	return cmp.Or(invalid, err)
}

// Diff returns an error that lists the results that are not OK, or nil.
func Diff(results []Result) error {
	const maxListed = 40
	wrong := slices.DeleteFunc(slices.Clone(results), Result.OK)
	if len(wrong) == 0 {
		return nil
	}
	var list strings.Builder
	for _, r := range wrong[:min(len(wrong), maxListed)] {
		fmt.Fprintf(&list, "\n  %s, want %s", r, r.Want)
	}
	if len(wrong) > maxListed {
		fmt.Fprintf(&list, "\n  and %d more", len(wrong)-maxListed)
	}
	return fmt.Errorf("%d of %d probes went wrong:%s", len(wrong), len(results), list.String())
}
