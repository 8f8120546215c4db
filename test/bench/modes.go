package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/datapath"
	"picket.dev/picket/pkg/agent/stream"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/digest"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

// mode is a datapath that the rig can be switched to.
type mode struct {
	name     string
	attach   func(context.Context) (detach func() error, err error)
	enforces bool
	// peers are the remote pods that may reach the server.
	peers []netip.Addr
	// costs are the nanoseconds for a packet, by traffic and by round.
	costs [len(trafficNames)][]float64
}

// peerGroups is the number of apps that the peers belong to.
const peerGroups = 10

// ruleSet sizes the server's policies. Each group of peers may reach all flow
// ports, which its share of the rules divide among them.
type ruleSet struct{ rules, peers, guardRails int }

func (s ruleSet) String() string { return fmt.Sprintf("%d rules and %d peers", s.rules, s.peers) }

func (r *rig) clusterOf(set ruleSet) (c *workload.Cluster, peers []netip.Addr) {
	c = workload.Empty(100, r.seed)
	c.AddNamespace(pairNamespace, nil)
	c.AddPolicy(pairNamespace, "client", workload.Select(roleLabel, "client")).To(
		workload.Ports(lab.UDP, firstFlowPort, closedPort-1), workload.Peer{PodSelector: workload.Select(roleLabel, "server")})
	shares := max(1, set.rules/peerGroups)
	for group := range peerGroups {
		name := fmt.Sprint("group-", group)
		for _, pod := range c.AddApp(pairNamespace, name, max(1, set.peers/peerGroups), nil).Pods {
			peers = append(peers, netip.MustParseAddr(pod.Status.PodIP))
		}
		policy := c.AddPolicy(pairNamespace, name, workload.Select(roleLabel, "server"))
		for share := range shares {
			first, end := firstFlowPort+share*flowPorts/shares, firstFlowPort+(share+1)*flowPorts/shares
			policy.From(workload.Ports(lab.UDP, first, end-1), workload.Peer{PodSelector: workload.Select("app", name)})
		}
	}
	return c, peers
}

func (r *rig) peersOf(set ruleSet) []netip.Addr {
	_, peers := r.clusterOf(set)
	return peers
}

// picket compiles a cluster's records as the agent does, for its own programs.
func (r *rig) picket(set ruleSet) (*mode, error) {
	path, err := datapath.Load()
	if err != nil {
		return nil, err
	}
	r.closers = append(r.closers, path.Close)
	tables := compiler.New(path, compiler.Options{})
	c, peers := r.clusterOf(set)
	for pod, device := range map[*lab.Pod]int{r.client: r.clientLink, r.server: r.serverLink} {
		object := c.NewPod(c.AddApp(pairNamespace, pod.Name, 0, pod.Object.Labels))
		object = running(object, pod.Addr(lab.IPv4))
		if pod == r.client {
			object.Labels["app"] = "group-0"
		}
		c.Pods = append(c.Pods, object)
		tables.SetLocal(pod.Name, compiler.Local{
			Namespace: pairNamespace, Name: object.Name, ID: digest.Pod(object.UID), Labels: object.Labels,
			Addresses: []netip.Addr{pod.Addr(lab.IPv4)}, Device: device, Started: true,
		})
	}
	objects := c.Objects()
	for _, policy := range c.GuardRails(set.guardRails, 25) {
		objects = append(objects, policy)
	}
	change := stream.Change{}
	for _, record := range publish.Snapshot(objects) {
		change[record.Name] = record
	}
	if err := tables.Apply(change); err != nil {
		return nil, err
	}
	if _, err := tables.Commit(); err != nil {
		return nil, err
	}
	return &mode{name: set.String(), enforces: true, peers: peers, attach: r.asPicket(path.IPv4Programs())}, nil
}

// asPicket attaches programs where the agent does, on the way of these packets.
func (r *rig) asPicket(verdict, guard *ebpf.Program) func(context.Context) (func() error, error) {
	return r.attaching(postRouting(verdict), onVeth(guard, r.clientLink, ebpf.AttachTCXIngress), onVeth(guard, r.serverLink, ebpf.AttachTCXIngress))
}

type hook func() (link.Link, error)

func postRouting(program *ebpf.Program) hook {
	return func() (link.Link, error) {
		return link.AttachNetfilter(link.NetfilterOptions{
			Program: program, ProtocolFamily: link.NetfilterProtoIPv4, Hook: link.NetfilterInetPostRouting, Priority: 50,
		})
	}
}

func onVeth(program *ebpf.Program, device int, direction ebpf.AttachType) hook {
	return func() (link.Link, error) {
		return link.AttachTCX(link.TCXOptions{Program: program, Interface: device, Attach: direction})
	}
}

