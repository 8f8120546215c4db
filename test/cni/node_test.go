// Package cni tests the picket-cni binary in real network namespaces.
package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"picket.dev/picket/pkg/cniapi"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/lab/tools"
)

var specVersions = []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}

type object = map[string]any

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		lab.Must(t, err)
		return value
	}
}

// namespace is a network namespace with no name, so nothing outlives the test.
type namespace struct {
	ns.NetNS
	links *netlink.Handle
}

func newNamespace(t *testing.T) namespace {
	t.Helper()
	netNS := must(ns.TempNetNS())(t)
	links := must(netlink.NewHandleAt(netns.NsHandle(netNS.Fd())))(t)
	t.Cleanup(func() {
		links.Close()
		netNS.Close()
	})
	return namespace{netNS, links}
}

func (n namespace) path() string {
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.Fd())
}

func (n namespace) veths(t *testing.T) []netlink.Link {
	t.Helper()
	return slices.DeleteFunc(must(n.links.LinkList())(t), func(l netlink.Link) bool { return l.Type() != "veth" })
}

// node runs plugins as a container runtime does, with a stand-in for the agent.
type node struct {
	namespace
	version string
	dir     string
	// picket is the plugin's binary, and plugins the folder of the reference ones.
	picket, plugins string
	agent           *fakeAgent
}

func newNode(t *testing.T, version string) *node {
	t.Helper()
	if os.Geteuid() != 0 && os.Getenv("CI") != "true" {
		t.Skip(lab.ErrNotRoot)
	}
	return &node{
		namespace: newNamespace(t), version: version, dir: t.TempDir(),
		picket:  filepath.Join(must(tools.Checkout())(t), "bin/picket-cni"),
		plugins: must(tools.Ensure(t.Context(), os.Stderr))(t).CNI,
	}
}

func forEachVersion(t *testing.T, test func(*testing.T, *node)) {
	for _, version := range specVersions {
		t.Run(version, func(t *testing.T) { test(t, newNode(t, version)) })
	}
}

func (n *node) socket() string { return filepath.Join(n.dir, "s") }

// startAgent serves the socket. onAdd, if not nil, decides each Add.
func (n *node) startAgent(t *testing.T, onAdd func(context.Context, cniapi.Attachment) error) {
	t.Helper()
	n.agent = &fakeAgent{onAdd: onAdd, attached: map[cniapi.Interface]cniapi.Attachment{}}
	listener := must(cniapi.Listen(n.socket()))(t)
	done := make(chan error)
	go func() { done <- cniapi.Serve(t.Context(), listener, n.agent) }()
	t.Cleanup(func() { lab.Must(t, <-done) })
}

func (n *node) ipam() object {
	return object{
		"type": "host-local", "dataDir": n.dir,
		"ranges": [][]object{{{"subnet": "10.9.0.0/24"}}, {{"subnet": "fd00:9::/64"}}},
	}
}

func (n *node) leases(t *testing.T) []string {
	t.Helper()
	return must(filepath.Glob(filepath.Join(n.dir, "net", "[1f]*")))(t)
}

type sandbox struct {
	namespace
	id, ifName, args string
}

func newSandbox(t *testing.T, id string) sandbox {
	t.Helper()
	return sandbox{newNamespace(t), id, "eth0", "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;K8S_POD_UID=uid-" + id}
}

// outcome is what a plugin printed.
type outcome struct {
	stdout, stderr []byte
	failure        *types.Error
}

// run runs a plugin, picket-cni unless the keys give a type.
func (n *node) run(verb string, box sandbox, keys ...object) outcome {
	conf := object{"cniVersion": n.version, "name": "net", "type": "picket-cni", "socket": n.socket()}
	for _, more := range keys {
		maps.Copy(conf, more)
	}
	stdin, _ := json.Marshal(conf)
	var stdout, stderr bytes.Buffer
	cmd := exec.Command(n.picket)
	if name := conf["type"].(string); name != "picket-cni" {
		cmd = exec.Command(filepath.Join(n.plugins, name))
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(stdin), &stdout, &stderr
	cmd.Env = []string{"CNI_COMMAND=" + verb, "CNI_PATH=" + n.plugins}
	if box.id != "" {
		cmd.Env = append(cmd.Env, "CNI_CONTAINERID="+box.id, "CNI_IFNAME="+box.ifName, "CNI_NETNS="+box.path(), "CNI_ARGS="+box.args)
	}
	err := n.Do(func(ns.NetNS) error { return cmd.Run() })
	out := outcome{stdout: stdout.Bytes(), stderr: stderr.Bytes()}
	if err != nil {
		out.failure = &types.Error{}
		if json.Unmarshal(out.stdout, out.failure) != nil {
			out.failure.Msg = fmt.Sprintf("no error result: %v: %s", err, out.stderr)
		}
	}
	return out
}

func (o outcome) ok(t *testing.T) outcome {
	t.Helper()
	if o.failure != nil {
		t.Fatalf("code %d: %v", o.failure.Code, o.failure)
	}
	return o
}

func (o outcome) fails(t *testing.T, code uint, cause string) {
	t.Helper()
	if o.failure == nil || o.failure.Code != code || !bytes.Contains(o.stdout, []byte(cause)) {
		t.Fatalf("got %s%s, want code %d and %q", o.stdout, o.stderr, code, cause)
	}
}

func (o outcome) asPrevious() object { return object{"prevResult": json.RawMessage(o.stdout)} }

func (o outcome) result(t *testing.T) *current.Result {
	t.Helper()
	return must(current.NewResultFromResult(must(create.CreateFromBytes(o.stdout))(t)))(t)
}

type fakeAgent struct {
	onAdd    func(context.Context, cniapi.Attachment) error
	mu       sync.Mutex
	attached map[cniapi.Interface]cniapi.Attachment
}

func (f *fakeAgent) attachments() map[cniapi.Interface]cniapi.Attachment {
	f.mu.Lock()
	defer f.mu.Unlock()
	return maps.Clone(f.attached)
}

func (f *fakeAgent) Add(ctx context.Context, a cniapi.Attachment) error {
	if f.onAdd != nil {
		if err := f.onAdd(ctx, a); err != nil {
			return err
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.attached[a.Interface] = a
	return nil
}

func (f *fakeAgent) Delete(_ context.Context, id cniapi.Interface) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.attached, id)
	return nil
}

func (f *fakeAgent) Check(_ context.Context, a cniapi.Attachment) error {
	if fmt.Sprint(f.attachments()[a.Interface]) != fmt.Sprint(a) {
		return types.NewError(types.ErrUnknownContainer, "not enforced", "")
	}
	return nil
}

func (f *fakeAgent) Collect(_ context.Context, network string, valid []cniapi.Interface) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	maps.DeleteFunc(f.attached, func(id cniapi.Interface, a cniapi.Attachment) bool {
		return a.Network == network && !slices.Contains(valid, id)
	})
	return nil
}

func (f *fakeAgent) Status(context.Context) error { return nil }
