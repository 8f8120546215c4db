package lab

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ProxyMode is a mode of kube-proxy.
type ProxyMode string

const (
	IPTables ProxyMode = "iptables"
	NFTables ProxyMode = "nftables"
)

// Where a node keeps what CNI needs, and the bridge of a bridged node.
const (
	CNIBinDir    = "/opt/cni/bin"
	ConflistPath = "/etc/cni/net.d/10-lab.conflist"
	BridgeName   = "cni0"
)

// NodeOptions describe a node. The zero value is a routed node with picket-cni
// in its chain and no kube-proxy.
type NodeOptions struct {
	// Bridged wires pods with the bridge plugin in place of ptp.
	Bridged bool
	// NoPicketCNI leaves picket-cni out of the chain.
	NoPicketCNI bool
	// KubeProxy runs kube-proxy in this mode.
	KubeProxy ProxyMode
	Labels    map[string]string
}

// Node is a host that runs pods. Node i has the addresses 172.30.0.(10+i) and
// fd00:30::(10+i), and its pods are in 10.244.i.0/24 and fd00:244:0:i::/64.
type Node struct {
	*Host
	Options NodeOptions
	// Agent is the last that was started.
	Agent     *Daemon
	KubeProxy *Process
	Kubelet   *Process

	index int
	cni   *libcni.CNIConfig
	// These are sets: of each open *Sandbox, and of each netip.Addr that one has had.
	sandboxes, usedAddrs sync.Map
}

func (l *Lab) startNode(index int, options NodeOptions) (*Node, error) {
	h, err := l.startHost(fmt.Sprint("node-", index), firstNode-1+index)
	if err != nil {
		return nil, err
	}
	if l.options.Kubelet {
		options.KubeProxy = cmp.Or(options.KubeProxy, IPTables)
		options.NoPicketCNI = options.NoPicketCNI || !l.options.Picket
	}
	n := &Node{Host: h, Options: options, index: index}
	l.onClose(func() {
		for s := range n.sandboxes.Range {
			s.(*Sandbox).close()
		}
	})
	if err := errors.Join(n.Sysctl("ipv4/ip_forward", "1"), n.Sysctl("ipv6/conf/all/forwarding", "1")); err != nil {
		return nil, err
	}
	if options.Bridged {
		err := errors.Join(n.Sysctl("bridge/bridge-nf-call-iptables", "1"), n.Sysctl("bridge/bridge-nf-call-ip6tables", "1"))
		if err != nil {
			return nil, fmt.Errorf("a bridged node needs `modprobe br_netfilter`: %w", err)
		}
		if err := n.Do(n.makeBridge); err != nil {
			return nil, fmt.Errorf("making %s on %s: %w", BridgeName, n, err)
		}
	}
	return n, n.installCNI()
}

func (n *Node) installCNI() error {
	for _, dir := range []string{CNIBinDir, filepath.Dir(ConflistPath), netnsDir} {
		if err := os.MkdirAll(n.Path(dir), 0o755); err != nil {
			return err
		}
	}
	plugins, _ := filepath.Glob(filepath.Join(n.lab.tools.CNI, "*"))
	if !n.lab.options.Kubelet || n.lab.options.Picket {
		plugins = append(plugins, n.lab.Path("bin/picket-cni"))
	}
	for _, plugin := range plugins {
		if err := n.InstallPlugin(filepath.Base(plugin), plugin); err != nil {
			return err
		}
	}
	log, err := openLog(filepath.Join(n.Dir, "cni.log"))
	if err != nil {
		return err
	}
	n.lab.onClose(func() { log.Close() })
	n.cni = libcni.NewCNIConfig([]string{CNIBinDir}, &invoke.DefaultExec{RawExec: &invoke.RawExec{Stderr: log}})
	chain := []Plugin{n.PrimaryPlugin()}
	if !n.Options.NoPicketCNI {
		chain = append(chain, PicketPlugin())
	}
	return n.SetChain(chain...)
}

// InstallPlugin makes a program the node's CNI plugin of the given type.
func (n *Node) InstallPlugin(name, program string) error {
	link := n.Path(filepath.Join(CNIBinDir, name))
	if err := os.Symlink(program, link+".new"); err != nil {
		return err
	}
	return os.Rename(link+".new", link)
}

// PodCIDR returns the range of the node's pods.
func (n *Node) PodCIDR(f Family) netip.Prefix { return podCIDR(n.index, f) }

// Plugin is an entry of a CNI chain.
type Plugin = map[string]any

