// Package lab runs a Kubernetes cluster in Linux namespaces, for Picket's demo,
// tests and benchmarks: a real control plane, nodes whose pods are wired through
// CNI, and probes made of real packets.
//
//	l := lab.New(t, lab.Options{Nodes: []lab.NodeOptions{{}, {Bridged: true}}, Picket: true})
//	web := l.Nodes[0].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "web"})
//	db := l.Nodes[1].MustStartPod(t, lab.PodSpec{Namespace: "shop", Name: "db"})
//	query := lab.Probe{From: web, To: db, Protocol: lab.TCP, Port: 5432}
//	l.MustExpect(t, query.Wanting(lab.Answered))
//	lab.Must(t, l.Apply(t.Context(), denyAll))
//	l.MustExpect(t, query.Wanting(lab.Dropped))
//
// A lab needs root. It has no route out, names nothing in the machine's own
// namespaces, and ends with the process that started it.
package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"picket.dev/picket/pkg/generated/clientset/versioned"
	"picket.dev/picket/test/lab/tools"
)

// Timeout bounds each wait for something that should happen. It is generous,
// because it only matters when a test is about to fail.
const Timeout = 2 * time.Minute

// Options describe a lab. The zero value is a control plane with Picket's CRDs.
type Options struct {
	// Nodes are named node-1, node-2 and so on.
	Nodes []NodeOptions
	// Picket starts a controller and an agent on each node, and waits for them.
	Picket            bool
	Controller, Agent DaemonOptions
	// ControllerManager runs kube-controller-manager's controllers for endpoint
	// slices, namespaces and garbage collection.
	ControllerManager bool
	// Kubelet makes a full cluster: every node runs kubelet, containerd and
	// kube-proxy, and the control plane a scheduler and all its controllers.
	// Create workloads through the API, not with StartPod. Without Picket, the
	// cluster has no trace of Picket until InstallPicket.
	Kubelet bool
	// NoCRDs leaves Picket's CRDs out.
	NoCRDs bool
	// AWSCRD adds the CRD of AWS's format.
	AWSCRD bool
	// NoControlPlane starts hosts alone. Pods then have sandboxes but no objects.
	NoControlPlane bool
	APIServerFlags []string
	// Progress receives a line for each step.
	Progress io.Writer
}

// Lab is a running cluster.
type Lab struct {
	// Dir holds logs and credentials. Close removes it.
	Dir string
	// Control runs etcd, the API server and the controllers.
	Control *Host
	Outside *Outside
	Nodes   []*Node

	// Config is the administrator's, usable from this process, with no rate limit.
	Config  *rest.Config
	Client  kubernetes.Interface
	Picket  versioned.Interface
	Dynamic dynamic.Interface
	// Kubeconfig is the administrator's, for programs on the lab's hosts.
	Kubeconfig      string
	Etcd, APIServer *Process
	// Controller is the first that was started.
	Controller *Daemon

	options  Options
	checkout string
	tools    tools.Dirs
	path     []string
	fabric   *Netns
	prober   *prober

	mu          sync.Mutex
	closers     []func()
	controllers int
	pods        map[*Pod]struct{}
}

// ErrNotRoot is Start's error for an unprivileged caller.
var ErrNotRoot = errors.New("the lab needs root: run it through make test")

