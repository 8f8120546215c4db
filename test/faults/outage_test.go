package faults

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/test/lab"
)

// between returns TCP and UDP flows to a port, from the clients on both nodes
// to the databases on both.
func between(client string, port int) (paths flows) {
	for _, pair := range [][2]int{{1, 1}, {1, 2}, {2, 1}, {2, 2}} {
		for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP} {
			paths = append(paths, fmt.Sprintf("%s-%d db-%d %s/%d", client, pair[0], pair[1], protocol, port))
		}
	}
	return paths
}

// Each edit rewrites every selector to another that selects the same pods, so
// any mix of old and new shows as a wrong verdict. It also moves one open port.
func TestNoVerdictIsWrongDuringAFault(t *testing.T) {
	s := newScene(t)
	for node := 1; node <= 2; node++ {
		s.Pod(node, fmt.Sprint("shop/db-", node), "even=db,odd=db")
		s.Pod(node, fmt.Sprint("shop/web-", node), "even=web,odd=web")
		s.Pod(node, fmt.Sprint("shop/rogue-", node), "even=web,odd=web,even-risk=,odd-risk=")
		s.Pod(node, fmt.Sprint("shop/guest-", node), "")
	}
	allowed := between("web", 80)
	// Only a Deny rule stops the rogues, which the NetworkPolicy admits.
	denied := slices.Concat(between("rogue", 80), between("guest", 80), flows{
		"db-1 outside UDP/80", "db-2 outside TCP/80", "db-1 web-2 SCTP/80", "outside db-2 UDP/80",
		"web-1 rogue-2 UDP/80", "web-2 rogue-2 UDP/80",
	})
	s.ExpectOpen(denied, between("web", 90), between("web", 91))
	kept := s.Open(allowed)
	revoked := s.Open(slices.DeleteFunc(slices.Concat(between("rogue", 80), between("guest", 80)),
		func(path string) bool { return strings.Contains(path, "TCP") }))
	// Sent once, a message on a cut TCP connection goes on being retransmitted.
	cut := s.Open(flows{"rogue-1 db-2 TCP/80", "rogue-2 db-2 TCP/80", "guest-2 db-1 TCP/80"})

	edits := 0
	edit := func() {
		edits++
		key := [...]string{"even", "odd"}[edits%2]
		s.Policy("shop/db", fmt.Sprintf(`podSelector: {matchLabels: {%[1]s: db}}, policyTypes: [Ingress, Egress], ingress: [{
			from: [{podSelector: {matchLabels: {%[1]s: web}}}],
			ports: [{port: 80}, {port: 80, protocol: UDP}, {port: %[2]d}, {port: %[2]d, protocol: UDP}]}]`, key, 90+edits%2))
		s.Policy("no-rogues", fmt.Sprintf(`tier: Admin, priority: 5,
			subject: {pods: {namespaceSelector: {}, podSelector: {matchExpressions: [{key: %[1]s, operator: Exists}]}}},
			ingress: [{action: Deny, from: [%[2]s]}], egress: [{action: Deny, to: [%[2]s]}]`,
			key, `{pods: {namespaceSelector: {}, podSelector: {matchLabels: {`+key+`-risk: ""}}}}`))
	}
	converge := s.convergence()
	expectTheEdit := func(s scene) {
		converge()
		s.Expect(between("web", 90+edits%2), between("web", 91-edits%2))
	}
	edit()
	expectTheEdit(s)
	s.Carry(lab.Dropped, cut)

	for _, fault := range faults {
		passed := s.Run(fault.name, func(t *testing.T) {
			s := scene{s.Within(t)}
			defer s.stream(kept, revoked, cut)()
			s.Throughout(s.Verdicts(allowed, denied), func() {
				fault.inject(s, s.Lab.Nodes, edit)
				expectTheEdit(s)
				// Whoever came back must follow later edits too.
				edit()
				expectTheEdit(s)
			})
		})
		if !passed {
			break
		}
	}
}

