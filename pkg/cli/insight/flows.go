package insight

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/flowstream"
	"picket.dev/picket/pkg/printable"
)

// maxBacklog bounds the memory that sorting takes. More is printed in several rounds.
const maxBacklog = 200_000

func addAgents(env *cli.Env, cmd *cobra.Command) func() (*flowstream.Agents, error) {
	namespace := cmd.Flags().String("picket-namespace", metav1.NamespaceSystem, "The namespace that Picket is installed in.")
	return func() (*flowstream.Agents, error) {
		clients, err := env.Clients()
		if err != nil {
			return nil, err
		}
		return &flowstream.Agents{Client: clients.Kube, Namespace: *namespace, Warn: func(err error) { warn(env, "%s", printable.Text(err.Error())) }}, nil
	}
}

// Flows returns the flows command.
func Flows(env *cli.Env) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows",
		Short: "Stream denials and audit findings from all nodes",
		Long: `Stream the flow records of all nodes: denials and audit findings, and with --allowed all new connections.
They come from the agents' logs, so reading them takes the right to list pods and get pods/log in Picket's namespace.`,
		Example: `  kubectl picket flows -n shop
  kubectl picket flows --pod shop/web --verdict denied --since 1h --follow=false
  kubectl picket flows -n shop --allowed -o json > flows.json`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	connect, scope := addAgents(env, cmd), addAllNamespaces(env, cmd)
	var filter flowFilter
	flags.StringVar(&filter.pod, "pod", "", "Only flows with this [NAMESPACE/]POD at an end. A workload's name matches its pods, and an address itself.")
	flags.StringVar(&filter.policy, "policy", "", "Only flows that this [NAMESPACE/]POLICY decided, or isolated the pod for.")
	verdicts := flags.StringSlice("verdict", nil, "Only these: denied, allowed, would-deny, would-allow, or audit for the last two.")
	node := flags.String("node", "", "Read only this node.")
	since := flags.Duration("since", time.Minute, "Start this long ago.")
	follow := flags.BoolP("follow", "f", true, "Go on until interrupted.")
	allowed := flags.Bool("allowed", false, "Have all nodes also record allowed connections, until a minute after this command ends.")
	format := addChoice(cmd, "output", "o", "The format", "table", "wide", "json")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := filter.setVerdicts(*verdicts); err != nil {
			return err
		}
		switch filter.namespace = scope(); {
		case *since < 0:
			return errors.New("--since cannot be negative")
		case *allowed && !*follow:
			return errors.New("--allowed records connections from now on, so it needs --follow")
		case !*allowed && *follow && slices.Equal(filter.verdicts, []flowlog.Verdict{flowlog.Allowed}):
			warn(env, "allowed connections are recorded only on request: add --allowed")
		}
		agents, err := connect()
		if err != nil {
			return err
		}
		agents.Node = *node
		ctx, cancel := context.WithCancel(cmd.Context())
		defer cancel()
		p := &flowPrinter{Env: env, format: *format, stop: cancel}

		if err := p.backlog(ctx, agents, *since, filter.matches); err != nil {
			return err
		}
		if !*follow {
			if p.printed == 0 {
				fmt.Fprintf(env.ErrOut, "No records match in the last %s.\n", *since)
			}
			return p.err
		}
		if *allowed {
			if err := agents.AskForAllowed(ctx); err != nil {
				return err
			}
			go agents.KeepAsking(ctx)
		}
		if p.printed == 0 {
			fmt.Fprintln(env.ErrOut, "Waiting for records. Ctrl-C stops.")
		}
		err = agents.Follow(ctx, *since, func(record flowlog.Record) {
			if filter.matches(record) {
				p.print(record)
			}
		})
		return errors.Join(err, p.err)
	}
	return cmd
}

// flowFilter holds the conditions that a record must all meet.
type flowFilter struct {
	namespace, pod, policy string
	verdicts               []flowlog.Verdict
}

func (f *flowFilter) setVerdicts(texts []string) error {
	const audit flowlog.Verdict = "audit"
	for _, text := range texts {
		verdict, err := oneOf(text, []flowlog.Verdict{flowlog.Denied, flowlog.Allowed, flowlog.WouldDeny, flowlog.WouldAllow, audit})
		if err != nil {
			return fmt.Errorf("--verdict: %w", err)
		}
		if f.verdicts = append(f.verdicts, verdict); verdict == audit {
			f.verdicts = append(f.verdicts, flowlog.WouldDeny, flowlog.WouldAllow)
		}
	}
	return nil
}

