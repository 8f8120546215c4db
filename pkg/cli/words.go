package cli

import (
	"fmt"
	"slices"
	"strings"

	"picket.dev/picket/pkg/printable"
)

// Count returns "1 node" or "2 nodes".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// Some lists the first few names in order, and counts the rest.
func Some(names []string) string {
	const most = 10
	names = slices.Sorted(slices.Values(names))
	if len(names) <= most {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
}

// Plain quotes text from the cluster if it could steer a terminal.
func Plain(text string) string { return printable.Text(text) }