// PicketPlugin returns Picket's entry.
func PicketPlugin() Plugin { return Plugin{"type": "picket-cni"} }

// PrimaryPlugin returns the node's ptp or bridge entry.
func (n *Node) PrimaryPlugin() Plugin {
	plugin := Plugin{"type": "ptp", "capabilities": map[string]bool{"ips": true}, "ipam": n.ipam(Families)}
	if n.Options.Bridged {
		plugin["type"], plugin["bridge"], plugin["hairpinMode"] = "bridge", BridgeName, true
	}
	return plugin
}

func (n *Node) ipam(families []Family) Plugin {
	var ranges, routes []any
	for _, f := range families {
		ranges = append(ranges, []any{map[string]any{"subnet": n.PodCIDR(f)}})
		routes = append(routes, map[string]any{"dst": netip.PrefixFrom(n.Addr(f), 0).Masked()})
	}
	return Plugin{"type": "host-local", "ranges": ranges, "routes": routes}
}

// SetChain sets the plugins that wire new sandboxes.
func (n *Node) SetChain(plugins ...Plugin) error {
	version := "1.1.0"
	if n.lab.options.Kubelet {
		version = "1.0.0" // containerd 1 knows no later one.
	}
	conflist, err := json.Marshal(map[string]any{"cniVersion": version, "name": "lab", "plugins": plugins})
	if err != nil {
		return err
	}
	return n.SetConflist(conflist)
}

// SetConflist replaces the file at ConflistPath, which each new sandbox reads.
func (n *Node) SetConflist(conflist []byte) error {
	path := n.Path(ConflistPath)
	if err := os.WriteFile(path+".new", conflist, 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// conflist reads the node's chain. Given families, it narrows the first
// plugin's address management to them.
func (n *Node) conflist(families []Family) (*libcni.NetworkConfigList, error) {
	data, err := os.ReadFile(n.Path(ConflistPath))
	if err != nil {
		return nil, err
	}
	list, err := libcni.NetworkConfFromBytes(data)
	if err != nil || len(families) == 0 {
		return list, err
	}
	list.Plugins[0], err = libcni.InjectConf(list.Plugins[0], Plugin{"ipam": n.ipam(families)})
	return list, err
}

// CNI runs fn on the node with its runtime and chain, for verbs such as GC and STATUS.
func (n *Node) CNI(fn func(libcni.CNI, *libcni.NetworkConfigList) error) error {
	list, err := n.conflist(nil)
	if err != nil {
		return err
	}
	return n.Enter(func() error { return fn(n.cni, list) })
}

// join registers the node, as kubelet would, and starts its daemons.
func (n *Node) join(ctx context.Context) error {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: map[string]string{corev1.LabelHostname: n.Name}}}
	maps.Copy(node.Labels, n.Options.Labels)
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	for _, f := range Families {
		node.Spec.PodCIDRs = append(node.Spec.PodCIDRs, n.PodCIDR(f).String())
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: n.Addr(f).String()})
	}
	node.Spec.PodCIDR = node.Spec.PodCIDRs[0]
	if _, err := n.lab.Client.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{}); err != nil {
		return err
	}
	if n.lab.options.Kubelet {
		if err := n.StartKubelet(ctx); err != nil {
			return err
		}
	}
	if n.Options.KubeProxy == "" {
		return nil
	}
	return n.StartKubeProxy(ctx, n.Options.KubeProxy)
}

// StartKubeProxy returns when the node reaches the API server through its Service.
func (n *Node) StartKubeProxy(ctx context.Context, mode ProxyMode) (err error) {
	program := map[ProxyMode]string{IPTables: "iptables", NFTables: "nft"}[mode]
	if _, err := exec.LookPath(findProgram(n.lab.path, program)); err != nil {
		return fmt.Errorf("kube-proxy needs the %s package: %w", mode, err)
	}
	// The zeros keep kube-proxy away from machine-wide settings.
	n.KubeProxy, err = n.Start("kube-proxy", "kube-proxy", "--kubeconfig="+n.lab.Kubeconfig, "--proxy-mode="+string(mode),
		"--cluster-cidr="+clusterCIDRs, "--conntrack-max-per-core=0", "--conntrack-min=0", "--oom-score-adj=0")
	if err != nil {
		return err
	}
	return n.KubeProxy.waitUntil(ctx, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, 250*time.Millisecond)
		defer cancel()
		conn, err := n.Dial(ctx, "tcp", apiServiceIP+":443")
		if err != nil {
			return err
		}
		return conn.Close()
	})
}