// nameIn returns the name of a [NAMESPACE/]NAME, and whether it can be in a namespace.
func nameIn(pattern, namespace string) (string, bool) {
	if wanted, name, ok := strings.Cut(pattern, "/"); ok {
		return name, wanted == namespace
	}
	return pattern, true
}

func (f *flowFilter) matches(r flowlog.Record) bool {
	// What was left out may have matched.
	if r.Flow == nil {
		return true
	}
	atEnd := func(end flowlog.End) bool {
		name, ok := nameIn(f.pod, end.Namespace)
		return f.pod == "" || f.pod == end.IP.String() || ok && (end.Pod == name || strings.HasPrefix(end.Pod, name+"-"))
	}
	byPolicy := func(decision *flowlog.Decision) bool {
		return decision != nil && slices.ContainsFunc(decision.Policies, func(policy flowlog.Policy) bool {
			name, ok := nameIn(f.policy, policy.Namespace)
			return ok && policy.Name == name
		})
	}
	return (f.namespace == "" || r.Source.Namespace == f.namespace || r.Destination.Namespace == f.namespace) &&
		(atEnd(r.Source) || atEnd(r.Destination)) &&
		(f.policy == "" || byPolicy(&r.Decision) || byPolicy(r.Audit)) &&
		// What audit policies would allow is dropped all the same.
		(len(f.verdicts) == 0 || slices.Contains(f.verdicts, r.Outcome()) || r.Verdict == flowlog.Denied && slices.Contains(f.verdicts, flowlog.Denied))
}

// flowPrinter prints records as they come, in columns that only grow.
type flowPrinter struct {
	*cli.Env
	format  string
	widths  []int
	printed int
	// After a failed write, err is set and stop is called.
	err  error
	stop func()
}

func (p *flowPrinter) backlog(ctx context.Context, agents *flowstream.Agents, since time.Duration, wanted func(flowlog.Record) bool) error {
	var records []flowlog.Record
	flush := func() {
		slices.SortStableFunc(records, func(a, b flowlog.Record) int { return a.Time.Compare(b.Time) })
		p.print(records...)
		records = records[:0]
	}
	defer flush()
	return agents.Recent(ctx, since, func(record flowlog.Record) {
		if wanted(record) {
			if records = append(records, record); len(records) == maxBacklog {
				flush()
			}
		}
	})
}

func (p *flowPrinter) cells(r flowlog.Record) []string {
	decision, source, destination := r.Decision, r.Source.String(), r.Destination.String()
	if r.Audit != nil {
		decision = *r.Audit
	}
	why := printable.Text(r.Direction) + ": " + decision.Why(r.Direction)
	if p.format == "table" {
		return []string{r.Time.Local().Format(time.TimeOnly), printable.Text(string(r.Outcome())), source, destination, r.Port(), why}
	}
	return []string{
		r.Time.Local().Format("2006-01-02T15:04:05.000Z07:00"), printable.Text(string(r.Outcome())), source, destination, r.Port(),
		printable.Text(r.Source.IP.String()), printable.Text(r.Destination.IP.String()), printable.Text(r.Node), why,
	}
}

var flowHeadings = map[string][]string{
	"table": {"TIME", "VERDICT", "FROM", "TO", "PORT", "BECAUSE"},
	"wide":  {"TIME", "VERDICT", "FROM", "TO", "PORT", "FROM-IP", "TO-IP", "NODE", "BECAUSE"},
}

func (p *flowPrinter) print(records ...flowlog.Record) {
	var text strings.Builder
	var rows [][]string
	for _, r := range records {
		switch {
		case p.format == "json":
			p.err = errors.Join(p.err, json.NewEncoder(&text).Encode(r))
		case r.Flow == nil:
			rows = append(rows, []string{fmt.Sprintf("%s  (%s left out %d records, over its rate limit)", r.Time.Local().Format(time.TimeOnly), printable.Text(r.Node), r.LeftOut)})
		default:
			rows = append(rows, p.cells(r))
		}
	}
	if len(rows) > 0 && p.widths == nil {
		rows, p.widths = slices.Insert(rows, 0, flowHeadings[p.format]), make([]int, len(flowHeadings[p.format]))
	}
	for _, row := range rows {
		for i, cell := range row[:len(row)-1] {
			p.widths[i] = max(p.widths[i], len(cell))
		}
	}
	for _, row := range rows {
		for i, cell := range row[:len(row)-1] {
			fmt.Fprintf(&text, "%-*s  ", p.widths[i], cell)
		}
		text.WriteString(row[len(row)-1] + "\n")
	}
	p.printed += len(records)
	if _, err := fmt.Fprint(p.Out, text.String()); err != nil && p.err == nil {
		p.err = err
		p.stop()
	}
}
