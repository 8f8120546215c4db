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

// open opens a long-lived connection for each flow and family.
func (s *scene) open(flows flows) (connections []*lab.Flow) {
	s.Helper()
	s.expectOpen(flows)
	for _, path := range s.probes(lab.Answered, flows) {
		connections = append(connections, cluster.MustOpenFlow(s, path))
	}
	return connections
}

// carry demands that connections deliver both ways, or neither way.
func (s *scene) carry(want lab.Outcome, connections []*lab.Flow) {
	s.Helper()
	results := make(chan error, len(connections))
	for _, connection := range connections {
		go func() { results <- connection.Check(s.Context(), want) }()
	}
	var err error
	for range connections {
		err = errors.Join(err, <-results)
	}
	s.must(err)
}

func TestOpenConnections(t *testing.T) {
	s := newScene(t)
	s.pod(1, "shop/routed", "app=client")
	s.pod(2, "shop/bridged", "app=client")
	s.pod(2, "shop/db", "app=db")
	s.pod(3, "shop/legacy", "app=legacy")
	ofClients := flows{"routed db TCP/80", "routed db UDP/80", "bridged db TCP/80", "bridged db UDP/80"}
	ofLegacy := flows{"legacy db TCP/80", "legacy db UDP/80"}
	admit := func(apps string) string {
		return ingressOf("db") + "[{from: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [" + apps + "]}]}}]}]"
	}

	s.run("one from before any policy survives its client's isolation", func(s *scene) {
		connections := s.open(append(flows{"routed outside TCP/80", "bridged outside UDP/80"}, ofClients...))
		inbound := flows{"db routed TCP/80", "db bridged UDP/80"}
		s.expectOpen(inbound)
		s.policy("shop/policy", ingressOf("client")+"[]")
		s.expect(nil, inbound)
		for _, connection := range connections {
			if !connection.Backward(s.Context(), lab.Timeout) {
				s.Fatal("a server could not be the first to speak")
			}
		}
		s.carry(lab.Answered, connections)
	})
	s.run("an edit cuts only what it forbids", func(s *scene) {
		policy := s.policy("shop/policy", admit("client, legacy"))
		s.settle()
		kept, revoked := s.open(ofClients), s.open(ofLegacy)
		s.policy("shop/policy", admit("client"))
		s.expect(ofClients, ofLegacy)
		s.carry(lab.Dropped, revoked)
		s.carry(lab.Answered, kept)

		s.remove(policy)
		s.expect(ofLegacy, nil)
		s.carry(lab.Answered, kept)
	})
	s.run("an egress policy cuts what it forbids", func(s *scene) {
		kept, revoked := s.open(ofLegacy), s.open(ofClients)
		s.policy("shop/policy", egressOf("client")+"[]")
		s.expect(ofLegacy, ofClients)
		s.carry(lab.Dropped, revoked)
		s.carry(lab.Answered, kept)
	})
	s.run("a relabel cuts what it forbids", func(s *scene) {
		s.policy("shop/policy", admit("client, legacy"))
		s.settle()
		kept, revoked := s.open(ofClients), s.open(ofLegacy)
		s.must(s.pods["legacy"].SetLabels(s.Context(), nil))
		s.expect(ofClients, ofLegacy)
		s.carry(lab.Dropped, revoked)
		s.carry(lab.Answered, kept)
	})
}

// dial connects from a pod, with a deadline for all that follows.
func (s *scene) dial(from *lab.Pod, network string, to netip.Addr, port uint16) net.Conn {
	s.Helper()
	ctx, cancel := context.WithTimeout(s.Context(), lab.Timeout)
	defer cancel()
	conn, err := from.Sandbox().Dial(ctx, network, netip.AddrPortFrom(to, port).String())
	s.must(err)
	s.Cleanup(func() { conn.Close() })
	s.must(conn.SetDeadline(time.Now().Add(lab.Timeout)))
	return conn
}

