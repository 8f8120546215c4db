package cniconf

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
)

const flannel = "{\r\n\t\"name\": \"cbr0\", \"x-unknown\": {\"plugins\": 9007199254740993},\r\n\t\"cniVersion\": \"0.3.1\",\r\n" +
	"\t\"plugins\": [\r\n\t\t{\"type\": \"flannel\", \"odd\": \"<]}>\"},\r\n\t\t{\"type\": \"portmap\"}\r\n\t]\r\n}\r\n"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newNode returns folders that hold the given configurations and an installed binary.
func newNode(t *testing.T, configs map[string]string, receipt Receipt) Dirs {
	t.Helper()
	d := Dirs{Conf: t.TempDir(), Bin: t.TempDir()}
	for name, content := range configs {
		must(t, os.WriteFile(filepath.Join(d.Conf, name), []byte(content), 0o644))
	}
	must(t, d.InstallBinary("cniconf_test.go", receipt))
	return d
}

func contents(t *testing.T, dir string) map[string]string {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	files := map[string]string{}
	for _, e := range entries {
		data, err := os.ReadFile(filepath.Join(dir, e.Name()))
		must(t, err)
		files[e.Name()] = string(data)
	}
	return files
}

// activeChain reads the folder as a container runtime does.
func activeChain(t *testing.T, dir string) string {
	t.Helper()
	files, err := libcni.ConfFiles(dir, []string{".conf", ".conflist", ".json"})
	must(t, err)
	list, err := libcni.NetworkConfFromFile(slices.Min(files))
	must(t, err)
	chain := list.Name + ":"
	for _, p := range list.Plugins {
		chain += " " + p.Network.Type
	}
	return chain
}

func TestInstallAndRemoveLeaveNoTrace(t *testing.T) {
	for want, configs := range map[string]map[string]string{
		"cbr0: flannel portmap picket-cni": {"10-flannel.conflist": flannel, "99-other.conflist": flannel, "00-notes.txt": "x"},
		"solo: multus picket-cni":          {"00-multus.conf": `{"cniVersion":"1.0.0","name":"solo","type":"multus"}`, "10-b.conflist": flannel},
		"mine: ptp picket-cni":             {"10-picket.conflist": `{"cniVersion":"1.1.0","name":"mine","plugins":[{"type":"ptp"}]}`},
	} {
		d := newNode(t, configs, Receipt{})
		for _, wantWrite := range []bool{true, false} {
			if written, err := d.EnsureEntry(); err != nil || (written != "") != wantWrite {
				t.Fatalf("%s: EnsureEntry wrote %q, %v", want, written, err)
			}
		}
		if got := activeChain(t, d.Conf); got != want {
			t.Errorf("the runtime would use %q, want %q", got, want)
		}
		must(t, d.Remove())
		must(t, d.Remove())
		if conf, bin := contents(t, d.Conf), contents(t, d.Bin); !maps.Equal(conf, configs) || len(bin) != 0 {
			t.Errorf("%s: removal left %q and %d programs", want, conf, len(bin))
		}
	}
}

func TestWrapperGoesWithItsOriginal(t *testing.T) {
	d := newNode(t, map[string]string{"05-a.conf": `{"cniVersion":"1.0.0","name":"a","type":"ptp"}`, "10-b.conflist": flannel}, Receipt{})
	_, err := d.EnsureEntry()
	must(t, err)
	must(t, os.Remove(filepath.Join(d.Conf, "05-a.conf")))
	_, err = d.EnsureEntry()
	must(t, err)
	if got := activeChain(t, d.Conf); got != "cbr0: flannel portmap picket-cni" {
		t.Errorf("the runtime would use %q", got)
	}
}

func TestBadConfigIsNamedAndUntouched(t *testing.T) {
	for content, cause := range map[string]string{
		flannel[:60]: "unexpected end",
		strings.Replace(flannel, "0.3.1", "0.2.0", 1): "0.3.0 or later",
		`{"cniVersion":"1.0.0","plugins":[]}`:         "empty",
		`{"cniVersion":"1.0.0","plugins":{}}`:         "not a list",
	} {
		configs := map[string]string{"10-a.conflist": content}
		d := newNode(t, configs, Receipt{})
		if _, err := d.EnsureEntry(); err == nil || !strings.Contains(err.Error(), "10-a.conflist") || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want an error about %q", content, err, cause)
		}
		if got := contents(t, d.Conf); !maps.Equal(got, configs) {
			t.Errorf("%s became %q", content, got)
		}
	}
}

func TestRemovalKeepsBridgeBinding(t *testing.T) {
	for name, content := range map[string]string{
		"10-a.conflist": `{"cniVersion":"1.0.0","name":"a","plugins":[{"type":"picket-cni","bridge":"br0"},{"type":"portmap"}]}`,
		"10-a.conf":     `{"cniVersion":"1.0.0","name":"a","type":"picket-cni","bridge":"br0"}`,
	} {
		d := newNode(t, map[string]string{name: content}, Receipt{})
		if written, err := d.EnsureEntry(); written != "" || err != nil || Uninstalled(d.binary(), "/none") {
			t.Fatalf("%s: EnsureEntry wrote %q, %v", name, written, err)
		}
		must(t, d.Remove())
		if contents(t, d.Conf)[name] != content || contents(t, d.Bin)[PluginName] == "" || !Uninstalled(d.binary(), "/none") {
			t.Errorf("%s: pods could no longer start", name)
		}
	}
}

func TestAbandonedNode(t *testing.T) {
	pods, socket := t.TempDir(), filepath.Join(t.TempDir(), "run", "agent.sock")
	d := newNode(t, nil, Receipt{AgentPods: pods + "/kube-system_picket-agent-*"})
	afterTheWait := func() bool {
		if Uninstalled(d.binary(), socket) {
			t.Fatal("gave up on the agent at once")
		}
		long := time.Now().Add(-2 * AbandonAfter)
		_ = os.Chtimes(AbsenceFile(socket), long, long)
		return Uninstalled(d.binary(), socket)
	}
	if afterTheWait() {
		t.Error("gave up on the agent with no sight of kubelet's pods")
	}
	must(t, os.Mkdir(pods+"/tenant_picket-agent-a_1", 0o755))
	if !afterTheWait() {
		t.Error("pods are blocked although the agent's pod is long gone")
	}
	must(t, os.Mkdir(pods+"/kube-system_picket-agent-b_2", 0o755))
	if afterTheWait() {
		t.Error("gave up on an agent that has a pod")
	}
}

func FuzzEdit(f *testing.F) {
	f.Add([]byte(flannel))
	f.Add([]byte(`{"cniVersion":"1.0.0","plugins":[{}],"Plugins":[null , {"type":"a"}]}`))
	f.Fuzz(func(t *testing.T, original []byte) {
		edited, err := withEntry(original)
		if err != nil || bytes.Equal(edited, original) {
			return
		}
		if restored, _, err := withoutEntry(edited); err != nil || !bytes.Equal(restored, original) {
			t.Fatalf("%q became %q and then %q, %v", original, edited, restored, err)
		}
	})
}
