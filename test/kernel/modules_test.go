//go:build qemu

package kernel

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/moby/ipvs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/watch"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/test/lab"
)

func TestTheKernelIs612WithConntrackAsAModule(t *testing.T) {
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	lab.Must(t, err)
	if !strings.HasPrefix(string(release), "6.12.") {
		t.Fatalf("the kernel is %s: run these tests with make test-kernel", release)
	}
	_, err = os.Stat("/sys/kernel/btf/nf_conntrack")
	lab.Must(t, err)
}

func sockaddr(addr netip.Addr, port int) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4(), Port: port}
	}
	return &unix.SockaddrInet6{Addr: addr.As16(), Port: port}
}

func sctpSocket(t *testing.T, end lab.Endpoint, family lab.Family, port int) (fd int) {
	t.Helper()
	lab.Must(t, end.(*lab.Pod).Do(func() (err error) {
		fd, err = unix.Socket([...]int{unix.AF_INET, unix.AF_INET6}[family], unix.SOCK_STREAM|unix.SOCK_NONBLOCK, unix.IPPROTO_SCTP)
		return err
	}))
	t.Cleanup(func() { unix.Close(fd) })
	// Closing with an abort frees the port at once.
	lab.Must(t, errors.Join(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}), unix.Bind(fd, sockaddr(end.Addr(family), port))))
	return fd
}

func readable(fd int, wait time.Duration) bool {
	for deadline := time.Now().Add(wait); ; {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, max(0, int(time.Until(deadline).Milliseconds())))
		if !errors.Is(err, unix.EINTR) {
			return ready > 0
		}
	}
}

func patience(expected bool) time.Duration {
	if expected {
		return lab.Timeout
	}
	return 100 * time.Millisecond
}

func TestSCTPAssociations(t *testing.T) {
	needCluster(t)
	type association struct {
		lab.Probe
		listener int
		ends     [2]int
	}
	connect := func(a *association, allowed bool) {
		t.Helper()
		a.ends[0] = sctpSocket(t, a.From, a.Family, 0)
		if err := unix.Connect(a.ends[0], sockaddr(a.To.Addr(a.Family), a.Port)); !errors.Is(err, unix.EINPROGRESS) {
			lab.Must(t, err)
		}
		if readable(a.listener, patience(allowed)) != allowed {
			t.Fatalf("%s: association is %t", a, !allowed)
		}
		if allowed {
			fd, _, err := unix.Accept4(a.listener, unix.SOCK_NONBLOCK)
			lab.Must(t, err)
			t.Cleanup(func() { unix.Close(fd) })
			a.ends[1] = fd
		}
	}
	carry := func(a *association, allowed bool) {
		t.Helper()
		// The server first: once its message is in, the client is connected too.
		for _, from := range []int{1, 0} {
			_, err := unix.Write(a.ends[from], []byte("hello"))
			lab.Must(t, err)
			if readable(a.ends[1-from], patience(allowed)) != allowed {
				t.Fatalf("%s: delivery from end %d is %t", a, from, !allowed)
			}
			_, _ = unix.Read(a.ends[1-from], make([]byte, 8))
		}
	}

	var all []*association
	for _, probe := range append(toServer(&bridged, &routed, lab.SCTP), toServer(&bridged, &bridged, lab.SCTP)...) {
		a := &association{Probe: probe, listener: sctpSocket(t, probe.To, probe.Family, probe.Port)}
		lab.Must(t, unix.Listen(a.listener, 4))
		connect(a, true)
		carry(a, true)
		all = append(all, a)
	}
	enforce(t, serversIngress, everyPath(lab.UDP)...)
	for _, a := range all {
		carry(a, a.Want == lab.Answered)
		connect(a, a.Want == lab.Answered)
	}
}

// serveByIPVS makes a Service on a node as kube-proxy's IPVS mode does: the
// address is the node's own, and IPVS takes its packets as they are delivered.
func serveByIPVS(t *testing.T, node *lab.Node, probe lab.Probe) {
	t.Helper()
	vip, backend := probe.Via.Addr(), probe.To.Addr(probe.Family)
	lab.Must(t, node.Sysctl("ipv4/vs/conntrack", "1"))
	lab.Must(t, node.Do(func() error {
		address := &netlink.Addr{IPNet: &net.IPNet{IP: vip.AsSlice(), Mask: net.CIDRMask(vip.BitLen(), vip.BitLen())}}
		if err := netlink.AddrReplace(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1, Name: "lo"}}, address); err != nil {
			return err
		}
		handle, err := ipvs.New("")
		if err != nil {
			return err
		}
		defer handle.Close()
		service := &ipvs.Service{Address: vip.AsSlice(), Port: probe.Via.Port(), SchedName: ipvs.RoundRobin,
			Protocol:      map[lab.Protocol]uint16{lab.TCP: tcp, lab.UDP: udp}[probe.Protocol],
			AddressFamily: [...]uint16{unix.AF_INET, unix.AF_INET6}[probe.Family], Netmask: [...]uint32{0xffffffff, 128}[probe.Family]}
		if err := handle.NewService(service); err != nil {
			return err
		}
		return handle.NewDestination(service, &ipvs.Destination{Address: backend.AsSlice(), Port: uint16(probe.Port), Weight: 1, AddressFamily: service.AddressFamily})
	}))
}

