package dump

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"text/tabwriter"

	"go4.org/netipx"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/pkg/portset"
	"picket.dev/picket/pkg/printable"
)

func describe(text *strings.Builder, h compiler.Holding) {
	w := tabwriter.NewWriter(text, 0, 0, 2, ' ', 0)
	defer w.Flush()
	fmt.Fprintf(w, "Pod %s, in generation %d of this node's rules\n", printable.Name(h.Namespace, h.Name), h.Generation)
	state := "known to other nodes"
	if h.Held {
		state = "cut off from other pods until other nodes know it"
	} else if !h.Published {
		state = "not yet known to other nodes"
	}
	fmt.Fprintf(w, "  Addresses\t%s: %s\n", join(h.Addresses), state)
	fmt.Fprintf(w, "  Source guard\t%s\n", guard(h.Local))
	label := "Policies"
	for _, policy := range h.Policies {
		mode := ""
		if policy.Audit {
			mode = " (audit)"
		}
		fmt.Fprintf(w, "  %s\t%s%s\n", label, flowlog.PolicyOf(policy), mode)
		label = ""
	}
	if len(h.Policies) == 0 {
		fmt.Fprint(w, "  Policies\tnone\n")
	}

	for _, s := range h.Sections {
		title, toward := "Ingress", "from"
		if s.Direction == table.Egress {
			title, toward = "Egress", "to"
		}
		if s.Audit {
			title += ", if audit policies were enforced"
		}
		fmt.Fprintf(w, "\n%s\n", title)
		var pods, ranges []string
		for _, class := range s.Classes {
			if len(class.Pods) > 0 {
				pods = append(pods, fmt.Sprintf("  %s %s\n%s", toward, podNames(class), rulings(s, class.Spans)))
			}
			if len(class.Ranges) > 0 {
				ranges = append(ranges, fmt.Sprintf("  %s %s\n%s", toward, rangeNames(class.Ranges), rulings(s, class.Spans)))
			}
		}
		slices.Sort(pods)
		rest := "any other address"
		if len(s.Classes) == 0 {
			rest = "any address"
		}
		fmt.Fprintf(w, "%s  %s %s\n%s", strings.Join(append(pods, ranges...), ""), toward, rest, rulings(s, s.Rest))
	}
}

func guard(l compiler.Local) string {
	switch {
	case l.Device == 0:
		return "none: the pod has no veth on this node"
	case l.Forwards:
		return fmt.Sprintf("interface %d may send from any address", l.Device)
	case l.Bridged:
		return fmt.Sprintf("interface %d may send only from %s, as %s", l.Device, join(slices.Concat(l.Addresses, l.Aliases)), net.HardwareAddr(l.MAC[:]))
	}
	return fmt.Sprintf("interface %d may send only from %s", l.Device, join(slices.Concat(l.Addresses, l.Aliases)))
}

func join[T fmt.Stringer](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return strings.Join(texts, ", ")
}

func podNames(class compiler.Class) string {
	var names []string
	for pod, addrs := range class.Pods {
		slices.SortFunc(addrs, netip.Addr.Compare)
		names = append(names, fmt.Sprintf("%s (%s)", printable.Name(pod.Namespace, pod.Name), join(addrs)))
	}
	slices.Sort(names)
	return strings.Join(names, ",\n     ")
}

func rangeNames(ranges []netipx.IPRange) string {
	var builder netipx.IPSetBuilder
	for _, span := range ranges {
		builder.AddRange(span)
	}
	set, _ := builder.IPSet() // the ranges are valid
	var names []string
	for _, span := range set.Ranges() {
		if prefix, ok := span.Prefix(); ok {
			names = append(names, prefix.String())
		} else {
			names = append(names, span.String())
		}
	}
	return strings.Join(names, ", ")
}

func rulings(s compiler.Section, spans []table.Span) string {
	var text strings.Builder
	for _, share := range portset.ByMatch(spans) {
		decision := flowlog.Decide(s.Deciders[share.Match], share.Match.Denies(), s.Isolators)
		fmt.Fprintf(&text, "    %s\t%s\t%s\n", decision.Verdict, share.Ports, decision.Why(s.Direction.String()))
	}
	return text.String()
}
