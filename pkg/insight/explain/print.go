package explain

import (
	"fmt"
	"io"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/insight/suggest"
	"picket.dev/picket/pkg/printable"
)

func portName(protocol corev1.Protocol, port uint16) string {
	if port == 0 {
		return string(ICMP)
	}
	return fmt.Sprintf("%s/%d", protocol, port)
}

// WriteText writes the answer for people.
func (a *Answer) WriteText(out io.Writer) error {
	w := &strings.Builder{}
	fmt.Fprintf(w, "%s: %s to %s on %s\n", strings.ToUpper(strings.ReplaceAll(string(a.Verdict), "-", " ")), a.Source, a.Destination, portName(a.Protocol, a.Port))
	for _, c := range a.Cases {
		source, destination := a.Source, a.Destination
		if len(a.Cases) > 1 {
			source, destination = printable.Some(c.Sources, 2), printable.Some(c.Destinations, 2)
			fmt.Fprintf(w, "\n== %s: %s to %s on %s", c.Verdict, source, destination, portName(a.Protocol, c.Port))
			if slices.ContainsFunc(a.Cases, func(other *Case) bool { return !slices.Equal(other.Families, c.Families) }) {
				w.WriteString(", over " + strings.Join(c.Families, " and "))
			}
			w.WriteString("\n")
		} else if strings.Contains(a.Destination, "/svc/") {
			destination = printable.Some(c.Destinations, 2)
			fmt.Fprintf(w, "Policies see the Service's backends, on %s.\n", portName(a.Protocol, c.Port))
		}
		c.Egress.write(w, table.Egress, "Egress from "+source)
		c.Ingress.write(w, table.Ingress, "Ingress to "+destination)
	}
	if len(a.Notes) > 0 {
		fmt.Fprintf(w, "\nNote: %s\n", strings.Join(a.Notes, "\nNote: "))
	}
	if len(a.Fix) > 0 {
		w.WriteString("\nThis would allow it (-o policy prints it alone):\n")
		if err := suggest.WriteYAML(w, a.Fix); err != nil {
			return err
		}
	}
	_, err := io.WriteString(out, w.String())
	return err
}

func (s *Side) write(w io.Writer, direction table.Direction, title string) {
	if len(s.Tiers) == 0 {
		fmt.Fprintf(w, "\n%s: %s (%s)\n", title, s.Verdict, s.Why(direction.String()))
		return
	}
	fmt.Fprintf(w, "\n%s: %s\n", title, s.Verdict)
	for _, tier := range s.Tiers {
		fmt.Fprintf(w, "  %-16s%s\n", tier.Tier+" tier", tier.Result)
	}
	if s.Audit != nil {
		would := map[flowlog.Verdict]string{flowlog.Allowed: "would allow: ", flowlog.Denied: "would deny: "}[s.Audit.Verdict]
		fmt.Fprintf(w, "  %-16s%s%s\n", "Audit policies", would, s.Audit.Why(direction.String()))
	}
	if miss := s.NearestMiss; miss != nil {
		fmt.Fprintf(w, "  %-16s%s:\n", "Nearest miss", miss.name)
		for _, reason := range miss.Reasons {
			fmt.Fprintf(w, "  %-16s%s\n", "", reason)
		}
	}
}
