package insight

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/workload"
)

// dump describes a file such as kubectl get prints.
type dump struct {
	shape workload.Shape
	// bare leaves the least to decode, which is the hardest case for a ratio.
	bare, yaml bool
}

// BenchmarkCommands reports the CPU time of bin/kubectl-picket, from its start to
// its exit, as a multiple of the time that client-go takes to decode the same
// file. Each is the least of several turns.
func BenchmarkCommands(b *testing.B) {
	dumps := map[string]dump{"yaml": {shape: workload.Tenants, yaml: true}, "bare": {shape: workload.Tenants, bare: true}}
	for _, shape := range workload.Shapes {
		dumps[string(shape)] = dump{shape: shape}
	}
	for _, scale := range []int{1, 10} {
		for _, name := range slices.Sorted(maps.Keys(dumps)) {
			b.Run(fmt.Sprintf("x%d/%s", scale, name), func(b *testing.B) { timeCommands(b, dumps[name], scale) })
		}
	}
}

func (d dump) write(b *testing.B, scale int) string {
	size := workload.Standard
	size.Namespaces *= scale
	cluster := workload.New(d.shape, size, 1)
	for _, pod := range cluster.Pods {
		if d.bare {
			pod.Annotations, pod.Spec = nil, corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Ports: pod.Spec.Containers[0].Ports}}}
			pod.Status = corev1.PodStatus{PodIP: pod.Status.PodIP}
		}
	}
	marshal := json.Marshal
	if d.yaml {
		marshal = yaml.Marshal
	}
	text, err := marshal(list(typed(cluster.Objects())))
	lab.Must(b, err)
	path := filepath.Join(b.TempDir(), "dump")
	lab.Must(b, os.WriteFile(path, text, 0o600))
	return path
}

// byteCounter measures an answer.
type byteCounter int

func (c *byteCounter) Write(data []byte) (int, error) {
	*c += byteCounter(len(data))
	return len(data), nil
}

func timeCommands(b *testing.B, d dump, scale int) {
	path, change := d.write(b, scale), filepath.Join(b.TempDir(), "change.yaml")
	lab.Must(b, os.WriteFile(change, []byte(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: tenant-0, name: new},
  spec: {podSelector: {matchLabels: {app: app-1}}, ingress: [{ports: [{port: 22}]}]}}`), 0o600))
	commands := map[string]string{
		"explain": "explain monitoring/prometheus tenant-0/app-3 --port 81 -f",
		"matrix":  "matrix -f",
		"html":    "matrix -o html -f",
		"diff":    "diff -f " + change + " --base",
		"lint":    "lint -f",
	}
	least := map[string]time.Duration{}
	note := func(name string, took time.Duration) { least[name] = min(cmp.Or(least[name], took), took) }
	for b.Loop() {
		note("decode", decodeWithClientGo(b, path))
		for name, args := range commands {
			var answer byteCounter
			var messages strings.Builder
			command := exec.CommandContext(b.Context(), "../../bin/kubectl-picket", append(strings.Fields(args), path)...)
			command.Stdout, command.Stderr = &answer, &messages
			if err := command.Run(); err != nil && command.ProcessState.ExitCode() != cli.StatusNo {
				b.Fatalf("%s: %v: %s", args, err, &messages)
			}
			if note(name, command.ProcessState.UserTime()+command.ProcessState.SystemTime()); name == "matrix" {
				b.ReportMetric(float64(answer)/1e6, "matrix-MB")
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(least["decode"].Milliseconds()), "decode-ms")
	for name := range commands {
		b.ReportMetric(float64(least[name])/float64(least["decode"]), name+"/decode")
	}
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	lab.Must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// decodeWithClientGo returns the CPU time that it took.
func decodeWithClientGo(b *testing.B, path string) time.Duration {
	runtime.GC()
	before := cpuTime(b)
	data, err := os.ReadFile(path)
	lab.Must(b, err)
	data, err = utilyaml.ToJSON(data)
	lab.Must(b, err)
	decoder, objects := scheme.Codecs.UniversalDeserializer(), &corev1.List{}
	_, _, err = decoder.Decode(data, nil, objects)
	lab.Must(b, err)
	for i := range objects.Items {
		objects.Items[i].Object, _, err = decoder.Decode(objects.Items[i].Raw, nil, nil)
		lab.Must(b, err)
	}
	return cpuTime(b) - before
}
