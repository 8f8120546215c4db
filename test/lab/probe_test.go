package lab_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"picket.dev/picket/test/lab"
)

// bareLab has a routed and a bridged node, and nothing that enforces policy.
func bareLab(t *testing.T) *lab.Lab {
	return lab.New(t, lab.Options{NoControlPlane: true, Nodes: []lab.NodeOptions{{NoPicketCNI: true}, {NoPicketCNI: true, Bridged: true}}})
}

// everyWay returns a probe for each protocol and family.
func everyWay(from, to lab.Endpoint, want lab.Outcome) (probes []lab.Probe) {
	for _, family := range lab.Families {
		for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP, lab.SCTP, lab.ICMP} {
			probes = append(probes, lab.Probe{From: from, To: to, Protocol: protocol, Port: 80, Family: family, Want: want})
		}
	}
	return probes
}

// blackhole makes a node drop what it would route to a pod.
func blackhole(t *testing.T, node *lab.Node, pod *lab.Pod) {
	t.Helper()
	for _, family := range lab.Families {
		_, err := node.Run(t.Context(), "nft", fmt.Sprintf(
			"add table inet t; add chain inet t c { type filter hook forward priority 0; }; add rule inet t c %s daddr %s drop",
			[]string{"ip", "ip6"}[family], pod.Addr(family)))
		lab.Must(t, err)
	}
}

func TestFirstProbeGetsThroughEverywhere(t *testing.T) {
	l := bareLab(t)
	ends := []lab.Endpoint{l.Outside, l.Outside.At("203.0.113.9", "2001:db8:5::9")}
	for _, node := range l.Nodes {
		ends = append(ends, node, node.MustStartPod(t, lab.PodSpec{Name: node.Name + "-a"}), node.MustStartPod(t, lab.PodSpec{Name: node.Name + "-b"}))
	}
	var probes []lab.Probe
	for _, from := range ends {
		for _, to := range ends {
			probes = append(probes, everyWay(from, to, lab.Answered)...)
			probes = append(probes, lab.Probe{From: from, To: to, Protocol: lab.UDP, Port: 53, Size: 8000, Want: lab.Answered})
		}
	}
	results, err := l.Probe(t.Context(), probes...)
	lab.Must(t, err)
	lab.Must(t, lab.Diff(results))
	for _, r := range results {
		if r.Source != r.From.Addr(r.Family) {
			t.Errorf("%s: seen from %s", r, r.Source)
		}
	}
}

func TestOneWayLeakIsSeen(t *testing.T) {
	l := bareLab(t)
	a, b := l.Nodes[0].MustStartPod(t, lab.PodSpec{Name: "a"}), l.Nodes[1].MustStartPod(t, lab.PodSpec{Name: "b"})
	l.MustCheck(t, everyWay(a, b, lab.Answered)...)
	var flows []*lab.Flow
	for _, path := range everyWay(a, b, lab.Answered) {
		if path.Protocol == lab.TCP || path.Protocol == lab.UDP {
			flows = append(flows, l.MustOpenFlow(t, path))
		}
	}

	blackhole(t, l.Nodes[0], a)
	l.MustCheck(t, slices.Concat(everyWay(a, b, lab.Unanswered), everyWay(b, a, lab.Dropped))...)
	if err := l.Check(t.Context(), everyWay(a, b, lab.Dropped)...); err == nil || !strings.Contains(err.Error(), "8 of 8") {
		t.Errorf("a leak passed for a denial: %v", err)
	}
	for _, flow := range flows {
		if flow.Check(t.Context(), lab.Dropped) == nil {
			t.Error("a flow that works one way passed for cut")
		}
	}

	blackhole(t, l.Nodes[0], b)
	l.MustCheck(t, everyWay(a, b, lab.Dropped)...)
	for _, flow := range flows {
		lab.Must(t, flow.Check(t.Context(), lab.Dropped))
	}
}

func TestConntrackFollowsEachProbeAsANewConnection(t *testing.T) {
	const rounds = 300
	l := bareLab(t)
	node := l.Nodes[0]
	a, b := node.MustStartPod(t, lab.PodSpec{Name: "a"}), node.MustStartPod(t, lab.PodSpec{Name: "b"})
	_, err := node.Run(t.Context(), "nft", fmt.Sprintf("add table inet t; add chain inet t c { type filter hook forward priority 0; policy drop; };"+
		"add rule inet t c ip saddr %[1]s ct state new accept; add rule inet t c ip6 saddr %[2]s ct state new accept;"+
		"add rule inet t c ct direction reply ct state established accept; add rule inet t c tcp flags != syn ct state established accept",
		a.Addr(lab.IPv4), a.Addr(lab.IPv6)))
	lab.Must(t, err)
	l.MustCheck(t, slices.Repeat(everyWay(a, b, lab.Answered), rounds)...)
	l.MustCheck(t, everyWay(b, a, lab.Dropped)...)
}

func TestAddressesCanBeChosenAndReused(t *testing.T) {
	l := bareLab(t)
	for i, node := range l.Nodes {
		peer := node.MustStartPod(t, lab.PodSpec{Name: "peer"})
		want := lab.Addrs(fmt.Sprintf("10.244.%d.77", i+1), fmt.Sprintf("fd00:244:0:%d::77", i+1))
		for range 2 {
			pod := node.MustStartPod(t, lab.PodSpec{Name: "chosen", Addrs: want})
			if got := []netip.Addr{pod.Addr(lab.IPv4), pod.Addr(lab.IPv6)}; !slices.Equal(got, want) {
				t.Fatalf("got %v, want %v", got, want)
			}
			l.MustCheck(t, slices.Concat(everyWay(peer, pod, lab.Answered), everyWay(l.Outside, pod, lab.Answered))...)
			link, err := pod.Sandbox().HostLink()
			lab.Must(t, err)
			if _, ok := link.(*netlink.Veth); !ok || link.Attrs().Name == "eth0" {
				t.Errorf("the host's link is %s", link.Attrs().Name)
			}
			lab.Must(t, pod.Remove(t.Context()))
		}
		for _, family := range lab.Families {
			pod := node.MustStartPod(t, lab.PodSpec{Name: "single", Families: []lab.Family{family}})
			if other := pod.Addr(1 - family); other.IsValid() {
				t.Errorf("an %s pod has the address %s", family, other)
			}
			l.MustCheck(t, lab.Probe{From: l.Outside, To: pod, Port: 80, Family: family, Want: lab.Answered})
		}
	}
}

func TestManyPodsStartAtOnce(t *testing.T) {
	l := bareLab(t)
	probes := make([]lab.Probe, 200)
	var group errgroup.Group
	for i := range probes {
		group.Go(func() error {
			pod, err := l.Nodes[i%2].StartPod(t.Context(), lab.PodSpec{Name: fmt.Sprint("pod-", i)})
			probes[i] = lab.Probe{From: pod, To: l.Outside, Port: 80, Want: lab.Answered}
			return err
		})
	}
	lab.Must(t, group.Wait())
	l.MustCheck(t, probes...)
}
