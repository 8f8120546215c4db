package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"picket.dev/picket/pkg/cniapi"
	"picket.dev/picket/pkg/cniconf"
	"picket.dev/picket/test/lab"
)

// wire runs a reference plugin, with one IPv4 address for speed.
func (n *node) wire(t *testing.T, plugin string, box sandbox) outcome {
	t.Helper()
	return n.run("ADD", box, object{"type": plugin, "ipam": object{"type": "host-local", "dataDir": n.dir, "subnet": "10.9.0.0/24"}}).ok(t)
}

func TestChainedLifecycle(t *testing.T) {
	forEachVersion(t, func(t *testing.T, n *node) {
		box := newSandbox(t, "c1")
		wired := n.wire(t, "ptp", box)
		n.run("ADD", box, wired.asPrevious()).fails(t, types.ErrTryAgainLater, `"cniVersion":"`+n.version+`"`)
		n.run("DEL", box, wired.asPrevious()).ok(t)

		n.startAgent(t, nil)
		added := n.run("ADD", box, wired.asPrevious()).ok(t)
		if !bytes.Equal(added.stdout, wired.stdout) {
			t.Errorf("ADD changed the result from %s to %s", wired.stdout, added.stdout)
		}
		got := fmt.Sprint(n.agent.attachments())
		if want := fmt.Sprintf("map[{c1 eth0}:{{c1 eth0} net shop web uid-c1 %d [10.9.0.2]}]", n.veths(t)[0].Attrs().Index); got != want {
			t.Errorf("the agent has %s, want %s", got, want)
		}
		if n.version < "0.4.0" {
			n.run("CHECK", box, added.asPrevious()).fails(t, types.ErrIncompatibleCNIVersion, "CHECK")
			return
		}
		n.run("CHECK", box, added.asPrevious()).ok(t)
		n.run("DEL", box).ok(t)
		n.run("DEL", box, added.asPrevious()).ok(t)
		n.run("CHECK", box, added.asPrevious()).fails(t, types.ErrUnknownContainer, "not enforced")
	})
}

func TestEveryInterfaceIsAttachedOrNone(t *testing.T) {
	n, box := newNode(t, "1.0.0"), newSandbox(t, "c1")
	result := n.wire(t, "ptp", box).result(t)
	// Its peer is in a third namespace, where it has the index of the node's veth.
	elsewhere := newNamespace(t)
	veth := netlink.NewVeth(netlink.LinkAttrs{Name: "net1"})
	veth.PeerName, veth.PeerNamespace = "far", netlink.NsFd(elsewhere.Fd())
	lab.Must(t, box.links.LinkAdd(veth))
	previous := object{"prevResult": object{
		"interfaces": []any{result.Interfaces[0], result.Interfaces[1], object{"name": "net1", "sandbox": box.path()}},
		"ips":        []any{result.IPs[0], object{"address": "fd00:7::2/64", "interface": 2}},
	}}
	refusals := make(chan error, 1)
	refusals <- errors.New("no room")
	close(refusals)
	n.startAgent(t, func(_ context.Context, a cniapi.Attachment) error {
		if a.IfName == "net1" {
			return <-refusals
		}
		return nil
	})

	n.run("ADD", box, previous).fails(t, types.ErrInternal, "no room")
	if left := n.agent.attachments(); len(left) != 0 {
		t.Errorf("a failed ADD left %v", left)
	}
	n.run("ADD", box, previous).ok(t)
	attached := n.agent.attachments()
	if second := attached[cniapi.Interface{ContainerID: "c1", IfName: "net1"}]; len(attached) != 2 || second.HostIndex != 0 || fmt.Sprint(second.IPs) != "[fd00:7::2]" {
		t.Errorf("the agent has %v", attached)
	}
	n.run("DEL", box, previous).ok(t)
	if left := n.agent.attachments(); len(left) != 0 {
		t.Errorf("DEL left %v", left)
	}
}

func TestChainedBridgeCallsNetfilter(t *testing.T) {
	n, box := newNode(t, "1.0.0"), newSandbox(t, "c1")
	n.startAgent(t, nil)
	n.run("ADD", box, n.wire(t, "bridge", box).asPrevious()).ok(t)
	lab.Must(t, n.Do(func(ns.NetNS) error {
		out, err := exec.Command("ip", "-d", "link", "show", "cni0").Output()
		if !strings.Contains(string(out), "nf_call_iptables 1 nf_call_ip6tables 1") {
			t.Errorf("the bridge is %s", out)
		}
		return err
	}))
}

