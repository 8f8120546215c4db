package conntrack

import (
	"net"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"picket.dev/picket/test/lab"
)

func TestAPurgeForTheLastOwnerSparesANewLocalPod(t *testing.T) {
	host := lab.New(t, lab.Options{NoControlPlane: true}).Control
	addr := netip.MustParseAddr("10.0.0.99")
	var left []*netlink.ConntrackFlow
	lab.Must(t, host.Do(func() (err error) {
		p := NewPurger()
		p.Withdrawn(addr, "old")
		// As Purge does, but in the host's namespace.
		done := make(chan error, 1)
		p.purgeLocal([]netip.Addr{addr}, done)
		if len(done) == 0 {
			p.purge(klog.Background())
		}
		if err := <-done; err != nil {
			return err
		}
		resolver := net.IP{10, 0, 0, 53}
		if err := netlink.ConntrackCreate(netlink.ConntrackTable, unix.AF_INET, &netlink.ConntrackFlow{FamilyType: unix.AF_INET, TimeOut: 600,
			Forward: netlink.IPTuple{SrcIP: addr.AsSlice(), DstIP: resolver, SrcPort: 100, DstPort: 53, Protocol: unix.IPPROTO_UDP},
			Reverse: netlink.IPTuple{SrcIP: resolver, DstIP: addr.AsSlice(), SrcPort: 53, DstPort: 100, Protocol: unix.IPPROTO_UDP},
		}); err != nil {
			return err
		}
		p.Published(addr, "new")
		p.purge(klog.Background())
		left, err = netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_INET)
		return err
	}))
	if len(left) != 1 {
		t.Errorf("the new pod's one connection became %v", left)
	}
}
