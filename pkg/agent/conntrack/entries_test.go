package conntrack

import (
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func tuple(kind int, source, destination string) []byte {
	attr := nl.NewRtAttr(unix.NLA_F_NESTED|kind, nil)
	ips := attr.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	ips.AddRtAttr(nl.CTA_IP_V4_SRC, netip.MustParseAddr(source).AsSlice())
	ips.AddRtAttr(nl.CTA_IP_V4_DST, netip.MustParseAddr(destination).AsSlice())
	attr.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil).AddRtAttr(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_UDP})
	return attr.Serialize()
}

// throughService is a client, masqueraded, that reaches a backend by a ClusterIP.
var throughService = append(tuple(nl.CTA_TUPLE_ORIG, "10.0.0.2", "10.96.0.10"), tuple(nl.CTA_TUPLE_REPLY, "10.0.0.3", "172.30.0.11")...)

func TestAnEntryNamesItsEndsBeforeAndAfterNAT(t *testing.T) {
	for text, want := range map[string]bool{"10.0.0.2": true, "10.0.0.3": true, "10.0.0.4": false} {
		got := names(throughService, func(addr netip.Addr, protocol uint8) bool {
			return addr.String() == text && protocol == unix.IPPROTO_UDP
		})
		if got != want {
			t.Errorf("names %s: %v", text, got)
		}
	}
}

func FuzzNames(f *testing.F) {
	f.Add(throughService)
	f.Add(throughService[:30])
	f.Fuzz(func(t *testing.T, entry []byte) {
		if names(entry, func(addr netip.Addr, _ uint8) bool { return !addr.IsValid() }) {
			t.Error("an invalid address was offered")
		}
	})
}
