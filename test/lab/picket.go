package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// DaemonOptions vary how a controller or an agent starts.
type DaemonOptions struct {
	// Binary replaces the program in the checkout's bin.
	Binary string
	// Flags follow the lab's own and so override them. Leave --bind-address alone.
	Flags []string
}

// Daemon is a picket-controller or a picket-agent. After Start or Restart, use
// WaitReady.
type Daemon struct {
	*Process
	// URL is where the daemon serves health and metrics on its host.
	URL string
}

// StartPicket starts the controller and every agent as Options describe them,
// and returns when all are ready.
func (l *Lab) StartPicket(ctx context.Context) error {
	controller, err := l.StartController(l.options.Controller)
	if err != nil {
		return err
	}
	daemons := []*Daemon{controller}
	for _, node := range l.Nodes {
		agent, err := node.StartAgent(l.options.Agent)
		if err != nil {
			return err
		}
		daemons = append(daemons, agent)
	}
	for _, d := range daemons {
		if err := d.WaitReady(ctx); err != nil {
			return err
		}
	}
	return nil
}

// StartController starts one more controller, without leader election unless
// the flags ask for it. It does not wait.
func (l *Lab) StartController(options DaemonOptions) (*Daemon, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.controllers++
	name, address, flags := "picket-controller", "127.0.0.1:9640", []string{"--leader-elect=false"}
	if l.controllers > 1 {
		name, address = fmt.Sprint(name, "-", l.controllers), fmt.Sprint("127.0.0.1:", 9700+l.controllers)
		flags = append(flags, "--bind-address="+address)
	}
	d, err := l.Control.startDaemon(name, cmp.Or(options.Binary, "picket-controller"), address, append(flags, options.Flags...))
	if l.Controller == nil {
		l.Controller = d
	}
	return d, err
}

// StartAgent starts an agent, which becomes n.Agent. It does not wait.
func (n *Node) StartAgent(options DaemonOptions) (*Daemon, error) {
	d, err := n.startDaemon("picket-agent", cmp.Or(options.Binary, "picket-agent"), "127.0.0.1:9641",
		append([]string{"--node-name=" + n.Name}, options.Flags...))
	if err == nil {
		n.Agent = d
	}
	return d, err
}

func (h *Host) startDaemon(name, program, address string, flags []string) (*Daemon, error) {
	if program == filepath.Base(program) {
		program = h.lab.Path("bin/" + program)
	}
	if _, err := exec.LookPath(program); err != nil {
		return nil, fmt.Errorf("%w (run make build)", err)
	}
	p, err := h.Start(name, program, append([]string{"--kubeconfig=" + h.lab.Kubeconfig, "-v=2"}, flags...)...)
	if err != nil {
		return nil, err
	}
	return &Daemon{Process: p, URL: "http://" + address}, nil
}

// Get returns what the daemon serves at a path. A status other than 200 is an error.
func (d *Daemon) Get(ctx context.Context, path string) (string, error) {
	return d.Host.Get(ctx, d.URL+path)
}

// WaitReady returns when /readyz answers 200.
func (d *Daemon) WaitReady(ctx context.Context) error {
	return d.waitUntil(ctx, func(ctx context.Context) error {
		_, err := d.Get(ctx, "/readyz")
		return err
	})
}

// Metric reads one of the daemon's metrics: see SumMetric.
func (d *Daemon) Metric(ctx context.Context, name string, labels ...string) (float64, error) {
	text, err := d.Get(ctx, "/metrics")
	if err != nil {
		return 0, err
	}
	return SumMetric(text, name, labels...)
}

// APIServerMetric reads one of the API server's metrics: see SumMetric.
func (l *Lab) APIServerMetric(ctx context.Context, name string, labels ...string) (float64, error) {
	text, err := l.Client.CoreV1().RESTClient().Get().AbsPath("/metrics").DoRaw(ctx)
	if err != nil {
		return 0, err
	}
	return SumMetric(string(text), name, labels...)
}

// ErrNoMetric means that a metric has no series at all, as a labelled counter
// has none before its first use.
var ErrNoMetric = errors.New("no such metric")

// SumMetric adds up the series of a metric that have all the given labels, each
// written "name=value". Name a histogram's _count or _sum.
func SumMetric(exposition, name string, labels ...string) (float64, error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(exposition))
	if err != nil {
		return 0, err
	}
	samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, slices.Collect(maps.Values(families))...)
	if err != nil {
		return 0, err
	}
	sum, err := 0.0, fmt.Errorf("%w: %s", ErrNoMetric, name)
	for _, sample := range samples {
		if string(sample.Metric[model.MetricNameLabel]) != name {
			continue
		}
		err = nil
		lacks := func(label string) bool {
			key, value, _ := strings.Cut(label, "=")
			return string(sample.Metric[model.LabelName(key)]) != value
		}
		if !slices.ContainsFunc(labels, lacks) {
			sum += float64(sample.Value)
		}
	}
	return sum, err
}
