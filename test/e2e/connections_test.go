package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

func TestOpenConnections(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/routed", "app=client")
	s.Pod(2, "shop/bridged", "app=client")
	s.Pod(2, "shop/db", "app=db")
	s.Pod(3, "shop/legacy", "app=legacy")
	ofClients := flows{"routed db TCP/80", "routed db UDP/80", "bridged db TCP/80", "bridged db UDP/80"}
	ofLegacy := flows{"legacy db TCP/80", "legacy db UDP/80"}
	admit := func(apps string) string {
		return ingressOf("db") + "[{from: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [" + apps + "]}]}}]}]"
	}

	s.run("one from before any policy survives its client's isolation", func(s *scene) {
		connections := s.Open(append(flows{"routed outside TCP/80", "bridged outside UDP/80"}, ofClients...))
		inbound := flows{"db routed TCP/80", "db bridged UDP/80"}
		s.ExpectOpen(inbound)
		s.Policy("shop/policy", ingressOf("client")+"[]")
		s.Expect(nil, inbound)
		for _, connection := range connections {
			if !connection.Backward(s.Context(), lab.Timeout) {
				s.Fatal("a server could not be the first to speak")
			}
		}
		s.Carry(lab.Answered, connections)
	})
	s.run("an edit cuts only what it forbids", func(s *scene) {
		policy := s.Policy("shop/policy", admit("client, legacy"))
		s.Settle()
		kept, revoked := s.Open(ofClients), s.Open(ofLegacy)
		s.Policy("shop/policy", admit("client"))
		s.Expect(ofClients, ofLegacy)
		s.Carry(lab.Dropped, revoked)
		s.Carry(lab.Answered, kept)

		s.Remove(policy)
		s.Expect(ofLegacy, nil)
		s.Carry(lab.Answered, kept)
	})
	s.run("an egress policy cuts what it forbids", func(s *scene) {
		kept, revoked := s.Open(ofLegacy), s.Open(ofClients)
		s.Policy("shop/policy", egressOf("client")+"[]")
		s.Expect(ofLegacy, ofClients)
		s.Carry(lab.Dropped, revoked)
		s.Carry(lab.Answered, kept)
	})
	s.run("a relabel cuts what it forbids", func(s *scene) {
		s.Policy("shop/policy", admit("client, legacy"))
		s.Settle()
		kept, revoked := s.Open(ofClients), s.Open(ofLegacy)
		s.Must(s.Pods["legacy"].SetLabels(s.Context(), nil))
		s.Expect(ofClients, ofLegacy)
		s.Carry(lab.Dropped, revoked)
		s.Carry(lab.Answered, kept)
	})
}

// dial connects from a pod, with a deadline for all that follows.
func (s *scene) dial(from *lab.Pod, network string, to netip.Addr, port uint16) net.Conn {
	s.Helper()
	ctx, cancel := context.WithTimeout(s.Context(), lab.Timeout)
	defer cancel()
	conn, err := from.Sandbox().Dial(ctx, network, netip.AddrPortFrom(to, port).String())
	s.Must(err)
	s.Cleanup(func() { conn.Close() })
	s.Must(conn.SetDeadline(time.Now().Add(lab.Timeout)))
	return conn
}

func TestICMPErrorsAboutAnAllowedConnectionPass(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/routed", "app=upload")
	s.Pod(2, "shop/bridged", "app=upload")
	partner := s.Pod(3, "shop/partner", "app=partner")
	pings := flows{"node-3 routed ICMP", "partner routed ICMP", "node-3 bridged ICMP", "partner bridged ICMP"}
	s.ExpectOpen(pings)
	const ports = "ports: [{port: 80}, {port: 9, protocol: UDP}]"
	s.Policy("shop/a", "podSelector: {matchLabels: {app: upload}}, egress: [{to: [{podSelector: {}}], "+ports+"}]")
	s.Policy("shop/b", "podSelector: {matchLabels: {app: partner}}, "+denyAll+", ingress: [{"+ports+"}]")
	s.Expect(flows{"routed partner TCP/80", "bridged partner TCP/80"}, pings)

	// The last hop is narrow, so "too big" comes from a node that no rule names.
	link, err := partner.Sandbox().HostLink()
	s.Must(err)
	for _, family := range lab.Families {
		narrow := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: netlink.NewIPNet(partner.Addr(family).AsSlice()), MTU: 1300, MTULock: true, Priority: 1}
		if family == lab.IPv4 {
			narrow.Priority = 0
		}
		s.Must(partner.Node.Do(func() error { return netlink.RouteReplace(narrow) }))
	}
	for _, client := range []*lab.Pod{s.Pods["routed"], s.Pods["bridged"]} {
		for _, family := range lab.Families {
			s.run(fmt.Sprint(client.Name, " ", family, " port unreachable"), func(s *scene) {
				conn := s.dial(client, "udp", partner.Addr(family), 9)
				_, err := conn.Write([]byte("anyone?"))
				s.Must(err)
				if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNREFUSED) {
					s.Errorf("got %v, want a refusal", err)
				}
			})
			s.run(fmt.Sprint(client.Name, " ", family, " path MTU"), func(s *scene) {
				conn, upload := s.dial(client, "tcp", partner.Addr(family), 80), bytes.Repeat([]byte("x"), 10000)
				_, err := conn.Write(upload)
				s.Must(err)
				_, err = io.ReadFull(conn, upload)
				s.Must(err)
				s.control(conn, func(fd int) error {
					info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
					if err == nil && info.Pmtu != 1300 {
						err = fmt.Errorf("the client takes the path's MTU for %d", info.Pmtu)
					}
					return err
				})
			})
		}
	}
}

