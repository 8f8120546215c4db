package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

// traffic is a kind of UDP packet to the server pod.
type traffic int

const (
	// established packets belong to one flow that has been answered.
	established traffic = iota
	// firstContact packets each open a flow to a port not used lately, so that
	// no cached verdict applies.
	firstContact
	// repeatContact packets each open a flow to one port, from a new source port.
	repeatContact
	// remoteContact is firstContact from random pods of other nodes.
	remoteContact
)

var trafficNames = [...]string{"established packet", "new connection", "repeated connection", "remote connection"}

const (
	// The server listens on flowPorts ports, several times what a verdict cache holds.
	firstFlowPort = 10000
	flowPorts     = 4096
	closedPort    = firstFlowPort + flowPorts
	// A turn sends batches of each kind. A batch fits a socket's buffer.
	batchSize      = 64
	batchesPerTurn = 16
	sourcePorts    = 256
	// After maxRounds a flow would be used twice, and be new no longer.
	maxRounds = sourcePorts * flowPorts / (batchSize * batchesPerTurn)
)

// rig is a node with a client pod, a server pod, and a sandbox that no datapath
// knows, which stands for the network and sends from other nodes' pods' addresses.
type rig struct {
	node           *lab.Node
	client, server *lab.Pod
	clientLink     int
	serverLink     int
	seed           uint64
	random         *rand.Rand

	listeners sockets
	senders   [len(trafficNames)]sockets
	closers   []func() error
}

func newRig(ctx context.Context, node *lab.Node, seed uint64) (*rig, error) {
	r := &rig{node: node, seed: seed, random: rand.New(rand.NewPCG(seed, 1))}
	if err := r.build(ctx); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *rig) build(ctx context.Context) (err error) {
	if r.client, r.server, err = startPair(ctx, r.node); err != nil {
		return err
	}
	for pod, index := range map[*lab.Pod]*int{r.client: &r.clientLink, r.server: &r.serverLink} {
		link, err := pod.Sandbox().HostLink()
		if err != nil {
			return err
		}
		*index = link.Attrs().Index
	}
	network, err := r.node.StartPod(ctx, lab.PodSpec{Name: "network", Families: onlyIPv4})
	if err != nil {
		return err
	}
	err = network.Do(func() error {
		const loopback = 1
		pods := &net.IPNet{IP: workload.PodRange.Addr().AsSlice(), Mask: net.CIDRMask(workload.PodRange.Bits(), 32)}
		return netlink.RouteAdd(&netlink.Route{Dst: pods, LinkIndex: loopback, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST})
	})
	if err != nil {
		return err
	}
	for kind := range r.senders {
		from := r.client
		if traffic(kind) == remoteContact {
			from = network
		}
		if r.senders[kind], err = openSockets(from, 20000+kind*sourcePorts, sourcePorts); err != nil {
			return err
		}
	}
	if r.listeners, err = openSockets(r.server, firstFlowPort, flowPorts+1); err != nil {
		return err
	}
	return r.nft(ctx, keepConntrack)
}

func (r *rig) close() {
	r.listeners.close()
	for _, senders := range r.senders {
		senders.close()
	}
	for _, release := range r.closers {
		_ = release() // nothing is attached any more
	}
}

func (r *rig) nft(ctx context.Context, args ...string) error {
	_, err := r.node.Run(ctx, "nft", args...)
	return err
}

