package node_test

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"

	"picket.dev/picket/test/lab"
)

// publishClusterInfo does as kubeadm init would, until the test ends.
func publishClusterInfo(t *testing.T, server string) {
	t.Helper()
	ca, err := os.ReadFile(running.Config.CAFile)
	lab.Must(t, err)
	kubeconfig := fmt.Sprintf("{apiVersion: v1, kind: Config, clusters: [{name: '', cluster: {server: %q, certificate-authority-data: %s}}]}",
		server, base64.StdEncoding.EncodeToString(ca))
	configMaps := running.Client.CoreV1().ConfigMaps(metav1.NamespacePublic)
	_, err = configMaps.Create(t.Context(), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "cluster-info"}, Data: map[string]string{"kubeconfig": kubeconfig},
	}, metav1.CreateOptions{})
	lab.Must(t, err)
	t.Cleanup(func() { lab.Must(t, configMaps.Delete(context.Background(), "cluster-info", metav1.DeleteOptions{})) })
}

func TestJoinCommand(t *testing.T) {
	l, op := shared(t), operator{t: t}
	secrets := l.Client.CoreV1().Secrets(metav1.NamespaceSystem)
	countTokens := func() int {
		list, err := secrets.List(t.Context(), metav1.ListOptions{FieldSelector: "type=bootstrap.kubernetes.io/token"})
		lab.Must(t, err)
		return len(list.Items)
	}
	before := countTokens()
	op.run("join-command").wants(2, "kube-public/cluster-info", "not found")
	publishClusterInfo(t, "https://api.example.com:6443")
	op.run("join-command", "--ttl=0").wants(2, "a second or more")
	op.run("join-command", "--control-plane").wants(2, "no etcd pod", "--etcd-endpoints")
	equal(t, "tokens after failures", countTokens(), before)

	certs, err := certutil.CertsFromFile(l.Config.CAFile)
	lab.Must(t, err)
	started := time.Now().Truncate(time.Second)
	joined := op.run("join-command").wants(0)
	line := regexp.MustCompile(fmt.Sprintf(`^kubeadm join api\.example\.com:6443 --token (\w{6})\.(\w{16}) --discovery-token-ca-cert-hash sha256:%x\n$`,
		sha256.Sum256(certs[0].RawSubjectPublicKeyInfo))).FindStringSubmatch(joined.stdout)
	if line == nil {
		t.Fatal("the output is not one join line")
	}
	id, secret := line[1], line[2]
	stored, err := secrets.Get(t.Context(), "bootstrap-token-"+id, metav1.GetOptions{})
	lab.Must(t, err)
	made, err := time.Parse(time.RFC3339, strings.TrimPrefix(string(stored.Data["description"]), "Made by admin at "))
	lab.Must(t, err)
	equal(t, "made during the command", made.Before(started) || made.After(time.Now()), false)
	equal(t, "expiration", string(stored.Data["expiration"]), made.Add(2*time.Hour).Format(time.RFC3339))

	config := rest.CopyConfig(l.Config)
	config.BearerToken = id + "." + secret
	newcomer := kubernetes.NewForConfigOrDie(config)
	lab.Must(t, lab.Eventually(t.Context(), func(ctx context.Context) error {
		self, err := newcomer.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
		if err == nil && !slices.Contains(self.Status.UserInfo.Groups, "system:bootstrappers:kubeadm:default-node-token") {
			t.Errorf("the token is %+v", self.Status.UserInfo)
		}
		return err
	}))
	equal(t, "the token is on standard error", strings.Contains(joined.stderr, secret), false)
	checkLogsLack(t, secret)

	var invitation struct {
		Command, Token string
		Expires        time.Time
	}
	lab.Must(t, json.Unmarshal([]byte(op.run("join-command", "--ttl=10m", "-o", "json").wants(0).stdout), &invitation))
	equal(t, "the command has a new token", strings.Contains(invitation.Command, " "+invitation.Token+" ") && !strings.HasPrefix(invitation.Token, id), true)
	equal(t, "it expires within 10 minutes", time.Until(invitation.Expires) <= 10*time.Minute, true)
}

func checkLogsLack(t *testing.T, secrets ...string) {
	t.Helper()
	logs, _ := filepath.Glob(filepath.Join(running.Dir, "*", "*.log"))
	equal(t, "there are logs", len(logs) > 0, true)
	for _, path := range logs {
		log, err := os.ReadFile(path)
		lab.Must(t, err)
		for _, secret := range secrets {
			equal(t, path+" has a secret", strings.Contains(string(log), secret), false)
		}
	}
}
