package join

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
)

// Endpoint is where an API server is reached.
type Endpoint struct {
	Host string
	Port int
}

// ParseEndpoint reads HOST:PORT or a URL.
func ParseEndpoint(text string) (Endpoint, error) {
	address := text
	if !strings.Contains(address, "://") {
		address = "https://" + address
	}
	invalid := fmt.Errorf("%q is not an address such as api.example.com:6443", text)
	parsed, err := url.Parse(address)
	if err != nil {
		return Endpoint{}, invalid
	}
	e := Endpoint{Host: strings.ToLower(parsed.Hostname()), Port: 443}
	if parsed.Port() != "" {
		e.Port, _ = strconv.Atoi(parsed.Port())
	}
	// The host ends up in a line that root pastes into a shell.
	named := len(validation.IsDNS1123Subdomain(strings.TrimSuffix(e.Host, "."))) == 0
	if !named && net.ParseIP(e.Host) == nil || len(validation.IsValidPortNum(e.Port)) > 0 {
		return Endpoint{}, invalid
	}
	return e, nil
}

func (e Endpoint) String() string { return net.JoinHostPort(e.Host, strconv.Itoa(e.Port)) }

// Resolve returns the host's addresses.
func (e Endpoint) Resolve(ctx context.Context) ([]netip.Addr, error) {
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", e.Host)
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}
	return addrs, err
}

// ClusterInfo is what kubeadm publishes for nodes that join. The caller's own
// kubeconfig is no guide: it may lead through a tunnel or a proxy.
type ClusterInfo struct {
	Endpoint Endpoint
	// CAHashes pin the public key of each CA. There are two during a rotation.
	CAHashes []string
}

// ReadClusterInfo reads kube-public/cluster-info.
func ReadClusterInfo(ctx context.Context, client kubernetes.Interface) (*ClusterInfo, error) {
	configMap, err := client.CoreV1().ConfigMaps(metav1.NamespacePublic).Get(ctx, bootstrapapi.ConfigMapClusterInfo, metav1.GetOptions{})
	var info *ClusterInfo
	if err == nil {
		info, err = parseClusterInfo(configMap.Data[bootstrapapi.KubeConfigKey])
	}
	if err != nil {
		return nil, fmt.Errorf("reading kube-public/cluster-info, which kubeadm init writes: %w", err)
	}
	return info, nil
}

func parseClusterInfo(kubeconfig string) (*ClusterInfo, error) {
	config, err := clientcmd.Load([]byte(kubeconfig))
	if err != nil {
		return nil, err
	}
	if len(config.Clusters) != 1 {
		return nil, errors.New("its kubeconfig must hold one cluster")
	}
	cluster := slices.Collect(maps.Values(config.Clusters))[0]
	info := &ClusterInfo{}
	if info.Endpoint, err = ParseEndpoint(cluster.Server); err != nil {
		return nil, err
	}
	certs, err := certutil.ParseCertsPEM(cluster.CertificateAuthorityData)
	if err != nil {
		return nil, fmt.Errorf("its certificate authority: %w", err)
	}
	for _, cert := range certs {
		info.CAHashes = append(info.CAHashes, fmt.Sprintf("sha256:%x", sha256.Sum256(cert.RawSubjectPublicKeyInfo)))
	}
	return info, nil
}
