package lab

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

const (
	certFile  = "apiserver.crt"
	keyFile   = "apiserver.key"
	tokenFile = "tokens.csv"

	credentialLife = 30 * 24 * time.Hour
)

// writeCredentials makes one key, which serves TLS and signs service-account
// tokens and kubelets' certificates, and the administrator's token.
func (l *Lab) writeCredentials() error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: "kube-apiserver"},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().Add(credentialLife),
		DNSNames:    []string{"kubernetes.default.svc"},
		IPAddresses: []net.IP{l.Control.Addr(IPv4).AsSlice(), net.ParseIP(apiServiceIP), net.IPv4(127, 0, 0, 1), net.IPv6loopback},

		IsCA: true, BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	certPEM, err := certutil.EncodeCertificates(&x509.Certificate{Raw: der})
	if err != nil {
		return err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return err
	}
	token := rand.Text()
	return errors.Join(
		os.WriteFile(filepath.Join(l.Dir, certFile), certPEM, 0o600),
		os.WriteFile(filepath.Join(l.Dir, keyFile), keyPEM, 0o600),
		os.WriteFile(filepath.Join(l.Dir, tokenFile), []byte(token+",admin,admin,system:masters\n"), 0o600),
		l.writeKubeconfig(l.Kubeconfig, token),
	)
}

func (l *Lab) writeKubeconfig(path, token string) error {
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"lab": {
			Server:               fmt.Sprintf("https://%s:6443", l.Control.Addr(IPv4)),
			CertificateAuthority: filepath.Join(l.Dir, certFile),
		}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"lab": {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{"lab": {Cluster: "lab", AuthInfo: "lab"}},
		CurrentContext: "lab",
	}, path)
}

// ServiceAccountKubeconfig writes a kubeconfig for an existing service account,
// and returns its path. The token may be bound to a pod or a node.
func (l *Lab) ServiceAccountKubeconfig(ctx context.Context, namespace, name string, bound *authenticationv1.BoundObjectReference) (string, error) {
	request, err := l.Client.CoreV1().ServiceAccounts(namespace).CreateToken(ctx, name, &authenticationv1.TokenRequest{
		Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(credentialLife.Seconds())), BoundObjectRef: bound},
	}, metav1.CreateOptions{})
	if err != nil {
		return "", err
	}
	path := filepath.Join(l.Dir, name+"-"+rand.Text()+".kubeconfig")
	return path, l.writeKubeconfig(path, request.Status.Token)
}

// RESTConfig makes one of the lab's kubeconfigs usable from this process.
func (l *Lab) RESTConfig(kubeconfig string) (*rest.Config, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, err
	}
	config.Dial = l.Control.Dial
	config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	config.QPS = -1
	config.WarningHandler = rest.NoWarnings{}
	return config, nil
}