func (s *scene) control(conn net.Conn, use func(fd int) error) {
	s.Helper()
	raw, err := conn.(syscall.Conn).SyscallConn()
	s.Must(err)
	s.Must(raw.Control(func(fd uintptr) { err = use(int(fd)) }))
	s.Must(err)
}

func TestNeighboursAreFoundUnderADenial(t *testing.T) {
	s := newScene(t)
	s.Namespace("shop", "")
	policy := s.Policy("shop/policy", "ingress: [{ports: [{port: 80}]}], egress: [{ports: [{port: 80}]}]")
	s.Settle()
	// These pods have never been open, so they know no neighbour from before.
	s.Pod(1, "shop/routed", "")
	s.Pod(2, "shop/bridged", "")
	s.Pod(2, "shop/neighbour", "")
	allowed := flows{"routed bridged TCP/80", "bridged neighbour TCP/80", "neighbour routed TCP/80"}
	pings := flows{"routed bridged ICMP", "bridged neighbour ICMP", "routed node-1 ICMP", "outside bridged ICMP"}
	s.Expect(allowed, pings)

	for _, pod := range s.Pods {
		s.Must(errors.Join(pod.Do(forgetNeighbours), pod.Node.Do(forgetNeighbours)))
	}
	s.Expect(allowed, pings)
	s.Remove(policy)
	s.ExpectOpen(pings)
}

func forgetNeighbours() error {
	neighbours, err := netlink.NeighList(0, netlink.FAMILY_ALL)
	for _, neighbour := range neighbours {
		if neighbour.IP != nil && neighbour.State&(netlink.NUD_PERMANENT|netlink.NUD_NOARP) == 0 {
			if failure := netlink.NeighDel(&neighbour); !errors.Is(failure, unix.ENOENT) {
				err = errors.Join(err, failure)
			}
		}
	}
	return err
}

func TestFragmentsAndExtensionHeaders(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/routed", "app=poller")
	s.Pod(2, "shop/bridged", "app=poller")
	agent := s.Pod(2, "shop/agent", "app=agent")
	large := func(port string) flows {
		return flows{"routed agent UDP/" + port + " size=4000", "bridged agent UDP/" + port + " size=8000", "outside agent UDP/" + port + " size=4000"}
	}
	const snmp = "[{ports: [{protocol: UDP, port: 161}]}]"
	s.table(
		behaviour{"ingress", one(denyAll + ", egress: [{}], ingress: " + snmp), large("161"), append(large("162"), "routed agent ICMP size=4000")},
		behaviour{"egress", one(denyAll + ", ingress: [{}], egress: " + snmp), large("161"), large("162")[:2]},
	)

	// A datagram with hop-by-hop and destination options, each only padding.
	send := func(s *scene, from *lab.Pod, port uint16) net.Conn {
		conn := s.dial(from, "udp", agent.Addr(lab.IPv6), port)
		s.control(conn, func(fd int) error {
			const padding = "\x00\x00\x01\x04\x00\x00\x00\x00"
			return errors.Join(unix.SetsockoptString(fd, unix.SOL_IPV6, unix.IPV6_HOPOPTS, padding), unix.SetsockoptString(fd, unix.SOL_IPV6, unix.IPV6_DSTOPTS, padding))
		})
		_, err := conn.Write([]byte("hello"))
		s.Must(err)
		return conn
	}
	echoed := func(conn net.Conn) error {
		_, err := conn.Read(make([]byte, 8))
		return err
	}
	for _, client := range []string{"routed", "bridged"} {
		s.run("extension headers from "+client, func(s *scene) {
			allowed, denied := flows{client + " agent UDP/161"}, flows{client + " agent UDP/162"}
			s.ExpectOpen(allowed, denied)
			s.Must(echoed(send(s, s.Pods[client], 162)))
			s.Policy("shop/policy", ingressOf("agent")+snmp)
			s.Expect(allowed, denied)
			forbidden := send(s, s.Pods[client], 162)
			s.Must(echoed(send(s, s.Pods[client], 161)))
			s.Must(forbidden.SetReadDeadline(time.Now().Add(50 * time.Millisecond)))
			if echoed(forbidden) == nil {
				s.Error("a datagram for a closed port was answered")
			}
		})
	}
}
