// Package join invites a node into a kubeadm cluster.
package join

import (
	"context"
	"fmt"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
	bootstraputil "k8s.io/cluster-bootstrap/token/util"
)

// nodeGroup is the group that kubeadm's RBAC lets ask for a node's certificate.
const nodeGroup = "system:bootstrappers:kubeadm:default-node-token"

// Token is a bootstrap token that the cluster accepts.
type Token struct {
	// Value is the secret.
	Value string
	// SecretName names the Secret in kube-system that holds it.
	SecretName string
	Expires    time.Time
}

// CreateToken makes a token, and records in it who did so and when.
func CreateToken(ctx context.Context, client kubernetes.Interface, ttl time.Duration) (*Token, error) {
	self, err := client.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return nil, fmt.Errorf("asking the API server who you are: %w", err)
	}
	value, err := bootstraputil.GenerateBootstrapToken()
	if err != nil {
		return nil, err
	}
	id, secret, _ := strings.Cut(value, ".")
	now := time.Now().UTC().Truncate(time.Second)
	token := &Token{
		Value:      value,
		SecretName: bootstraputil.BootstrapTokenSecretName(id),
		Expires:    now.Add(ttl),
	}
	_, err = client.CoreV1().Secrets(metav1.NamespaceSystem).Create(ctx, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: token.SecretName},
		Type:       bootstrapapi.SecretTypeBootstrapToken,
		StringData: map[string]string{
			bootstrapapi.BootstrapTokenIDKey:               id,
			bootstrapapi.BootstrapTokenSecretKey:           secret,
			bootstrapapi.BootstrapTokenExpirationKey:       token.Expires.Format(time.RFC3339),
			bootstrapapi.BootstrapTokenDescriptionKey:      fmt.Sprintf("Made by %s at %s", self.Status.UserInfo.Username, now.Format(time.RFC3339)),
			bootstrapapi.BootstrapTokenExtraGroupsKey:      nodeGroup,
			bootstrapapi.BootstrapTokenUsageSigningKey:     "true",
			bootstrapapi.BootstrapTokenUsageAuthentication: "true",
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return nil, fmt.Errorf("creating the token: %w", err)
	}
	return token, nil
}

// Command returns the line to run on the new node.
func Command(info *ClusterInfo, token *Token, controlPlane bool) string {
	endpoint := info.Endpoint.String()
	if strings.HasPrefix(endpoint, "[") {
		endpoint = "'" + endpoint + "'" // A shell takes the brackets for a pattern.
	}
	words := []string{"kubeadm", "join", endpoint, "--token", token.Value}
	for _, hash := range info.CAHashes {
		words = append(words, "--discovery-token-ca-cert-hash", hash)
	}
	if controlPlane {
		words = append(words, "--control-plane")
	}
	return strings.Join(words, " ")
}
