// Package etcdtest runs a real etcd cluster on a lab's hosts, with client
// certificates, beside the etcd of the lab's own API server.
package etcdtest

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"picket.dev/picket/test/lab"
)

// Cluster has one member on each of its hosts, with the host's name.
type Cluster struct {
	// CertFile is its own authority, and serves servers and clients alike.
	CertFile, KeyFile string
	Processes         map[*lab.Host]*lab.Process

	hosts []*lab.Host
	dir   string
}

// New prepares a cluster, and starts no member.
func New(tb testing.TB, hosts ...*lab.Host) *Cluster {
	tb.Helper()
	c := &Cluster{hosts: hosts, dir: tb.TempDir(), Processes: map[*lab.Host]*lab.Process{}}
	c.CertFile, c.KeyFile = WriteCertificate(tb, c.dir, hosts...)
	return c
}

// WriteCertificate writes to a folder a self-signed authority that is valid for the hosts.
func WriteCertificate(tb testing.TB, dir string, hosts ...*lab.Host) (certFile, keyFile string) {
	tb.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	lab.Must(tb, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test"}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IsCA: true, BasicConstraintsValid: true,
	}
	for _, host := range hosts {
		template.IPAddresses = append(template.IPAddresses, host.Addr(lab.IPv4).AsSlice())
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	lab.Must(tb, err)
	certPEM, certErr := certutil.EncodeCertificates(&x509.Certificate{Raw: der})
	keyPEM, keyErr := keyutil.MarshalPrivateKeyToPEM(key)
	certFile, keyFile = filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key")
	lab.Must(tb, errors.Join(certErr, keyErr, os.WriteFile(certFile, certPEM, 0o600), os.WriteFile(keyFile, keyPEM, 0o600)))
	return certFile, keyFile
}

// ClientURL returns where a host's member serves clients.
func ClientURL(host *lab.Host) string { return fmt.Sprintf("https://%s:12379", host.Addr(lab.IPv4)) }

// PeerURL returns where a host's member serves the others.
func PeerURL(host *lab.Host) string { return fmt.Sprintf("https://%s:12380", host.Addr(lab.IPv4)) }

// InitialCluster is the --initial-cluster of every member.
func (c *Cluster) InitialCluster() string {
	var peers []string
	for _, host := range c.hosts {
		peers = append(peers, host.Name+"="+PeerURL(host))
	}
	return strings.Join(peers, ",")
}

// Flags are those of a host's member, in the form that kubeadm writes.
func (c *Cluster) Flags(host *lab.Host) []string {
	return []string{
		"--name=" + host.Name, "--data-dir=" + filepath.Join(c.dir, host.Name), "--initial-cluster=" + c.InitialCluster(),
		"--listen-client-urls=" + ClientURL(host), "--advertise-client-urls=" + ClientURL(host),
		"--listen-peer-urls=" + PeerURL(host), "--initial-advertise-peer-urls=" + PeerURL(host),
		"--client-cert-auth=true", "--trusted-ca-file=" + c.CertFile, "--cert-file=" + c.CertFile, "--key-file=" + c.KeyFile,
		"--peer-trusted-ca-file=" + c.CertFile, "--peer-cert-file=" + c.CertFile, "--peer-key-file=" + c.KeyFile,
		"--unsafe-no-fsync", "--log-level=error", "--heartbeat-interval=50", "--election-timeout=500",
		// With etcd's own check off, each refusal is Picket's.
		"--strict-reconfig-check=false",
	}
}

// Start runs a host's member until the test ends.
func (c *Cluster) Start(tb testing.TB, host *lab.Host, flags ...string) {
	tb.Helper()
	process, err := host.Start("etcd-member", "etcd", append(c.Flags(host), flags...)...)
	lab.Must(tb, err)
	tb.Cleanup(process.Kill)
	c.Processes[host] = process
}

// PluginFlags lead kubectl picket node to the cluster's API.
func (c *Cluster) PluginFlags() []string {
	var endpoints []string
	for _, host := range c.hosts {
		endpoints = append(endpoints, ClientURL(host))
	}
	return []string{"--etcd-endpoints=" + strings.Join(endpoints, ","), "--etcd-cacert=" + c.CertFile, "--etcd-cert=" + c.CertFile, "--etcd-key=" + c.KeyFile}
}

// Etcdctl runs etcdctl against a host's member.
func (c *Cluster) Etcdctl(ctx context.Context, host *lab.Host, args ...string) (string, error) {
	return host.Run(ctx, "etcdctl", append([]string{"--endpoints=" + ClientURL(host), "--cacert=" + c.CertFile, "--cert=" + c.CertFile, "--key=" + c.KeyFile}, args...)...)
}

// AwaitWrites waits until each of the hosts' members takes a write.
func (c *Cluster) AwaitWrites(tb testing.TB, hosts ...*lab.Host) {
	tb.Helper()
	for _, host := range hosts {
		lab.Must(tb, lab.Eventually(tb.Context(), func(ctx context.Context) error {
			_, err := c.Etcdctl(ctx, host, "put", "key", "value", "--command-timeout=1s")
			return err
		}))
	}
}

// Expect ends the test unless the hosts' members work, and are all that there are.
func (c *Cluster) Expect(tb testing.TB, hosts ...*lab.Host) {
	tb.Helper()
	c.AwaitWrites(tb, hosts...)
	list, err := c.Etcdctl(tb.Context(), hosts[0], "member", "list")
	lab.Must(tb, err)
	if strings.Count(list, "\n") != len(hosts) {
		tb.Fatalf("etcd's members are not just %v:\n%s", hosts, list)
	}
}
