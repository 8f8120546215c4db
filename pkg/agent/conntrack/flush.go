package conntrack

import (
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// CTA_FILTER, its members, and their bits, which the netlink library lacks.
const (
	attrFilter        = 25
	filterOriginal    = 1
	filterReply       = 2
	filterSource      = 1 << 0
	filterDestination = 1 << 1
)

// flush has the kernel find and delete the entries that name an IPv4 address,
// which is many times quicker than listing them all. Kernels before 6.12 refuse.
// It is not for IPv6, whose filter many kernels invert.
func flush(addr [4]byte) error {
	for _, tuple := range []struct{ kind, filter int }{{nl.CTA_TUPLE_ORIG, filterOriginal}, {nl.CTA_TUPLE_REPLY, filterReply}} {
		for kind, bit := range map[int]uint32{nl.CTA_IP_V4_SRC: filterSource, nl.CTA_IP_V4_DST: filterDestination} {
			match, filter := nl.NewRtAttr(unix.NLA_F_NESTED|tuple.kind, nil), nl.NewRtAttr(unix.NLA_F_NESTED|attrFilter, nil)
			match.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil).AddRtAttr(kind, addr[:])
			filter.AddRtAttr(tuple.filter, nl.Uint32Attr(bit))
			remove := request(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK)
			remove.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_INET})
			remove.AddData(match)
			remove.AddData(filter)
			if _, err := remove.Execute(unix.NETLINK_NETFILTER, 0); err != nil {
				return err
			}
		}
	}
	return nil
}

// flushed reports whether flush could deal with a pod's addresses.
func flushed(addrs []netip.Addr) bool {
	return len(addrs) == 1 && addrs[0].Is4() && flush(addrs[0].As4()) == nil
}
