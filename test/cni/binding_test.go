package cni

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"picket.dev/picket/pkg/cniapi"
	"picket.dev/picket/test/lab"
)

func (n *node) binding() object {
	return object{"bridge": "br0", "isGateway": true, "mtu": 1400, "ipam": n.ipam(), "dns": object{"nameservers": []string{"10.96.0.10"}}}
}

// datagramArrives sends a single UDP datagram, so a link that is not ready loses it.
func datagramArrives(t *testing.T, from, to namespace, address string) {
	t.Helper()
	var receiver *net.UDPConn
	lab.Must(t, to.Do(func(ns.NetNS) (err error) {
		receiver, err = net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(address)})
		return err
	}))
	defer receiver.Close()
	lab.Must(t, from.Do(func(ns.NetNS) error {
		conn, err := net.Dial("udp", receiver.LocalAddr().String())
		if err == nil {
			defer conn.Close()
			_, err = conn.Write([]byte("x"))
		}
		return err
	}))
	lab.Must(t, receiver.SetDeadline(time.Now().Add(30*time.Second)))
	must(receiver.Read(make([]byte, 1)))(t)
}

func TestBindingLifecycle(t *testing.T) {
	forEachVersion(t, func(t *testing.T, n *node) {
		first, second := newSandbox(t, "c1"), newSandbox(t, "c2")
		n.startAgent(t, func(_ context.Context, a cniapi.Attachment) error {
			host, err := n.links.LinkByIndex(a.HostIndex)
			if err == nil && (host.Attrs().Flags&net.FlagUp != 0 || host.Attrs().MasterIndex == 0) {
				return errors.New("the veth must be on the bridge and down until the pod is enforced")
			}
			return err
		})
		added := n.run("ADD", first, n.binding(), object{"runtimeConfig": object{"mac": "02:00:00:00:00:07"}}).ok(t)
		n.run("ADD", second, n.binding()).ok(t)

		result := added.result(t)
		got := fmt.Sprintln(result.IPs[0].Address.String(), result.IPs[1].Gateway, &result.Routes[0].Dst, &result.Routes[1].Dst,
			result.DNS.Nameservers, result.Interfaces[*result.IPs[0].Interface].Mac)
		if got != "10.9.0.2/24 fd00:9::1 0.0.0.0/0 ::/0 [10.96.0.10] 02:00:00:00:00:07\n" || !strings.Contains(string(added.stdout), n.version) {
			t.Errorf("ADD printed %s", added.stdout)
		}
		eth0 := must(first.links.LinkByName("eth0"))(t)
		if attrs := eth0.Attrs(); attrs.MTU != 1400 || attrs.HardwareAddr.String() != "02:00:00:00:00:07" {
			t.Errorf("eth0 has MTU %d and MAC %s", attrs.MTU, attrs.HardwareAddr)
		}
		if addrs := must(first.links.AddrList(eth0, netlink.FAMILY_V6))(t); len(addrs) != 2 {
			t.Errorf("eth0 has %v, want one global and one link-local address", addrs)
		}
		datagramArrives(t, second.namespace, first.namespace, "10.9.0.2")
		datagramArrives(t, second.namespace, first.namespace, "fd00:9::2")
		datagramArrives(t, first.namespace, n.namespace, "10.9.0.1")
		datagramArrives(t, n.namespace, second.namespace, "fd00:9::3")

		n.run("ADD", first, n.binding()).fails(t, types.ErrInternal, "exists")
		if n.version >= "0.4.0" {
			n.run("CHECK", first, n.binding(), added.asPrevious()).ok(t)
			lab.Must(t, first.links.RouteDel(&netlink.Route{Gw: result.IPs[0].Gateway}))
			n.run("CHECK", first, n.binding(), added.asPrevious()).fails(t, types.ErrInternal, "route to 0.0.0.0/0")
		}
		n.run("DEL", first, n.binding()).ok(t)
		n.run("DEL", first, n.binding()).ok(t)
		n.wantPods(t, 1)
	})
}

// wantPods counts what pods hold: a veth, an attachment and two addresses each.
func (n *node) wantPods(t *testing.T, want int) {
	t.Helper()
	veths, leases, attached := len(n.veths(t)), n.leases(t), n.agent.attachments()
	if veths != want || len(leases) != 2*want || len(attached) != want {
		t.Errorf("want %d pods, have %d veths, leases %v and attachments %v", want, veths, leases, attached)
	}
}

