package join

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	certutil "k8s.io/client-go/util/cert"
)

func TestParseEndpoint(t *testing.T) {
	for text, want := range map[string]string{
		"https://API.example.com:6443/": "api.example.com:6443", "https://10.0.0.1": "10.0.0.1:443", "[fd00::1]:6443": "[fd00::1]:6443",
		"": "", "host:0": "", "host:65536": "", "host:port": "", "https://a;reboot:6443": "", "https://$(id):6443": "", "[fe80::1%25'x]:6443": "",
	} {
		endpoint, err := ParseEndpoint(text)
		if (err != nil) != (want == "") || err == nil && endpoint.String() != want {
			t.Errorf("%q: got %v, %v; want %q", text, endpoint, err, want)
		}
	}
}

func TestEveryAuthorityIsPinned(t *testing.T) {
	twoCerts, _, err := certutil.GenerateSelfSignedCertKey("api", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	info, err := parseClusterInfo(fmt.Sprintf("clusters: [{name: '', cluster: {server: 'https://api:6443', certificate-authority-data: %s}}]",
		base64.StdEncoding.EncodeToString(twoCerts)))
	if err != nil {
		t.Fatal(err)
	}
	if line := Command(info, &Token{}, false); strings.Count(line, " --discovery-token-ca-cert-hash sha256:") != 2 || info.CAHashes[0] == info.CAHashes[1] {
		t.Errorf("the line does not pin two keys: %s", line)
	}
	if _, err := parseClusterInfo("clusters: [{name: '', cluster: {server: 'https://api:6443'}}]"); err == nil {
		t.Error("a cluster with no authority was accepted")
	}
}
