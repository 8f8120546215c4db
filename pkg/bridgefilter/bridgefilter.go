// Package bridgefilter sends a bridge's traffic through netfilter, where the
// verdict is.
package bridgefilter

import (
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Require looks for the module itself, because without it the kernel accepts a
// bridge's nf_call settings and ignores them.
func Require() error {
	if _, err := os.Stat("/proc/sys/net/bridge/bridge-nf-call-iptables"); err != nil {
		return fmt.Errorf("traffic between pods on a bridge would bypass policy: load the br_netfilter module on this node (%w)", err)
	}
	return nil
}

// Enable filters one bridge. Others and the node-wide sysctls are left alone.
func Enable(bridge netlink.Link) error {
	if err := Require(); err != nil {
		return err
	}
	// The netlink library has no field for these, and /sys may show another
	// network namespace.
	msg := nl.NewIfInfomsg(unix.AF_UNSPEC)
	msg.Index = int32(bridge.Attrs().Index)
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
	data := info.AddRtAttr(nl.IFLA_INFO_DATA, nil)
	data.AddRtAttr(nl.IFLA_BR_NF_CALL_IPTABLES, []byte{1})
	data.AddRtAttr(nl.IFLA_BR_NF_CALL_IP6TABLES, []byte{1})
	req := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK)
	req.AddData(msg)
	req.AddData(info)
	if _, err := req.Execute(unix.NETLINK_ROUTE, 0); err != nil {
		return fmt.Errorf("setting nf_call_iptables on %s: %w", bridge.Attrs().Name, err)
	}
	return nil
}
