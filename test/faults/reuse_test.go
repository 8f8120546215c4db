package faults

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/stage"
)

func TestAReusedAddressInheritsNothing(t *testing.T) {
	s := newScene(t)
	s.Pod(1, "shop/db-1", "app=db")
	s.Pod(2, "shop/db-2", "app=db")
	s.Policy("shop/db", admit("job", "db"))
	s.Policy("shop/heir", admit("nobody", "heir"))
	for _, c := range []struct {
		name              string
		node              int
		withoutController bool
	}{{"routed", 1, false}, {"bridged", 2, false}, {"with no controller", 1, true}} {
		s.run(c.name, func(s scene) {
			job := s.Pod(c.node, "shop/job", "app=job")
			s.Settle()
			s.ExpectOpen(flows{"job db-1 TCP/80", "job db-2 TCP/80"})
			// The heir may reach the outside too, so only the end of the old
			// connection keeps that server from sending to it.
			var servers []func() bool
			for _, family := range lab.Families {
				for _, server := range []lab.Endpoint{s.Lab.Outside, s.Pods["db-1"], s.Pods["db-2"]} {
					servers = append(servers, s.udpConnection(server, family))
				}
			}
			s.Release(job)
			if c.withoutController {
				s.StopController()
			}

			// The old pod's object stays, Running and with the address.
			s.Must(wire(s.Context(), s.NewPod(c.node, "shop/heir", "app=heir", stage.WithAddressesOf(job))))
			s.Pods["job"] = s.Pods["heir"]
			if !c.withoutController {
				s.Settle() // The other node may be a watch event behind.
			}
			s.Check(flows{"heir outside TCP/80"}, flows{"heir db-1 TCP/80", "heir db-2 TCP/80", "heir db-1 UDP/80", "heir db-2 UDP/80", "outside heir TCP/80"})
			for i, reaches := range servers {
				if reaches() {
					s.Errorf("the server of connection %d reached the heir", i)
				}
			}
		})
	}
}

// The heir has the same access and is open itself, so only the server's own node
// can tell that the server may not send to it.
func TestAReusedAddressEndsItsConnectionsOnOtherNodes(t *testing.T) {
	s := newScene(t)
	db, job := s.Pod(2, "shop/db", "app=db"), s.Pod(1, "shop/job", "app=job")
	s.Policy("shop/db", admit("job", "db")+", policyTypes: [Ingress, Egress]")
	s.Expect(flows{"job db UDP/80"}, flows{"db job UDP/80"})
	servers := []func() bool{s.udpConnection(db, lab.IPv4), s.udpConnection(db, lab.IPv6)}
	s.Must(job.Remove(s.Context()))
	s.Pod(1, "shop/job", "app=job", stage.WithAddressesOf(job))
	s.Expect(flows{"job db UDP/80"}, flows{"db job UDP/80"})
	s.eventually(func(context.Context) error {
		if slices.ContainsFunc(servers, func(reaches func() bool) bool { return reaches() }) {
			return errors.New("the server reaches the heir over the old connection")
		}
		return nil
	})
}

// udpConnection opens a connection from the pod "job". Its result sends from the
// server's end, and reports whether the pod that has that name by then received it.
func (s scene) udpConnection(server lab.Endpoint, family lab.Family) (reaches func() bool) {
	s.Helper()
	listen := func(end lab.Endpoint, port uint16) (conn *net.UDPConn) {
		s.Must(end.(interface{ Do(func() error) error }).Do(func() (err error) {
			conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(end.Addr(family), port)))
			return err
		}))
		s.Cleanup(func() { conn.Close() })
		return conn
	}
	deliver := func(from, to *net.UDPConn, wait time.Duration) bool {
		_, _ = from.WriteTo([]byte("hello"), to.LocalAddr())
		s.Must(to.SetReadDeadline(time.Now().Add(wait)))
		_, err := to.Read(make([]byte, 8))
		return err == nil
	}
	far, near := listen(server, 0), listen(s.Pods["job"], 0)
	defer near.Close()
	if !deliver(near, far, lab.Timeout) || !deliver(far, near, lab.Timeout) {
		s.Fatalf("no connection to %s", server)
	}
	port := near.LocalAddr().(*net.UDPAddr).AddrPort().Port()
	return func() bool {
		heir := listen(s.Pods["job"], port)
		defer heir.Close()
		return deliver(far, heir, 30*time.Millisecond)
	}
}