// stream sends on the kept and the revoked connections, both ways and without
// pause, until stop is called. Only the kept may deliver, and must lose nothing.
func (s scene) stream(kept, revoked, cut []*lab.Flow) (stop func()) {
	const senders = 4
	delivered := func() (sum int) {
		for _, flow := range slices.Concat(revoked, cut) {
			sum += flow.Delivered()
		}
		return sum
	}
	before := delivered()
	running, cancel := context.WithCancel(s.Context())
	var group errgroup.Group
	var sent atomic.Int64
	for first := range senders {
		group.Go(func() error {
			for i := first; running.Err() == nil; i += senders {
				if err := kept[i%len(kept)].Check(s.Context(), lab.Answered); err != nil {
					return err
				}
				revoked[i%len(revoked)].Forward(s.Context(), 0)
				revoked[i%len(revoked)].Backward(s.Context(), 0)
				sent.Add(4)
			}
			return nil
		})
	}
	return func() {
		cancel()
		err := group.Wait()
		if delivered() != before {
			err = errors.Join(err, errors.New("a revoked connection delivered a message"))
		}
		s.Must(err)
		s.Logf("%d messages on long-lived connections", sent.Load())
	}
}

// A default-deny and the policy that opens it must come into force together,
// and the loss of any one record must change nothing.
func TestAPartOfAChangeIsNeverEnforced(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/web", "app=web")
	s.Pod(2, "shop/gateway", "app=gateway")
	s.Pod(2, "shop/guest", "")
	allowed, denied := flows{"web gateway UDP/80", "web gateway TCP/80"}, flows{"guest gateway UDP/80"}
	s.ExpectOpen(allowed, denied)
	s.Throughout(s.Verdicts(allowed, nil), func() {
		start := s.StopController()
		s.Policy("shop/a-deny", "policyTypes: [Ingress]")
		s.Policy("shop/z-allow", admit("web", "gateway"))
		start()
		s.Expect(allowed, denied)
	})

	s.Throughout(s.Verdicts(allowed, denied), func() {
		for _, record := range s.records().Items {
			if record.Spec.Namespace == "shop" {
				s.Must(s.Lab.Picket.PicketV1alpha1().PolicyRecords().DeleteCollection(s.Context(), metav1.DeleteOptions{},
					metav1.ListOptions{FieldSelector: "metadata.name=" + record.Name}))
				s.Settle()
			}
		}
	})
}

// Replies reach an isolated client for as long as its connections live, whatever
// happens to its neighbours and however soon it uses a source port again.
func TestRepliesOutliveHousekeeping(t *testing.T) {
	s := newScene(t)
	worker := s.Pod(2, "shop/worker", "app=worker")
	s.Pod(2, "shop/store", "app=store")
	inbound := flows{"outside worker UDP/80", "store worker UDP/80"}
	s.ExpectOpen(inbound)
	s.Policy("shop/worker", admit("nobody", "worker"))
	s.Policy("shop/store", admit("worker", "store"))
	s.Expect(nil, inbound)
	idle := s.Open(flows{"worker outside TCP/80", "worker outside UDP/80", "worker store TCP/80", "worker store UDP/80"})

	dialer := net.Dialer{LocalAddr: &net.TCPAddr{Port: 5000}, Timeout: lab.Timeout}
	for i := range 100 {
		if i%50 == 0 {
			s.Must(s.Pod(2, fmt.Sprint("shop/job-", i), "").Remove(s.Context()))
		}
		s.Must(worker.Do(func() error {
			conn, err := dialer.Dial("tcp4", netip.AddrPortFrom(s.Lab.Outside.Addr(lab.IPv4), 80).String())
			if err != nil {
				return err
			}
			return errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close())
		}))
	}
	s.withoutAgents([]*lab.Node{worker.Node}, syscall.SIGKILL, func() {})
	for _, flow := range idle {
		if !flow.Backward(s.Context(), 10*time.Second) {
			s.Error("a server's message on an idle connection was dropped")
		}
	}
}
