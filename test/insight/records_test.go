package insight

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/translate"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/stage"
)

// shop has web and api on one node, and db on the other.
func shop(t *testing.T) *stage.Scene {
	s := shared.Scene(t)
	s.Pod(1, "shop/web", "app=web")
	s.Pod(1, "shop/api", "app=api")
	s.Pod(2, "shop/db", "app=db")
	return s
}

func inAudit(s *stage.Scene, key, spec string) {
	policy := s.Policy(key, spec)
	policy.SetAnnotations(map[string]string{translate.ModeAnnotation: translate.ModeAudit})
	s.Put(policy)
}

// askForAllowed writes the Lease, and deletes it with the test.
func askForAllowed(s *stage.Scene, seconds int32) {
	leases := s.Lab.Client.CoordinationV1().Leases(metav1.NamespaceSystem)
	_, err := leases.Create(s.Context(), &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: flowlog.LeaseName},
		Spec:       coordinationv1.LeaseSpec{LeaseDurationSeconds: &seconds, RenewTime: new(metav1.NowMicro())},
	}, metav1.CreateOptions{})
	s.Must(err)
	s.Cleanup(func() { s.Must(leases.Delete(context.Background(), flowlog.LeaseName, metav1.DeleteOptions{})) })
}

func TestDenialsAndAuditFindingsAreRecorded(t *testing.T) {
	s := shop(t)
	allowed := stage.Flows{"api db TCP/5432", "web api TCP/80", "api web UDP/53"}
	denied := stage.Flows{"web db TCP/5432", "web db SCTP/9", "outside db ICMP IPv4", "web api TCP/22", "api db TCP/9187"}
	s.ExpectOpen(allowed, denied)
	s.Policy("shop/closed", "podSelector: {matchLabels: {app: db}}")
	s.Policy("shop/db", "podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: api}}}], ports: [{port: 5432}]}]")
	s.Policy("no-ssh", `tier: Admin, priority: 1, subject: {namespaces: {}}, egress: [
		{action: Pass, to: [{networks: [192.0.2.0/24]}]},
		{name: ssh, action: Deny, to: [{namespaces: {}}], protocols: [{tcp: {destinationPort: {number: 22}}}]}]`)
	inAudit(s, "shop/trial", "podSelector: {matchLabels: {app: web}}")
	inAudit(s, "shop/metrics", "podSelector: {matchLabels: {app: db}}, ingress: [{ports: [{port: 9187}]}]")
	s.Settle()

	j, before := openJournal(s), time.Now()
	const isolated = "no rule allows it; isolated by NetworkPolicy shop/closed, db"
	j.expect(func() { s.Check(allowed, denied) },
		"node-2 denied ingress shop/web > shop/db TCP/5432: "+isolated,
		"node-2 denied ingress shop/web > shop/db SCTP/9: "+isolated,
		"node-2 denied ingress 198.51.100.1 > shop/db ICMP: "+isolated,
		`node-1 denied egress shop/web > shop/api TCP/22: ClusterNetworkPolicy no-ssh egress[1] "ssh"`,
		"node-1 would-deny ingress shop/api > shop/web UDP/53: no policy restricts it; audit: no rule allows it; isolated by NetworkPolicy shop/trial",
		"node-2 would-allow ingress shop/api > shop/db TCP/9187: "+isolated+"; audit: NetworkPolicy shop/metrics ingress[0]",
	)
	for _, record := range j.records() {
		if record.Flow != nil && record.Destination.Namespace == "shop" && (record.Time.Before(before.Add(-time.Second)) || record.Time.After(time.Now())) {
			t.Errorf("a record of %s has the time %s", before, record.Time)
		}
	}

	dump, err := s.Lab.Nodes[1].Run(t.Context(), "picket-agent", "dump", "shop/db")
	s.Must(err)
	t.Log(dump)
	api := s.Pods["api"]
	want := fmt.Sprintf(`Ingress
 from shop/api (%s, %s)
 allowed TCP/5432 NetworkPolicy shop/db ingress[0]
 denied all but TCP/5432 %s
 from any other address
 denied all %[3]s
`, api.Addr(lab.IPv4), api.Addr(lab.IPv6), isolated)
	for _, part := range []string{want, "allowed TCP/9187 NetworkPolicy shop/metrics ingress[0]", "to 192.0.2.0/24\n"} {
		if !strings.Contains(regexp.MustCompile(" +").ReplaceAllString(dump, " "), part) {
			t.Errorf("the dump lacks\n%s", part)
		}
	}
	if _, err := s.Lab.Nodes[1].Run(t.Context(), "picket-agent", "dump", "shop/web"); err == nil || !strings.Contains(err.Error(), `no pod "shop/web"`) {
		t.Errorf("a dump of another node's pod gave %v", err)
	}
}