func (r *rig) attaching(hooks ...hook) func(context.Context) (func() error, error) {
	return func(context.Context) (func() error, error) {
		var links []link.Link
		detach := func() (err error) {
			for _, l := range links {
				// Closing is not enough while a program that is being started shares the descriptor.
				err = errors.Join(err, l.Detach(), l.Close())
			}
			return err
		}
		err := r.node.Do(func() error {
			for _, attach := range hooks {
				l, err := attach()
				if err != nil {
					return errors.Join(err, detach())
				}
				links = append(links, l)
			}
			return nil
		})
		return detach, err
	}
}

// emptyPrograms are the least that a verdict at a netfilter hook can cost, and
// the least with a guard on the veth too.
func (r *rig) emptyPrograms(peers []netip.Addr) ([]*mode, error) {
	const accept, next = 1, -1
	var programs []*ebpf.Program
	for _, spec := range []*ebpf.ProgramSpec{
		{Type: ebpf.Netfilter, AttachType: ebpf.AttachNetfilter, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, accept), asm.Return()}},
		{Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, next), asm.Return()}},
	} {
		program, err := ebpf.NewProgram(spec)
		if err != nil {
			return nil, err
		}
		programs, r.closers = append(programs, program), append(r.closers, program.Close)
	}
	return []*mode{
		{name: "an empty netfilter program", peers: peers, attach: r.attaching(postRouting(programs[0]))},
		{name: "empty programs at both hooks", peers: peers, attach: r.asPicket(programs[0], programs[1])},
	}, nil
}

func (r *rig) switching(on, off string) func(context.Context) (func() error, error) {
	return func(ctx context.Context) (func() error, error) {
		return func() error { return r.nft(ctx, off) }, r.nft(ctx, on)
	}
}

// untracked is a node with no policy and no connection tracking either.
func (r *rig) untracked(peers []netip.Addr) *mode {
	return &mode{name: "no tracking", peers: peers, attach: r.switching("delete table ip tracking", keepConntrack)}
}

// writePeers writes addresses to a file that the node can read.
func (r *rig) writePeers(name, format, separator string, peers []netip.Addr) (string, error) {
	var addresses []string
	for _, addr := range append([]netip.Addr{r.client.Addr(lab.IPv4)}, peers...) {
		addresses = append(addresses, addr.String())
	}
	path := filepath.Join(r.node.Dir, name)
	return path, os.WriteFile(path, fmt.Appendf(nil, format, strings.Join(addresses, separator)), 0o644)
}

// nftables has the same rules as a set, and spares established connections.
func (r *rig) nftables(peers []netip.Addr) (*mode, error) {
	path, err := r.writePeers("policy.nft", fmt.Sprintf(`table ip rules {
	set peers { type ipv4_addr; elements = { %%s } }
	chain client { ip daddr %[2]s udp dport %[3]d-%[4]d return; drop; }
	chain server { ip saddr @peers udp dport %[3]d-%[4]d return; drop; }
	chain forward {
		type filter hook forward priority 0;
		ct state established,related accept
		ip saddr vmap { %[1]s : jump client }
		ip daddr vmap { %[2]s : jump server }
	}
}
`, r.client.Addr(lab.IPv4), r.server.Addr(lab.IPv4), firstFlowPort, closedPort-1), ", ", peers)
	return &mode{name: "nftables with sets", enforces: true, peers: peers, attach: r.switching("--file="+path, "delete table ip rules")}, err
}

// peerPrograms has another engine's command load and pin its four programs.
func (r *rig) peerPrograms(ctx context.Context, other peer, peers []netip.Addr) (*mode, error) {
	const pins = "/sys/fs/bpf"
	list, err := r.writePeers("peers.txt", "%s\n", "\n", peers)
	if err != nil {
		return nil, err
	}
	_, err = r.node.Run(ctx, "env", other.arguments("PINS="+pins, "PEERS="+list, "SERVER="+r.server.Addr(lab.IPv4).String(),
		fmt.Sprint("FIRST_PORT=", firstFlowPort), fmt.Sprint("LAST_PORT=", closedPort-1))...)
	if err != nil {
		return nil, err
	}
	var hooks []hook
	for _, pin := range []struct {
		name      string
		device    int
		direction ebpf.AttachType
	}{
		{"from-client", r.clientLink, ebpf.AttachTCXIngress}, {"to-client", r.clientLink, ebpf.AttachTCXEgress},
		{"from-server", r.serverLink, ebpf.AttachTCXIngress}, {"to-server", r.serverLink, ebpf.AttachTCXEgress},
	} {
		program, err := ebpf.LoadPinnedProgram(r.node.Path(filepath.Join(pins, pin.name)), nil)
		if err != nil {
			return nil, fmt.Errorf("--peer-tc left no program at $PINS/%s: %w", pin.name, err)
		}
		r.closers, hooks = append(r.closers, program.Close), append(hooks, onVeth(program, pin.device, pin.direction))
	}
	return &mode{name: other.name, enforces: true, peers: peers, attach: r.attaching(hooks...)}, nil
}