func TestIPVSServicesAreJudgedByTheirBackends(t *testing.T) {
	needCluster(t)
	var probes, ofOthers []lab.Probe
	for i, probe := range everyPath(lab.TCP, lab.UDP) {
		// The Service's port is the one that would get the other verdict.
		vip := [...]string{"10.96.1.%d", "fd00:96::1:%d"}[probe.Family]
		probe.Via = netip.AddrPortFrom(netip.MustParseAddr(fmt.Sprintf(vip, i+1)), uint16(80+81-probe.Port))
		node := probe.From.(*lab.Pod).Node
		serveByIPVS(t, node, probe)
		probes = append(probes, probe)
		if node == routed.Node {
			// What IPVS sends on is not the node's own traffic.
			probe.From, probe.Want = routed.open, lab.Dropped
			ofOthers = append(ofOthers, probe)
		}
	}
	t.Run("egress", func(t *testing.T) { enforce(t, clientsEgress, probes...) })
	t.Run("ingress", func(t *testing.T) { enforce(t, serversIngress, append(probes, ofOthers...)...) })
}

func expectCoverage(t *testing.T, node *lab.Node, reason string) {
	t.Helper()
	expectCondition(t, node, v1alpha1.ConditionTrafficCovered, reason)
}

func expectCondition(t *testing.T, node *lab.Node, kind, reason string) {
	t.Helper()
	lab.Must(t, lab.Eventually(t.Context(), func(context.Context) error {
		if c := meta.FindStatusCondition(api.report(node.Name).Status.Conditions, kind); c == nil || c.Reason != reason {
			return fmt.Errorf("%s has %v, want the reason %s", node, c, reason)
		}
		return nil
	}))
}

func TestShortfallsAreReported(t *testing.T) {
	needCluster(t)
	expectCoverage(t, routed.Node, "NoGapFound")
	expectCoverage(t, bridged.Node, "NoGapFound")
	// No checkpoint follows this deletion until the next policy does.
	api.mu.Lock()
	api.log("policyrecords?", event{watch.Deleted, &v1alpha1.PolicyRecord{TypeMeta: kinds["policyrecords"]}})
	api.mu.Unlock()

	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "offload"}
	change := func(edit func(*nftables.Conn)) {
		lab.Must(t, routed.Do(func() error {
			conn := new(nftables.Conn)
			edit(conn)
			return conn.Flush()
		}))
	}
	change(func(conn *nftables.Conn) {
		conn.AddFlowtable(&nftables.Flowtable{Table: conn.AddTable(table), Name: "fast", Devices: []string{"eth0"}})
	})
	lab.Must(t, unix.DeleteModule("br_netfilter", 0))
	expectCoverage(t, routed.Node, "Flowtable")
	expectCoverage(t, bridged.Node, "BridgeNotFiltered")
	if err := bridged.newPod("shop", "refused").Start(t.Context()); err == nil || !strings.Contains(err.Error(), "br_netfilter") {
		t.Errorf("without br_netfilter, ADD gave %v", err)
	}

	change(func(conn *nftables.Conn) { conn.DelTable(table) })
	module, err := os.Open("/modules/br_netfilter.ko.xz")
	lab.Must(t, err)
	defer module.Close()
	lab.Must(t, unix.FinitModule(int(module.Fd()), "", unix.MODULE_INIT_COMPRESSED_FILE))
	expectCoverage(t, routed.Node, "NoGapFound")
	expectCoverage(t, bridged.Node, "NoGapFound")
	expectCondition(t, bridged.Node, v1alpha1.ConditionEnforcing, "Frozen")
	enforce(t, serversIngress, toServer(&bridged, &bridged, lab.UDP)...)
	expectCondition(t, bridged.Node, v1alpha1.ConditionEnforcing, "Attached")
}
