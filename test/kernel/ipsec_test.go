//go:build qemu

package kernel

import (
	"errors"
	"net"
	"testing"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

// acceptESPInUDP does an IKE daemon's part.
func acceptESPInUDP(t *testing.T, s *site) {
	lab.Must(t, s.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		t.Cleanup(func() { unix.Close(fd) })
		return errors.Join(unix.Bind(fd, &unix.SockaddrInet4{Port: espInUDP}), unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_ENCAP, unix.UDP_ENCAP_ESPINUDP))
	}))
}

// tunnel has a node wrap or unwrap what one site's pods send to another's. The
// cipher is null, which changes nothing about a packet's path. IPv4 goes inside
// UDP, as it does across NAT.
func tunnel(from, to *site, family lab.Family, spi int, directions ...netlink.Dir) error {
	source, destination := net.IP(from.Addr(family).AsSlice()), net.IP(to.Addr(family).AsSlice())
	state := &netlink.XfrmState{
		Src: source, Dst: destination, Proto: netlink.XFRM_PROTO_ESP, Mode: netlink.XFRM_MODE_TUNNEL, Spi: spi,
		Crypt: &netlink.XfrmStateAlgo{Name: "ecb(cipher_null)"}, Auth: &netlink.XfrmStateAlgo{Name: "hmac(sha256)", Key: make([]byte, 32)},
	}
	if family == lab.IPv4 {
		state.Encap = &netlink.XfrmStateEncap{Type: netlink.XFRM_ENCAP_ESPINUDP, SrcPort: espInUDP, DstPort: espInUDP, OriginalAddress: net.IPv4zero}
	}
	err := netlink.XfrmStateAdd(state)
	for _, direction := range directions {
		err = errors.Join(err, netlink.XfrmPolicyAdd(&netlink.XfrmPolicy{
			Src: netipx.PrefixIPNet(from.PodCIDR(family)), Dst: netipx.PrefixIPNet(to.PodCIDR(family)), Dir: direction,
			Tmpls: []netlink.XfrmPolicyTmpl{{Src: source, Dst: destination, Proto: netlink.XFRM_PROTO_ESP, Mode: netlink.XFRM_MODE_TUNNEL}},
		}))
	}
	return err
}

// A routed pod's packet crosses the hook with the pod's veth as both of its
// interfaces, and then again inside the node's ESP.
func TestPodsAreJudgedInsideTheNodesIPsecTunnel(t *testing.T) {
	needCluster(t)
	for i, ends := range [][2]*site{{&routed, &bridged}, {&bridged, &routed}} {
		from, to := ends[0], ends[1]
		acceptESPInUDP(t, to)
		t.Cleanup(func() {
			lab.Must(t, from.Do(func() error { return errors.Join(netlink.XfrmPolicyFlush(), netlink.XfrmStateFlush(unix.IPPROTO_ESP)) }))
		})
		for _, family := range lab.Families {
			lab.Must(t, from.Do(func() error { return tunnel(from, to, family, 256+i, netlink.XFRM_DIR_OUT) }))
			lab.Must(t, to.Do(func() error { return tunnel(from, to, family, 256+i, netlink.XFRM_DIR_IN, netlink.XFRM_DIR_FWD) }))
		}
	}
	for direction, spec := range directions {
		t.Run(direction, func(t *testing.T) {
			enforce(t, spec, append(toServer(&routed, &bridged, lab.UDP), toServer(&bridged, &routed, lab.UDP)...)...)
		})
	}
}
