package drain

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// The pod has been replaced, on another node, by the time that it is evicted.
func TestSparesASuccessorWithTheSameName(t *testing.T) {
	const pod = `{"metadata": {"namespace": "shop", "name": "db-0", "uid": %q}}`
	var evicted atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch r.URL.Path {
		case "/api/v1":
			fmt.Fprint(w, `{"groupVersion": "v1", "resources": [{"name": "pods/eviction", "group": "policy", "version": "v1", "kind": "Eviction"}]}`)
		case "/api/v1/pods":
			fmt.Fprintf(w, `{"items": [`+pod+`]}`, "old")
		case "/api/v1/namespaces/shop/pods/db-0/eviction":
			var eviction policyv1.Eviction
			if err := json.NewDecoder(r.Body).Decode(&eviction); err != nil {
				t.Error(err)
			}
			if given := eviction.DeleteOptions.Preconditions; given != nil && *given.UID != "new" {
				w.WriteHeader(http.StatusConflict)
				fmt.Fprint(w, `{"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "Conflict", "message": "Precondition failed: UID in precondition"}`)
			} else {
				evicted.Store(true)
			}
		default:
			fmt.Fprintf(w, pod, "new")
		}
	}))
	defer server.Close()
	client := kubernetes.NewForConfigOrDie(&rest.Config{Host: server.URL, ContentConfig: rest.ContentConfig{ContentType: "application/json"}})
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n"}, Spec: corev1.NodeSpec{Unschedulable: true}}
	var out strings.Builder
	if err := Run(t.Context(), client, node, Options{Force: true, Timeout: time.Minute}, &out); err != nil {
		t.Fatal(err)
	}
	if evicted.Load() || !strings.Contains(out.String(), "(1 of 1)") {
		t.Errorf("the successor was evicted: %t, with the output:\n%s", evicted.Load(), &out)
	}
}