func TestICMPErrorsAboutAnAllowedConnectionPass(t *testing.T) {
	s := newScene(t)
	s.pod(1, "shop/routed", "app=upload")
	s.pod(2, "shop/bridged", "app=upload")
	partner := s.pod(3, "shop/partner", "app=partner")
	pings := flows{"node-3 routed ICMP", "partner routed ICMP", "node-3 bridged ICMP", "partner bridged ICMP"}
	s.expectOpen(pings)
	const ports = "ports: [{port: 80}, {port: 9, protocol: UDP}]"
	s.policy("shop/a", "podSelector: {matchLabels: {app: upload}}, egress: [{to: [{podSelector: {}}], "+ports+"}]")
	s.policy("shop/b", "podSelector: {matchLabels: {app: partner}}, "+denyAll+", ingress: [{"+ports+"}]")
	s.expect(flows{"routed partner TCP/80", "bridged partner TCP/80"}, pings)

	// The last hop is narrow, so "too big" comes from a node that no rule names.
	link, err := partner.Sandbox().HostLink()
	s.must(err)
	for _, family := range lab.Families {
		narrow := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: netlink.NewIPNet(partner.Addr(family).AsSlice()), MTU: 1300, MTULock: true, Priority: 1}
		if family == lab.IPv4 {
			narrow.Priority = 0
		}
		s.must(partner.Node.Do(func() error { return netlink.RouteReplace(narrow) }))
	}
	for _, client := range []*lab.Pod{s.pods["routed"], s.pods["bridged"]} {
		for _, family := range lab.Families {
			s.run(fmt.Sprint(client.Name, " ", family, " port unreachable"), func(s *scene) {
				conn := s.dial(client, "udp", partner.Addr(family), 9)
				_, err := conn.Write([]byte("anyone?"))
				s.must(err)
				if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNREFUSED) {
					s.Errorf("got %v, want a refusal", err)
				}
			})
			s.run(fmt.Sprint(client.Name, " ", family, " path MTU"), func(s *scene) {
				conn, upload := s.dial(client, "tcp", partner.Addr(family), 80), bytes.Repeat([]byte("x"), 10000)
				_, err := conn.Write(upload)
				s.must(err)
				_, err = io.ReadFull(conn, upload)
				s.must(err)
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
	s.must(err)
	s.must(raw.Control(func(fd uintptr) { err = use(int(fd)) }))
	s.must(err)
}

func TestNeighboursAreFoundUnderADenial(t *testing.T) {
	s := newScene(t)
	s.namespace("shop", "")
	policy := s.policy("shop/policy", "ingress: [{ports: [{port: 80}]}], egress: [{ports: [{port: 80}]}]")
	s.settle()
	// These pods have never been open, so they know no neighbour from before.
	s.pod(1, "shop/routed", "")
	s.pod(2, "shop/bridged", "")
	s.pod(2, "shop/neighbour", "")
	allowed := flows{"routed bridged TCP/80", "bridged neighbour TCP/80", "neighbour routed TCP/80"}
	pings := flows{"routed bridged ICMP", "bridged neighbour ICMP", "routed node-1 ICMP", "outside bridged ICMP"}
	s.expect(allowed, pings)

	for _, pod := range s.pods {
		s.must(errors.Join(pod.Do(forgetNeighbours), pod.Node.Do(forgetNeighbours)))
	}
	s.expect(allowed, pings)
	s.remove(policy)
	s.expectOpen(pings)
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
	s.pod(1, "shop/routed", "app=poller")
	s.pod(2, "shop/bridged", "app=poller")
	agent := s.pod(2, "shop/agent", "app=agent")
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
		s.must(err)
		return conn
	}
	echoed := func(conn net.Conn) error {
		_, err := conn.Read(make([]byte, 8))
		return err
	}
	for _, client := range []string{"routed", "bridged"} {
		s.run("extension headers from "+client, func(s *scene) {
			allowed, denied := flows{client + " agent UDP/161"}, flows{client + " agent UDP/162"}
			s.expectOpen(allowed, denied)
			s.must(echoed(send(s, s.pods[client], 162)))
			s.policy("shop/policy", ingressOf("agent")+snmp)
			s.expect(allowed, denied)
			forbidden := send(s, s.pods[client], 162)
			s.must(echoed(send(s, s.pods[client], 161)))
			s.must(forbidden.SetReadDeadline(time.Now().Add(50 * time.Millisecond)))
			if echoed(forbidden) == nil {
				s.Error("a datagram for a closed port was answered")
			}
		})
	}
}
