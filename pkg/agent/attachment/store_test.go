package attachment

import (
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"picket.dev/picket/pkg/agent/hostnet"
	"picket.dev/picket/pkg/cniapi"
)

// version1 is a file as format 1 has it. Every later agent must read it whole.
const version1 = `{"version":1,"containerID":"c1","ifName":"eth0","network":"pods","podNamespace":"shop","podName":"web",
"podUID":"u1","hostIndex":7,"ips":["10.0.0.2","fd00::2"],"added":"2027-01-01T00:00:00Z","adopted":true,
"veth":{"index":7,"name":"veth1","bridged":true,"mac":[2,0,0,0,0,1],"linkLocal":["fe80::1"]}}`

var web = Record{
	Attachment: cniapi.Attachment{
		Interface: cniapi.Interface{ContainerID: "c1", IfName: "eth0"}, Network: "pods", PodNamespace: "shop", PodName: "web",
		PodUID: "u1", HostIndex: 7, IPs: []netip.Addr{netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("fd00::2")},
	},
	Veth:  hostnet.Veth{Index: 7, Name: "veth1", Bridged: true, MAC: [6]byte{2, 0, 0, 0, 0, 1}, LinkLocal: []netip.Addr{netip.MustParseAddr("fe80::1")}},
	Added: time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC), Adopted: true,
}

func storeWith(t *testing.T, files map[string]string) Store {
	dir := t.TempDir()
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return Store(dir)
}

func TestBadFilesAreNamedAndTheRestLoad(t *testing.T) {
	records, err := storeWith(t, map[string]string{"good.json": version1, "cut.json": version1[:40], "future.json": `{"version":2}`}).Load()
	if !reflect.DeepEqual(records, []Record{web}) {
		t.Errorf("loaded %+v", records)
	}
	for _, want := range []string{"cut.json", "future.json: format version 2"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error %v does not say %q", err, want)
		}
	}
}

func TestSaveAndDelete(t *testing.T) {
	store := Store(filepath.Join(t.TempDir(), "new"))
	other := web
	other.IfName = "eth1"
	for _, err := range []error{store.Save(web), store.Save(other), store.Save(web), store.Delete(other.Interface), store.Delete(other.Interface)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	if records, err := store.Load(); err != nil || !reflect.DeepEqual(records, []Record{web}) {
		t.Errorf("loaded %+v, %v", records, err)
	}
}
