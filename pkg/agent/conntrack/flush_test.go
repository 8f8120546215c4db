package conntrack

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

func TestFlushAndListingDeleteTheSameEntries(t *testing.T) {
	host := lab.New(t, lab.Options{NoControlPlane: true}).Control
	doomed := netip.MustParseAddr("10.0.0.99")
	list := func() error {
		_, err := deleteEntries(func(addr netip.Addr, _ uint8) bool { return addr == doomed })
		return err
	}
	flushOrList := func() error {
		if flushed([]netip.Addr{doomed}) {
			return nil
		}
		t.Log("this kernel cannot flush by address")
		return list()
	}
	for name, purge := range map[string]func() error{"flush": flushOrList, "listing": list} {
		var left []uint16
		lab.Must(t, host.Do(func() error {
			if err := netlink.ConntrackTableFlush(netlink.ConntrackTable); err != nil {
				return err
			}
			// Entry i has the address in place i, and the last has it nowhere.
			for place := range uint16(5) {
				ips := []net.IP{{10, 0, 0, 1}, {10, 0, 0, 2}, {10, 0, 0, 3}, {10, 0, 0, 4}, nil}
				ips[place] = doomed.AsSlice()
				entry := &netlink.ConntrackFlow{FamilyType: unix.AF_INET, TimeOut: 600,
					Forward: netlink.IPTuple{SrcIP: ips[0], DstIP: ips[1], SrcPort: 100 + place, DstPort: 53, Protocol: unix.IPPROTO_UDP},
					Reverse: netlink.IPTuple{SrcIP: ips[2], DstIP: ips[3], SrcPort: 53, DstPort: 100 + place, Protocol: unix.IPPROTO_UDP},
				}
				if err := netlink.ConntrackCreate(netlink.ConntrackTable, unix.AF_INET, entry); err != nil {
					return fmt.Errorf("making an entry: %w", err)
				}
			}
			if err := purge(); err != nil {
				return err
			}
			entries, err := netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_INET)
			for _, entry := range entries {
				left = append(left, entry.Forward.SrcPort)
			}
			return err
		}))
		if !slices.Equal(left, []uint16{104}) {
			t.Errorf("%s left the entries %v, want only 104", name, left)
		}
	}
}
