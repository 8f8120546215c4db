package main

import (
	"context"
	_ "embed"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/test/lab"
)

//go:embed policy.yaml
var policies string

const (
	namespace = "shop"
	port      = 8080
)

// shop is the demo's application.
type shop struct {
	lab  *lab.Lab
	pods []*lab.Pod
}

func openShop(ctx context.Context, l *lab.Lab) (*shop, error) {
	fmt.Println("Starting pods through CNI")
	s := &shop{lab: l}
	for i, name := range []string{"web", "api", "db", "reports"} {
		labels := map[string]string{"app": name}
		if name == "api" {
			labels["db-client"] = "true"
		}
		pod, err := l.Nodes[i%len(l.Nodes)].StartPod(ctx, lab.PodSpec{Namespace: namespace, Name: name, Labels: labels,
			Ports: []corev1.ContainerPort{{Name: "http", ContainerPort: port}}})
		if err != nil {
			return nil, err
		}
		fmt.Printf("  %-13s %s  %s  %s\n", pod, pod.Node, pod.Addr(lab.IPv4), pod.Addr(lab.IPv6))
		s.pods = append(s.pods, pod)
	}
	return s, nil
}

func (s *shop) tour(ctx context.Context) error {
	fmt.Println("\n1. With no policy, every pod reaches every other.")
	if err := s.showMatrix(ctx, nil); err != nil {
		return err
	}

	fmt.Printf("\n2. Only web may reach api, and only pods labelled db-client may reach db.\n\n$ kubectl apply -f test/demo/policy.yaml\n%s", policies)
	if err := s.lab.Apply(ctx, policies); err != nil {
		return err
	}
	if err := s.showMatrix(ctx, map[string][]string{"api": {"web"}, "db": {"api"}}); err != nil {
		return err
	}
	if err := s.kubectl(ctx, "get", "policyrecords"); err != nil {
		return err
	}

	fmt.Println("\n3. A label lets reports reach db.")
	if err := s.kubectl(ctx, "-n", namespace, "label", "pod", "reports", "db-client=true"); err != nil {
		return err
	}
	return s.showMatrix(ctx, map[string][]string{"api": {"web"}, "db": {"api", "reports"}})
}

func (s *shop) kubectl(ctx context.Context, args ...string) error {
	out, err := s.lab.Kubectl(ctx, args...)
	fmt.Printf("\n$ kubectl %s\n%s", strings.Join(args, " "), out)
	return err
}

// showMatrix waits until each pod named in clients is reached by those alone,
// then probes once more and prints what happened.
func (s *shop) showMatrix(ctx context.Context, clients map[string][]string) error {
	var probes []lab.Probe
	for _, from := range s.pods {
		for _, to := range s.pods {
			admitted, isolated := clients[to.Name]
			want := lab.Allowed(!isolated || from == to || slices.Contains(admitted, from.Name))
			for _, family := range lab.Families {
				probes = append(probes, lab.Probe{From: from, To: to, Port: port, Family: family, Want: want})
			}
		}
	}
	if err := s.lab.Expect(ctx, probes...); err != nil {
		return err
	}
	results, err := s.lab.Probe(ctx, probes...)
	if err != nil {
		return err
	}
	s.printMatrix(results)
	return lab.Diff(results)
}

// printMatrix takes results ordered by source, destination and family.
func (s *shop) printMatrix(results []lab.Result) {
	marks := map[lab.Outcome]string{lab.Answered: "ok", lab.Unanswered: "no answer", lab.Dropped: "DROP"}
	fmt.Printf("\n   TCP to port %d, over IPv4 and IPv6\n", port)
	table := tabwriter.NewWriter(os.Stdout, 10, 0, 2, ' ', 0)
	defer table.Flush()
	fmt.Fprint(table, "   from \\ to")
	for _, pod := range s.pods {
		fmt.Fprint(table, "\t", pod.Name)
	}
	for i, row := range slices.Collect(slices.Chunk(results, len(s.pods)*len(lab.Families))) {
		fmt.Fprint(table, "\n   ", s.pods[i].Name)
		for cell := range slices.Chunk(row, len(lab.Families)) {
			// A cell has two marks only if the families disagree.
			fmt.Fprint(table, "\t", strings.Join(slices.Compact([]string{marks[cell[0].Outcome], marks[cell[1].Outcome]}), "/"))
		}
	}
	fmt.Fprintln(table)
}
