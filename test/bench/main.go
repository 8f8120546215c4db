// Command picket-bench measures Picket on a lab, beside baselines and other
// engines. Run it with make bench; docs/performance.md explains the figures.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"picket.dev/picket/test/workload"
)

// row is a part of the benchmark that can run alone.
type row struct {
	name, about string
	run         func(*bench, context.Context) ([]figure, error)
	// onSite rows share one running Picket.
	onSite bool
}

var rows = []row{
	{name: "tenants", about: "the controller, on many namespaces of ten policies", run: controlRow(workload.Tenants)},
	{name: "wide", about: "the controller, on policies that each admit half the cluster", run: controlRow(workload.Wide)},
	{name: "aws", about: "the controller in AWS's format, on the tenants cluster", run: (*bench).awsFormat},
	{name: "shapes", about: "the controller, on awkward clusters and on a larger one", run: (*bench).shapes},
	{name: "wire", about: "an API write until the verdict changes", run: (*bench).wire, onSite: true},
	{name: "cni", about: "the time that CNI ADD takes", run: (*bench).cni, onSite: true},
	{name: "throughput", about: "TCP between two pods, while a peer changes", run: (*bench).throughput, onSite: true},
	{name: "fanout", about: "the API server's load from watching agents", run: (*bench).fanout},
	{name: "packet", about: "CPU for a packet and for a new connection", run: (*bench).packet},
	{name: "memory", about: "the agent's memory", run: (*bench).memory},
}

// settings are the flags.
type settings struct {
	seed                    uint64
	size                    workload.Size
	samples, rounds         int
	replaced, growth        int
	localPods, agents       int
	rules, peers, manyPeers int
	largePods, largeNodes   int
	duration                time.Duration
	controller, agent, tc   peer
	records                 string
	out, profiles           string
}

// counts are the flags that must be at least 1.
func (s *settings) counts() []count {
	standard := workload.Standard
	return []count{
		{&s.size.Namespaces, "namespaces", standard.Namespaces, "tenant namespaces"},
		{&s.size.Apps, "apps", standard.Apps, "apps in a namespace"},
		{&s.size.Replicas, "replicas", standard.Replicas, "pods of an app"},
		{&s.size.Nodes, "nodes", standard.Nodes, "Node objects"},
		{&s.samples, "samples", 15, "repetitions of a timed event"},
		{&s.replaced, "replaced", 500, "tenants, wide: pods replaced at 20 a second"},
		{&s.growth, "growth", 10, "shapes: how many times larger the larger cluster is"},
		{&s.agents, "agents", 100, "fanout: watching agents"},
		{&s.largeNodes, "large-nodes", 5000, "fanout: nodes of the projected cluster"},
		{&s.rounds, "rounds", 30, "packet: turns that each datapath gets"},
		{&s.rules, "many-rules", 10000, "packet: rules in the large case"},
		{&s.peers, "peers", 5000, "packet: peers in the usual case"},
		{&s.manyPeers, "many-peers", 100000, "packet: peers in the large case"},
		{&s.largePods, "large-pods", 150000, "memory: pods in the large cluster"},
		{&s.localPods, "local-pods", 110, "memory: pods on the node; other rows start at most 20"},
	}
}

type count struct {
	value    *int
	name     string
	standard int
	usage    string
}

// maxLocalPods is what a lab node has addresses for.
const maxLocalPods = 240

func parse(args []string, output io.Writer) (s settings, chosen []row, err error) {
	flags := flag.NewFlagSet("picket-bench", flag.ContinueOnError)
	flags.SetOutput(output)
	flags.Usage = func() {
		fmt.Fprintln(output, "Usage: picket-bench [FLAG...] [ROW...]\n\nRows (all by default):")
		for _, r := range rows {
			fmt.Fprintf(output, "  %-11s %s\n", r.name, r.about)
		}
		fmt.Fprintln(output, "\nFlags:")
		flags.PrintDefaults()
	}
	flags.Uint64Var(&s.seed, "seed", 1, "seed of the clusters and of the events")
	for _, c := range s.counts() {
		flags.IntVar(c.value, c.name, c.standard, c.usage)
	}
	flags.DurationVar(&s.duration, "duration", 10*time.Second, "throughput, fanout: length of a measurement")
	flags.Var(&s.controller, "peer-controller", "tenants, wide, aws: `NAME=COMMAND` of another controller, with leader election on")
	flags.StringVar(&s.records, "peer-resource", "", "what that controller writes, as `RESOURCE.VERSION.GROUP`")
	flags.Var(&s.agent, "peer-agent", "wire: `NAME=COMMAND` of another engine that runs on the node alone")
	flags.Var(&s.tc, "peer-tc", "packet: `NAME=COMMAND` that pins another engine's tc programs")
	flags.StringVar(&s.out, "out", "", "`folder` that gets each row's figures, and a chart of all that it holds")
	flags.StringVar(&s.profiles, "profiles", "", "`folder` that gets heap and CPU profiles of Picket's daemons")
	if err := flags.Parse(args); err != nil {
		return s, nil, err
	}
	for _, name := range flags.Args() {
		at := slices.IndexFunc(rows, func(r row) bool { return r.name == name })
		if at < 0 {
			return s, nil, fmt.Errorf("there is no row %q (see --help; flags go before rows)", name)
		}
		chosen = append(chosen, rows[at])
	}
	if chosen == nil {
		chosen = rows
	}
	return s, chosen, s.validate()
}

func (s *settings) validate() error {
	for _, c := range s.counts() {
		if *c.value < 1 {
			return fmt.Errorf("--%s must be at least 1", c.name)
		}
	}
	switch {
	case s.localPods > maxLocalPods:
		return fmt.Errorf("--local-pods must be at most %d", maxLocalPods)
	case s.rules > peerGroups*flowPorts:
		return fmt.Errorf("--many-rules must be at most %d", peerGroups*flowPorts)
	case s.rounds > maxRounds:
		return fmt.Errorf("--rounds must be at most %d", maxRounds)
	case s.duration <= 0:
		return errors.New("--duration must be positive")
	case s.controller.given() != (s.records != ""):
		return errors.New("--peer-controller and --peer-resource go together")
	case s.controller.given():
		_, err := parseResource(s.records)
		return err
	}
	return nil
}

// bench is one run.
type bench struct {
	settings
	progress io.Writer
	site     *site
}

func (b *bench) say(format string, args ...any) { fmt.Fprintf(b.progress, "  "+format+"\n", args...) }

// run measures the rows, and prints each when it is done.
func (b *bench) run(ctx context.Context, chosen []row, output io.Writer) (all []figure, err error) {
	defer b.closeSite()
	for _, r := range chosen {
		if !r.onSite {
			b.closeSite()
		}
		fmt.Fprintf(output, "\n== %s: %s\n", r.name, r.about)
		start := time.Now()
		figures, err := r.run(b, ctx)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", r.name, err)
		}
		b.say("took %s", time.Since(start).Round(time.Second))
		printFigures(output, figures)
		if b.out != "" {
			if err := save(b.out, r.name, figures); err != nil {
				return nil, err
			}
		}
		all = append(all, figures...)
	}
	return all, nil
}

func main() {
	s, chosen, err := parse(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err == nil {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		_, err = (&bench{settings: s, progress: os.Stderr}).run(ctx, chosen, os.Stdout)
		stop()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "picket-bench:", err)
		os.Exit(1)
	}
}
