package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// deleteEntries deletes the entries that have a doomed address at either end,
// before or after NAT. The netlink library's own function would hold the whole
// table in memory, once for each family.
func deleteEntries(doomed func(addr netip.Addr, protocol uint8) bool) (int, error) {
	var found [][]byte
	dump := request(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	dump.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_UNSPEC})
	err := dump.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(entry []byte) bool {
		if names(entry[nl.SizeofNfgenmsg:], doomed) {
			found = append(found, slices.Clone(entry))
		}
		return true
	})
	if err != nil {
		return 0, fmt.Errorf("listing connections (CONFIG_NF_CT_NETLINK): %w", err)
	}
	for _, entry := range found {
		// An entry holds its ID, so this never hits a successor with its tuple.
		remove := request(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK)
		remove.AddRawData(entry)
		if _, err := remove.Execute(unix.NETLINK_NETFILTER, 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return 0, fmt.Errorf("deleting a connection: %w", err)
		}
	}
	return len(found), nil
}

func request(operation, flags int) *nl.NetlinkRequest {
	return nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|operation, flags)
}

func names(entry []byte, doomed func(netip.Addr, uint8) bool) bool {
	for kind, tuple := range attributes(entry) {
		if kind != nl.CTA_TUPLE_ORIG && kind != nl.CTA_TUPLE_REPLY {
			continue
		}
		protocol := attribute(attribute(tuple, nl.CTA_TUPLE_PROTO), nl.CTA_PROTO_NUM)
		for _, value := range attributes(attribute(tuple, nl.CTA_TUPLE_IP)) {
			if addr, ok := netip.AddrFromSlice(value); ok && len(protocol) == 1 && doomed(addr, protocol[0]) {
				return true
			}
		}
	}
	return false
}

func attribute(data []byte, wanted uint16) []byte {
	for kind, value := range attributes(data) {
		if kind == wanted {
			return value
		}
	}
	return nil
}

// attributes allocates nothing, since a table can have a million entries.
func attributes(data []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(data) >= unix.SizeofNlAttr {
			size := int(binary.NativeEndian.Uint16(data))
			if size < unix.SizeofNlAttr || size > len(data) ||
				!yield(binary.NativeEndian.Uint16(data[2:])&nl.NLA_TYPE_MASK, data[unix.SizeofNlAttr:size]) {
				return
			}
			data = data[min(len(data), (size+3)&^3):]
		}
	}
}