func TestFailedBindingUndoesItsWork(t *testing.T) {
	n := newNode(t, "1.0.0")
	n.startAgent(t, func(ctx context.Context, a cniapi.Attachment) error {
		if a.ContainerID == "slow" {
			<-ctx.Done()
			return ctx.Err()
		}
		return errors.New("no room")
	})
	unroutable := n.ipam()
	unroutable["routes"] = []object{{"dst": "10.1.0.0/16", "gw": "10.2.0.1"}}
	for id, test := range map[string]struct {
		keys  object
		code  uint
		cause string
	}{
		"refused":   {nil, types.ErrInternal, "no room"},
		"slow":      {object{"timeout": "500ms"}, types.ErrTryAgainLater, "timed out"},
		"no-agent":  {object{"socket": n.socket() + ".absent"}, types.ErrTryAgainLater, "does not answer"},
		"no-ipam":   {object{"ipam": object{"type": "absent"}}, types.ErrInvalidNetworkConfig, "absent"},
		"bad-ipam":  {object{"ipam": object{"type": "host-local"}}, types.ErrInternal, "no IP ranges"},
		"bad-route": {object{"ipam": unroutable}, types.ErrInternal, "10.1.0.0/16"},
	} {
		box := newSandbox(t, id)
		n.run("ADD", box, n.binding(), test.keys).fails(t, test.code, test.cause)
		n.wantPods(t, 0)
		if left := box.veths(t); len(left) != 0 {
			t.Errorf("%s: the pod still has %v", id, left)
		}
	}
}

func TestLateDelLeavesTheSuccessor(t *testing.T) {
	n, old := newNode(t, "1.0.0"), newSandbox(t, "old")
	n.startAgent(t, nil)
	added := n.run("ADD", old, n.binding()).ok(t)
	n.run("DEL", old, n.binding(), added.asPrevious()).ok(t)
	// The same pod name, namespace path and interface name.
	successor := old
	successor.id = "new"
	again := n.run("ADD", successor, n.binding()).ok(t)
	n.run("DEL", old, n.binding(), added.asPrevious()).ok(t)
	n.run("CHECK", successor, n.binding(), again.asPrevious()).ok(t)
	n.wantPods(t, 1)
}

func TestPodsRaceToMakeTheBridge(t *testing.T) {
	n := newNode(t, "1.1.0")
	n.startAgent(t, nil)
	outcomes := make([]outcome, 12)
	var adds sync.WaitGroup
	for i := range outcomes {
		box := newSandbox(t, fmt.Sprint("c", i))
		adds.Go(func() { outcomes[i] = n.run("ADD", box, n.binding()) })
	}
	adds.Wait()
	for _, o := range outcomes {
		o.ok(t)
	}
	n.wantPods(t, len(outcomes))
}

func TestStatusAndGC(t *testing.T) {
	n := newNode(t, "1.1.0")
	n.run("STATUS", sandbox{}, n.binding()).fails(t, types.ErrPluginNotAvailable, "does not answer")
	n.startAgent(t, nil)
	n.run("STATUS", sandbox{}, n.binding()).ok(t)
	for _, key := range []string{"cni.dev/valid-attachments", "cni.dev/attachments"} {
		live := newSandbox(t, "live")
		added := n.run("ADD", live, n.binding()).ok(t)
		stale := newSandbox(t, "stale")
		n.run("ADD", stale, n.binding()).ok(t)
		n.run("GC", sandbox{}, n.binding(), object{"name": "another"}).ok(t)
		n.wantPods(t, 2)

		n.run("GC", sandbox{}, n.binding(), object{key: []types.GCAttachment{{ContainerID: "live", IfName: "eth0"}}}).ok(t)
		n.run("CHECK", live, n.binding(), added.asPrevious()).ok(t)
		if veths, attached := n.veths(t), n.agent.attachments(); len(veths) != 1 || len(attached) != 1 {
			t.Errorf("%s: GC left %d veths and %v", key, len(veths), attached)
		}
		n.run("DEL", live, n.binding()).ok(t)
		n.run("DEL", stale, n.binding()).ok(t)
	}
}