// takeTurn attaches a datapath, and notes the cost of each kind of traffic.
func (r *rig) takeTurn(ctx context.Context, m *mode) (err error) {
	if m.attach != nil {
		detach, attachErr := m.attach(ctx)
		if attachErr != nil {
			return attachErr
		}
		defer func() { err = errors.Join(err, detach()) }()
	}
	if err := r.node.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }); err != nil {
		return err
	}
	round := len(m.costs[established])
	if err := r.establish(round); err != nil {
		return err
	}
	for kind := range m.costs {
		var samples []time.Duration
		for batch := range batchesPerTurn {
			took, err := r.send(r.batch(m, traffic(kind), round, batch))
			if err != nil {
				return fmt.Errorf("%s: %w", trafficNames[kind], err)
			}
			samples = append(samples, took)
		}
		// Interruptions only ever add time.
		m.costs[kind] = append(m.costs[kind], float64(percentile(samples, 0.25))/batchSize)
	}
	// A datapath that let everything through would look quick too.
	if err := unix.Sendto(r.senders[established][0], payload, 0, r.serverAt(closedPort)); err != nil {
		return os.NewSyscallError("sendto", err)
	}
	wait := time.Duration(0)
	if !m.enforces {
		wait = arrivalWait
	}
	if arrived := receive(r.listeners[flowPorts], wait); arrived == m.enforces {
		return fmt.Errorf("a packet to a port that no rule opens was %s", lab.Allowed(arrived))
	}
	return nil
}

var payload = make([]byte, 64)

const arrivalWait = 5 * time.Second

func (r *rig) serverAt(port int) *unix.SockaddrInet4 {
	return socketAddress(r.server.Addr(lab.IPv4), port)
}

// establish has the round's established flow answered.
func (r *rig) establish(round int) error {
	first := r.batch(nil, established, round, 0)[:1]
	if _, err := r.send(first); err != nil {
		return err
	}
	client, err := unix.Getsockname(first[0].from)
	if err != nil {
		return os.NewSyscallError("getsockname", err)
	}
	back := socketAddress(r.client.Addr(lab.IPv4), client.(*unix.SockaddrInet4).Port)
	if err := unix.Sendto(r.listeners[first[0].to.Port-firstFlowPort], payload, 0, back); err != nil {
		return os.NewSyscallError("sendto", err)
	}
	if !receive(first[0].from, arrivalWait) {
		return errors.New("an answer was dropped")
	}
	return nil
}

type datagram struct {
	from int
	to   *unix.SockaddrInet4
	// source is a control message that sets the source address.
	source []byte
}

func (r *rig) batch(m *mode, kind traffic, round, batch int) []datagram {
	datagrams := make([]datagram, batchSize)
	for i := range datagrams {
		n := (round*batchesPerTurn+batch)*batchSize + i
		// An odd stride visits every port, and never its neighbour next.
		const stride = 1531
		sender, port := n/flowPorts, n*stride
		switch kind {
		case established:
			sender, port = round, round
		case repeatContact:
			sender, port = n, n/sourcePorts
		case remoteContact:
			datagrams[i].source = sourceMessage(m.peers[r.random.IntN(len(m.peers))])
		}
		datagrams[i].from, datagrams[i].to = r.senders[kind][sender%sourcePorts], r.serverAt(firstFlowPort+port%flowPorts)
	}
	return datagrams
}

func sourceMessage(addr netip.Addr) []byte {
	return unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: addr.As4()})
}

// send returns the CPU time that the datagrams took, once all have arrived.
func (r *rig) send(datagrams []datagram) (time.Duration, error) {
	start := clock(unix.CLOCK_THREAD_CPUTIME_ID)
	for _, d := range datagrams {
		if err := unix.Sendmsg(d.from, payload, d.source, d.to, 0); err != nil {
			return 0, os.NewSyscallError("sendmsg", err)
		}
	}
	took := clock(unix.CLOCK_THREAD_CPUTIME_ID) - start
	for _, d := range datagrams {
		if !receive(r.listeners[d.to.Port-firstFlowPort], arrivalWait) {
			return 0, fmt.Errorf("a packet to port %d was dropped", d.to.Port)
		}
	}
	return took, nil
}

// receive takes one datagram from a socket, if one comes in time.
func receive(fd int, wait time.Duration) bool {
	var buffer [1]byte
	for deadline := time.Now().Add(wait); ; time.Sleep(time.Millisecond) {
		if _, err := unix.Read(fd, buffer[:]); err == nil {
			return true
		}
		if !time.Now().Before(deadline) {
			return false
		}
	}
}
