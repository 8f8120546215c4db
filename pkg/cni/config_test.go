package cni

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
)

func entry(keys string) []byte {
	return []byte(`{"cniVersion":"1.0.0","name":"n","type":"picket-cni"` + keys + `}`)
}

func TestBadConfigNamesItsCause(t *testing.T) {
	for keys, cause := range map[string]string{
		`,"timeout":30`:                           "timeout",
		`,"timeout":"soon"`:                       "timeout",
		`,"timeout":"-1s"`:                        "timeout",
		`,"logLevel":"loud"`:                      "logLevel",
		`,"socket":"agent.sock"`:                  "socket",
		`,"bridge":"a-name-that-is-too-long"`:     "bridge",
		`,"bridge":"b","mtu":5`:                   "mtu",
		`,"bridge":"b","ipam":{"type":"../sh"}`:   "ipam.type",
		`,"prevResult":{"ips":[null]}`:            "null",
		`,"prevResult":{"IPs":[null]}`:            "null",
		`,"prevResult":{"ips":[{"address":"x"}]}`: "prevResult",
	} {
		if _, err := parseConfig(entry(keys)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want an error about %s", keys, err, cause)
		}
	}
}

func TestPodInterfaces(t *testing.T) {
	const interfaces = `"interfaces":[{"name":"cni0"},{"name":"eth0","sandbox":"/n"},{"name":"v4if0","sandbox":"/n"},{"name":"lo","sandbox":"/n"}]`
	for ips, want := range map[string]string{
		`{"address":"10.0.0.2/24"},{"address":"fd00::2/64","interface":1}`:                    "eth0 [10.0.0.2 fd00::2];",
		`{"address":"10.0.0.2/24","interface":-1}`:                                            "eth0 [10.0.0.2];",
		`{"address":"fd00::2/64","interface":1},{"address":"169.254.172.2/22","interface":2}`: "eth0 [fd00::2];v4if0 [169.254.172.2];",
		`{"address":"10.0.0.1/24","interface":0},{"address":"10.0.0.2/24","interface":1}`:     "eth0 [10.0.0.2];",
		`{"address":"127.0.0.1/8","interface":3}`:                                             "the result gives the pod no address",
		`{"address":"10.0.0.2/24","interface":4}`:                                             "address 10.0.0.2 is on interface 4, which the result does not list",
	} {
		conf, err := parseConfig(entry(`,"prevResult":{` + interfaces + `,"ips":[` + ips + `]}`))
		if err != nil {
			t.Fatal(err)
		}
		found, err := podInterfaces(conf.previous, "eth0")
		got := ""
		for _, iface := range found {
			got += fmt.Sprintf("%s %v;", iface.name, iface.ips)
		}
		if err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", ips, got, want)
		}
	}
}

func FuzzConfig(f *testing.F) {
	f.Add(entry(`,"bridge":"b","mtu":1400,"ipam":{"type":"host-local"},"timeout":"1s"`), "K8S_POD_NAME=a;K8S_POD_NAMESPACE=b")
	f.Add([]byte(`{"cniVersion":"0.3.1","prevResult":{"interfaces":[{"name":"eth0"}],"ips":[{"version":"4","address":"10.0.0.2/24","interface":0}],"routes":[{"dst":"::/0"}]}}`), ";x")
	f.Fuzz(func(t *testing.T, data []byte, args string) {
		conf, confErr := parseConfig(data)
		_, argsErr := parsePodArgs(args)
		for _, err := range []error{confErr, argsErr} {
			if _, coded := errors.AsType[*types.Error](err); err != nil && !coded {
				t.Fatalf("%v has no CNI code", err)
			}
		}
		if confErr != nil || conf.previous == nil {
			return
		}
		if found, err := podInterfaces(conf.previous, "eth0"); err == nil && len(found) == 0 {
			t.Fatal("a pod would start with nothing enforced")
		}
	})
}

func FuzzIPAMResult(f *testing.F) {
	f.Add([]byte(`{"cniVersion":"1.1.0","ips":[{"address":"10.0.0.2/24","gateway":"10.0.0.1"}],"routes":[{"dst":"::/0"}]}`))
	f.Add([]byte(`{"cniVersion":"0.3.1","ips":[null]}`))
	f.Add([]byte(`{"cniVersion":"0.2.0","ip4":{"ip":"10.0.0.2/24","routes":[null]}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		result, err := parseResult(data)
		if err != nil {
			return
		}
		addDefaultRoutes(result)
		if found, err := podInterfaces(result, "eth0"); err == nil && len(found) == 0 {
			t.Fatal("a pod would start with nothing enforced")
		}
	})
}