func TestAnAuditedConnectionIsRecordedOnce(t *testing.T) {
	s := shop(t)
	inAudit(s, "shop/trial", "podSelector: {matchLabels: {app: db}}")
	s.Settle()
	j := openJournal(s)
	flow := s.Lab.MustOpenFlow(t, s.Probes(lab.Answered, stage.Flows{"web db TCP/5432 IPv4"})[0])
	// Each CPU has a cache of its own for the connection to miss.
	var cpus unix.CPUSet
	s.Must(unix.SchedGetaffinity(0, &cpus))
	for cpu, left := 0, cpus.Count(); left > 0; cpu++ {
		if !cpus.IsSet(cpu) {
			continue
		}
		left--
		result := make(chan error)
		go func() {
			runtime.LockOSThread() // The thread ends with the goroutine.
			var only unix.CPUSet
			only.Set(cpu)
			result <- errors.Join(unix.SchedSetaffinity(0, &only), flow.Check(t.Context(), lab.Answered))
		}()
		s.Must(<-result)
	}
	// Once a later connection shows, so would the repeats.
	j.expect(func() { s.Check(stage.Flows{"api db TCP/5432 IPv4"}, nil) },
		"node-2 would-deny ingress shop/web > shop/db TCP/5432: no policy restricts it; audit: no rule allows it; isolated by NetworkPolicy shop/trial",
		"node-2 would-deny ingress shop/api > shop/db TCP/5432: no policy restricts it; audit: no rule allows it; isolated by NetworkPolicy shop/trial",
	)
	seen := map[flowlog.End]bool{}
	for _, record := range j.records() {
		if record.Flow != nil && record.Destination.Pod == "db" && !record.Time.Before(j.opened) {
			if seen[record.Source] {
				t.Errorf("a second record of one connection: %s", stage.Dump(record))
			}
			seen[record.Source] = true
		}
	}
}

func TestAllowedConnectionsAreRecordedUntilTheLeaseLapses(t *testing.T) {
	s := shop(t)
	s.Policy("shop/db", "podSelector: {matchLabels: {app: db}}, ingress: [{ports: [{port: 5432}]}]")
	s.Settle()
	// The denial comes last, so once it shows, so would the others.
	round := func() map[string]bool {
		j := openJournal(s)
		s.Check(stage.Flows{"web db TCP/5432 IPv4"}, nil)
		s.Check(nil, stage.Flows{"api db UDP/1 IPv4"})
		s.Must(lab.Eventually(t.Context(), func(context.Context) error {
			if !j.summaries()["node-2 denied ingress shop/api > shop/db UDP/1: no rule allows it; isolated by NetworkPolicy shop/db"] {
				s.Check(nil, stage.Flows{"api db UDP/1 IPv4"})
				return errors.New("the denial has no record")
			}
			return nil
		}))
		return j.summaries()
	}
	const arrival = "node-2 allowed ingress shop/web > shop/db TCP/5432: NetworkPolicy shop/db ingress[0]"
	const departure = "node-1 allowed egress shop/web > shop/db TCP/5432: no policy restricts it"
	await := func(want bool) {
		s.Must(lab.Eventually(t.Context(), func(context.Context) error {
			if found := round(); found[arrival] != want || found[departure] != want {
				return fmt.Errorf("allowed connections wanted: %v; the records are\n%s", want, stage.Dump(found))
			}
			return nil
		}))
	}
	if round()[arrival] {
		t.Fatal("an allowed connection was recorded unasked")
	}
	askForAllowed(s, 600)
	await(true)
	_, err := s.Lab.Kubectl(t.Context(), "-n", metav1.NamespaceSystem, "patch", "lease", flowlog.LeaseName, "-p", `{"spec":{"leaseDurationSeconds":1}}`)
	s.Must(err)
	await(false)
}

func TestAFloodIsCheapAndCounted(t *testing.T) {
	const floodTime, nodeLimit = 3 * time.Second, 2000
	s := shop(t)
	bystanders := stage.Flows{"api db TCP/5432", "db api UDP/53"}
	s.ExpectOpen(bystanders, stage.Flows{"web outside UDP/9"})
	s.Policy("shop/mute", "podSelector: {matchLabels: {app: web}}, policyTypes: [Egress]")
	s.Expect(bystanders, stage.Flows{"web outside UDP/9"})
	agent := s.Lab.Nodes[0].Agent
	metric := func(name string) float64 {
		value, err := agent.Metric(t.Context(), name)
		s.Must(err)
		return value
	}
	const denials, cpu, memory = "picket_agent_denied_packets_total", "process_cpu_seconds_total", "process_resident_memory_bytes"
	var socket *net.UDPConn
	s.Must(s.Pods["web"].Do(func() (err error) {
		socket, err = net.ListenUDP("udp4", nil)
		return err
	}))
	defer socket.Close()

	j := openJournal(s)
	deniedBefore, memoryBefore, cpuBefore, start := metric(denials), metric(memory), metric(cpu), time.Now()
	s.Throughout(s.Verdicts(bystanders, nil), func() {
		// Many addresses, since each pair has a limit of its own.
		for i, end := 0, time.Now().Add(floodTime); time.Now().Before(end) || i < 100_000; i++ {
			_, err := socket.WriteToUDPAddrPort([]byte("flood"), netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 51, 100, byte(i%250 + 1)}), 9))
			s.Must(err)
		}
	})
	elapsed, spent, grown := time.Since(start).Seconds(), metric(cpu)-cpuBefore, metric(memory)-memoryBefore
	dropped := int(metric(denials) - deniedBefore)

	var written, leftOut int
	s.Must(lab.Eventually(t.Context(), func(context.Context) error {
		written, leftOut = 0, 0
		for _, record := range j.records() {
			if leftOut += int(record.LeftOut); record.Flow != nil && record.Node == "node-1" {
				written++
			}
		}
		if written+leftOut < dropped {
			return fmt.Errorf("%d records and %d left out do not account for %d drops", written, leftOut, dropped)
		}
		return nil
	}))
	t.Logf("%d drops in %.1f s: %d records, %d left out; the agent used %.2f s of CPU and %+.1f MB", dropped, elapsed, written, leftOut, spent, grown/1e6)
	if dropped < 100_000 || written == 0 || written+leftOut > dropped+100 || float64(written) > nodeLimit*(elapsed+2) {
		t.Error("the records are not bounded, or do not add up")
	}
	// CPU time, unlike the clock's, hardly depends on what else the machine does.
	if spent > 0.2*elapsed || grown > 24e6 {
		t.Error("the flood was costly to the agent")
	}
}
