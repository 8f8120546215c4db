// Package cyclonus reads the NetworkPolicy cases of Cyclonus, the upstream test
// generator, with the verdicts that it expects. The file is kept outside the
// repository, in shared/conformance beside the checkout.
package cyclonus

import (
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/test/reference"
)

// Case is a series of cluster states.
type Case struct {
	ID, Description string
	Steps           []Step
}

// Step is one state and the verdicts in it. Its pods are on no node yet, and
// have one IPv4 address each, from 10.244.1.0/24 to 10.244.3.0/24.
type Step struct {
	Cluster  *reference.Cluster
	Expected []Expectation
}

// Expectation is Cyclonus's verdict on a flow between two pods.
type Expectation struct {
	Flow    reference.Flow
	Allowed bool
}

// Load returns every case. Where the file is absent it says so and returns
// none, except that in CI a shared folder that lacks the file is a failure.
func Load(t testing.TB) []Case {
	t.Helper()
	_, source, _, _ := runtime.Caller(0)
	shared := filepath.Join(filepath.Dir(source), "..", "..", "..", "shared")
	path := filepath.Join(shared, "conformance", "cyclonus.jsonl.gz")
	cases, err := read(path)
	if errors.Is(err, fs.ErrNotExist) {
		if _, err := os.Stat(shared); err != nil || os.Getenv("CI") != "true" {
			t.Logf("the Cyclonus cases were NOT RUN: there is no %s", path)
			return nil
		}
	}
	if err != nil {
		t.Fatalf("reading %s: %v", path, err)
	}
	return cases
}

func read(path string) ([]Case, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	lines, err := gzip.NewReader(file)
	if err != nil {
		return nil, err
	}
	var cases []Case
	for decoder := json.NewDecoder(lines); decoder.More(); {
		var c Case
		if err := decoder.Decode(&c); err != nil {
			return nil, fmt.Errorf("case %d: %w", len(cases)+1, err)
		}
		cases = append(cases, c)
	}
	if len(cases) == 0 {
		return nil, errors.New("it holds no cases")
	}
	return cases, nil
}

// UnmarshalJSON turns the file's short form of a step into API objects.
func (s *Step) UnmarshalJSON(data []byte) error {
	var raw struct {
		Namespaces []metav1.ObjectMeta
		Pods       []struct {
			metav1.ObjectMeta
			IP    netip.Addr
			Ports []struct {
				Name     string
				Port     int32
				Protocol corev1.Protocol
			}
		}
		Policies []*networkingv1.NetworkPolicy
		// Expect has, for each "TCP/80", a row a source and a character a destination.
		Expect map[string][]string
	}
	if err := json.Unmarshal(data, &raw); err != nil {
		return err
	}
	s.Cluster = &reference.Cluster{Policies: raw.Policies}
	for _, namespace := range raw.Namespaces {
		s.Cluster.Namespaces = append(s.Cluster.Namespaces, &corev1.Namespace{ObjectMeta: namespace})
	}
	for _, pod := range raw.Pods {
		container := corev1.Container{Name: "server", Image: "server"}
		for _, port := range pod.Ports {
			container.Ports = append(container.Ports, corev1.ContainerPort{Name: port.Name, ContainerPort: port.Port, Protocol: port.Protocol})
		}
		s.Cluster.Pods = append(s.Cluster.Pods, &corev1.Pod{
			ObjectMeta: pod.ObjectMeta,
			Spec:       corev1.PodSpec{Containers: []corev1.Container{container}},
			Status:     corev1.PodStatus{Phase: corev1.PodRunning, PodIP: pod.IP.String(), PodIPs: []corev1.PodIP{{IP: pod.IP.String()}}},
		})
	}
	for _, key := range slices.Sorted(maps.Keys(raw.Expect)) {
		protocol, number, _ := strings.Cut(key, "/")
		port, err := strconv.ParseUint(number, 10, 16)
		if err != nil {
			return fmt.Errorf("port of %q: %w", key, err)
		}
		rows := raw.Expect[key]
		if len(rows) != len(raw.Pods) || slices.ContainsFunc(rows, func(row string) bool { return len(row) != len(rows) }) {
			return fmt.Errorf("the table for %s does not fit %d pods", key, len(raw.Pods))
		}
		for from, row := range rows {
			for to, mark := range row {
				if from != to {
					flow := reference.Flow{From: raw.Pods[from].IP, To: raw.Pods[to].IP, Protocol: corev1.Protocol(protocol), Port: int32(port)}
					s.Expected = append(s.Expected, Expectation{Flow: flow, Allowed: mark == '.'})
				}
			}
		}
	}
	return nil
}
