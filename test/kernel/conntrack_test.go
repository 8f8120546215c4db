package kernel

import (
	"context"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

// tracked counts the node's connections that have an address at either end.
func (s *site) tracked(t *testing.T, address netip.Addr) (count int) {
	t.Helper()
	lab.Must(t, s.Do(func() error {
		entries, err := netlink.ConntrackTableList(netlink.ConntrackTable, [...]netlink.InetFamily{unix.AF_INET, unix.AF_INET6}[lab.FamilyOf(address)])
		for _, entry := range entries {
			if entry.Forward.SrcIP.Equal(address.AsSlice()) || entry.Forward.DstIP.Equal(address.AsSlice()) {
				count++
			}
		}
		return err
	}))
	return count
}

// Kernels differ in how they can be asked to delete an address's connections.
func TestAPodsStartDeletesOnlyItsAddressesConnections(t *testing.T) {
	needCluster(t)
	s := &routed
	for name, families := range map[string][]lab.Family{"ipv4": onlyIPv4, "dual": lab.Families} {
		t.Run(name, func(t *testing.T) {
			old, err := s.startBare(t.Context(), families)
			lab.Must(t, err)
			var addresses []netip.Addr
			for _, family := range families {
				addresses = append(addresses, old.Addr(family))
				cluster.MustExpect(t,
					lab.Probe{From: old, To: s.server, Protocol: lab.UDP, Port: 80, Family: family, Want: lab.Answered},
					lab.Probe{From: s.client, To: old, Protocol: lab.UDP, Port: 80, Family: family, Want: lab.Answered})
				cluster.MustOpenFlow(t, lab.Probe{From: s.gateway, To: s.open, Port: 80, Family: family})
			}
			lab.Must(t, old.Remove(t.Context()))
			expect := func(some bool) {
				t.Helper()
				for _, address := range addresses {
					if count := s.tracked(t, address); count > 0 != some {
						t.Errorf("%s has %d connections", address, count)
					}
					if s.tracked(t, s.gateway.Addr(lab.FamilyOf(address))) == 0 {
						t.Error("another pod's connection is gone")
					}
				}
			}
			expect(true)
			heir := s.newPod("shop", "heir-"+name, addresses...)
			lab.Must(t, heir.Start(t.Context()))
			t.Cleanup(func() { lab.Must(t, heir.Remove(context.Background())) })
			expect(false)
		})
	}
}