// Start brings a lab up. The context bounds only the start.
func Start(ctx context.Context, options Options) (*Lab, error) {
	if os.Geteuid() != 0 {
		return nil, ErrNotRoot
	}
	if len(options.Nodes) > maxNodes {
		return nil, fmt.Errorf("a lab has at most %d nodes", maxNodes)
	}
	if options.Kubelet {
		options.ControllerManager = true
		options.NoCRDs = options.NoCRDs || !options.Picket
	}
	l := &Lab{options: options, prober: newProber(), pods: map[*Pod]struct{}{}}
	var err error
	if l.checkout, err = tools.Checkout(); err != nil {
		return nil, err
	}
	if l.tools, err = tools.Ensure(ctx, os.Stderr); err != nil {
		return nil, err
	}
	l.path = slices.Concat([]string{filepath.Join(l.checkout, "bin"), l.tools.Kubernetes, l.tools.Etcd},
		filepath.SplitList(os.Getenv("PATH")), []string{"/usr/sbin", "/sbin"})
	if l.Dir, err = os.MkdirTemp("", "picket-lab-"); err != nil {
		return nil, err
	}
	l.Kubeconfig = filepath.Join(l.Dir, "admin.kubeconfig")
	if err := l.start(ctx); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l *Lab) start(ctx context.Context) (err error) {
	l.progress("Creating hosts")
	if err := l.startSwitch(); err != nil {
		return fmt.Errorf("start the switch: %w", err)
	}
	if l.Control, err = l.startHost("control-plane", controlNumber); err != nil {
		return err
	}
	if err := l.startOutside(); err != nil {
		return err
	}
	for i, options := range l.options.Nodes {
		node, err := l.startNode(i+1, options)
		if err != nil {
			return err
		}
		l.Nodes = append(l.Nodes, node)
	}
	if l.options.NoControlPlane {
		return nil
	}
	l.progress("Starting etcd and kube-apiserver")
	if err := l.startControlPlane(ctx); err != nil {
		return err
	}
	group, groupCtx := errgroup.WithContext(ctx)
	if l.options.Kubelet {
		l.progress("Starting containerd, kubelet and kube-scheduler")
		if err := l.startRuntimes(ctx); err != nil {
			return err
		}
		group.Go(func() error { return l.startScheduler(groupCtx) })
	}
	for _, node := range l.Nodes {
		group.Go(func() error { return node.join(groupCtx) })
	}
	if !l.options.NoCRDs {
		group.Go(func() error { return l.InstallCRDs(groupCtx) })
	}
	if l.options.AWSCRD {
		group.Go(func() error { return l.InstallAWSCRD(groupCtx) })
	}
	if l.options.ControllerManager {
		group.Go(func() error { return l.startControllerManager(groupCtx) })
	}
	if err := group.Wait(); err != nil || !l.options.Picket {
		return err
	}
	l.progress("Starting picket-controller and picket-agent")
	return l.StartPicket(ctx)
}

func (l *Lab) progress(step string) {
	if l.options.Progress != nil {
		fmt.Fprintln(l.options.Progress, step)
	}
}

func (l *Lab) onClose(fn func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closers = append(l.closers, fn)
}

// KeepLogsEnv names the variable that, when set, makes Close leave Dir in place.
const KeepLogsEnv = "PICKET_KEEP_LOGS"

// Close ends everything in the lab.
func (l *Lab) Close() error {
	l.mu.Lock()
	closers := l.closers
	l.closers = nil
	l.mu.Unlock()
	for _, fn := range slices.Backward(closers) {
		fn()
	}
	if os.Getenv(KeepLogsEnv) != "" {
		fmt.Fprintln(os.Stderr, "The lab's logs are in", l.Dir)
		return nil
	}
	return os.RemoveAll(l.Dir)
}

// Path returns the absolute path of a file in the checkout.
func (l *Lab) Path(relative string) string { return filepath.Join(l.checkout, relative) }

func findProgram(dirs []string, name string) string {
	if !strings.Contains(name, "/") {
		for _, dir := range dirs {
			if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
				return path
			}
		}
	}
	return name
}

// LogTails returns the last lines of every log.
func (l *Lab) LogTails() string {
	var out strings.Builder
	logs, _ := filepath.Glob(filepath.Join(l.Dir, "*", "*.log"))
	podLogs, _ := filepath.Glob(filepath.Join(l.Dir, "*", "pods", "*", "*", "*.log"))
	for _, path := range append(logs, podLogs...) {
		if lines := tail(path); lines != "" {
			fmt.Fprintf(&out, "--- %s\n%s\n", strings.TrimPrefix(path, l.Dir+"/"), lines)
		}
	}
	return out.String()
}

func tail(path string) string {
	data, err := os.ReadFile(path)
	if err != nil {
		return err.Error()
	}
	keep := 30
	if name := filepath.Base(path); strings.HasPrefix(name, "kube") || name == "etcd.log" || name == "containerd.log" {
		keep = 5 // These are seldom at fault, and their lines are long.
	}
	lines := strings.Split(strings.TrimSpace(string(data)), "\n")
	return strings.Join(lines[max(0, len(lines)-keep):], "\n")
}

// Eventually calls check until it returns nil. After Timeout, or when ctx ends,
// it returns the last error that check gave in its own right.
func Eventually(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	var last error
	for pause := 2 * time.Millisecond; ; pause = min(pause*3/2, 200*time.Millisecond) {
		err := check(ctx)
		if err == nil {
			return nil
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("gave up (%w): %w", ctx.Err(), last)
		case <-time.After(pause):
		}
	}
}