func TestHungAgent(t *testing.T) {
	n, box := newNode(t, "1.1.0"), newSandbox(t, "c1")
	defer must(cniapi.Listen(n.socket()))(t).Close()
	brief := object{"timeout": "50ms"}
	n.run("ADD", box, n.wire(t, "ptp", box).asPrevious(), brief).fails(t, types.ErrTryAgainLater, "timed out")
	n.run("DEL", box, brief).ok(t)
	n.run("STATUS", sandbox{}, brief).fails(t, types.ErrPluginNotAvailable, "timed out")
}

func TestOtherContainersNeedNoAgent(t *testing.T) {
	n, box := newNode(t, "1.0.0"), newSandbox(t, "c1")
	box.args = ""
	wired := n.wire(t, "ptp", box)
	if got := n.run("ADD", box, wired.asPrevious()).ok(t); !bytes.Equal(got.stdout, wired.stdout) {
		t.Errorf("ADD printed %s", got.stdout)
	}
}

func TestLeftoverEntryStopsBlockingPods(t *testing.T) {
	n, box := newNode(t, "1.1.0"), newSandbox(t, "c1")
	pods, agentPod := t.TempDir(), "kube-system_picket-agent-abcde_1"
	dirs := cniconf.Dirs{Bin: t.TempDir()}
	lab.Must(t, dirs.InstallBinary(n.picket, cniconf.Receipt{AgentPods: pods + "/kube-system_picket-agent-*"}))
	n.picket = filepath.Join(dirs.Bin, "picket-cni")
	lab.Must(t, errors.Join(os.Mkdir(filepath.Join(pods, agentPod), 0o755), os.Mkdir(pods+"/shop_web_2", 0o755)))
	previous := n.wire(t, "ptp", box).asPrevious()
	n.run("ADD", box, previous).fails(t, types.ErrTryAgainLater, "does not answer")

	lab.Must(t, os.Remove(filepath.Join(pods, agentPod)))
	n.run("ADD", box, previous).fails(t, types.ErrTryAgainLater, "does not answer")
	long := time.Now().Add(-2 * cniconf.AbandonAfter)
	lab.Must(t, os.Chtimes(cniconf.AbsenceFile(n.socket()), long, long))
	n.run("STATUS", sandbox{}).ok(t)
	n.run("ADD", box, previous).ok(t)
}

func TestBadCalls(t *testing.T) {
	n, box := newNode(t, "1.0.0"), newSandbox(t, "c1")
	n.run("ADD", box).fails(t, types.ErrInvalidNetworkConfig, "no previous result")
	n.run("ADD", box, object{"cniVersion": "0.2.0"}).fails(t, types.ErrIncompatibleCNIVersion, "0.2.0")
	n.run("ADD", box, object{"bridge": "br0"}).fails(t, types.ErrInvalidNetworkConfig, "ipam")
	n.run("ADD", box, object{"bridge": "lo", "ipam": n.ipam()}).fails(t, types.ErrInvalidNetworkConfig, "not a bridge")
	box.namespace = n.namespace
	n.run("ADD", box, object{"bridge": "br0", "ipam": n.ipam()}).fails(t, types.ErrInvalidNetNS, "node's own")
}

func TestVersion(t *testing.T) {
	var got struct{ SupportedVersions []string }
	lab.Must(t, json.Unmarshal(newNode(t, "1.1.0").run("VERSION", sandbox{}).ok(t).stdout, &got))
	if !reflect.DeepEqual(got.SupportedVersions, specVersions) {
		t.Errorf("VERSION lists %v", got.SupportedVersions)
	}
}

func TestLogging(t *testing.T) {
	n, box := newNode(t, "1.0.0"), newSandbox(t, "c1")
	if log := n.run("DEL", box).ok(t).stderr; len(log) != 0 {
		t.Errorf("by default it logged %s", log)
	}
	debug, file := object{"logLevel": "debug"}, filepath.Join(n.dir, "log")
	toStderr := n.run("DEL", box, debug).ok(t).stderr
	n.run("DEL", box, debug, object{"logFile": file}).ok(t)
	for _, log := range [][]byte{toStderr, must(os.ReadFile(file))(t)} {
		if !bytes.Contains(log, []byte("command=DEL containerID=c1")) {
			t.Errorf("the debug log is %q", log)
		}
	}
}

func TestPluginLinksNothingSlowToStart(t *testing.T) {
	for dep := range strings.FieldsSeq(string(must(exec.Command("go", "list", "-deps", "../../cmd/cni").Output())(t))) {
		if dep == "net/http" || strings.HasPrefix(dep, "k8s.io/") {
			t.Errorf("picket-cni imports %s", dep)
		}
	}
}
