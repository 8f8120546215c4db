package reach

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode/utf8"

	"picket.dev/picket/pkg/portset"
	"picket.dev/picket/pkg/printable"
)

const partialNote = "* Only for some of the pods, or for one IP family.\n"

// Count returns the number of cells that are not empty.
func (m *Matrix) Count() (count int) {
	for _, row := range m.Rows {
		for _, run := range row {
			count += run.End - run.First
		}
	}
	return count
}

// shown returns the groups that belong in the answer: all in scope, and those
// that they have connections with.
func (m *Matrix) shown() []int {
	// A difference array, since runs can be long.
	depth := make([]int, len(m.Groups)+1)
	for _, row := range m.Rows {
		for _, run := range row {
			depth[run.First]++
			depth[run.End]--
		}
	}
	var shown []int
	for i, group := range m.Groups {
		depth[i+1] += depth[i]
		if scope := m.survey.options.Namespace; scope == "" || group.Namespace == scope || depth[i] > 0 || len(m.Rows[i]) > 0 {
			shown = append(shown, i)
		}
	}
	return shown
}

// portWords remembers the words for sets of ports, of which there are few.
type portWords map[portset.Set]string

func (w portWords) of(cell Cell) string {
	words, ok := w[cell.Ports]
	if !ok {
		words = cell.Ports.String()
		w[cell.Ports] = words
	}
	if cell.Partial {
		return words + "*"
	}
	return words
}

func (m *Matrix) hasPartial() bool {
	return slices.ContainsFunc(m.Rows, func(row []Run) bool { return slices.ContainsFunc(row, func(run Run) bool { return run.Partial }) })
}

// Grid returns the matrix as a table with a column for each group, if that fits a width.
func (m *Matrix) Grid(width int) (string, bool) {
	shown := m.shown()
	if len(shown) > width/4 {
		return "", false
	}
	var text bytes.Buffer
	grid, words := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0), portWords{}
	// A workload's namespace goes above its name, which keeps the columns narrow.
	var above, heading string
	for _, to := range shown {
		cut := 0
		if group := m.Groups[to]; group.Kind != KindAddresses {
			cut = strings.Index(group.Name, "/") + 1
		}
		above, heading = above+"\t"+m.Groups[to].Name[:cut], heading+"\t"+m.Groups[to].Name[cut:]
	}
	if !m.survey.options.ByNamespace {
		fmt.Fprintln(grid, above)
	}
	fmt.Fprint(grid, `FROM \ TO`, heading)
	for _, from := range shown {
		fmt.Fprint(grid, "\n", m.Groups[from].Name)
		first, end := m.survey.targets(from)
		for _, to := range shown {
			cell := "-"
			if at := slices.IndexFunc(m.Rows[from], func(run Run) bool { return run.First <= to && to < run.End }); at >= 0 {
				cell = words.of(m.Rows[from][at].Cell)
			} else if to < first || to >= end || m.survey.pairs(from, to) == 0 {
				cell = ""
			}
			fmt.Fprint(grid, "\t", cell)
		}
	}
	_ = grid.Flush() // a buffer takes everything
	var lines []string
	for line := range strings.Lines(text.String()) {
		if lines = append(lines, strings.TrimRight(line, " \n")+"\n"); utf8.RuneCountInString(lines[len(lines)-1]) > width {
			return "", false
		}
	}
	if m.hasPartial() {
		lines = append(lines, partialNote)
	}
	return strings.Join(lines, ""), true
}

// The names of many groups at once.
const (
	everyWorkload = "*/*"
	everyAddress  = "outside/*"
)

// shorthand names the first groups of [first, end), as many as one name can cover.
func (s *survey) shorthand(first, end int) (name string, next int) {
	switch group := s.groups[first]; {
	case first == 0 && end >= s.podGroups && s.podGroups > 1:
		return everyWorkload, s.podGroups
	case first == s.podGroups && end == len(s.groups) && end > first+1:
		return everyAddress, end
	case first < s.podGroups && (first == 0 || s.groups[first-1].Namespace != group.Namespace):
		if _, stop := s.namespaceGroups(group.Namespace); stop <= end && stop > first+1 {
			return printable.Text(group.Namespace) + "/*", stop
		}
	}
	return s.groups[first].Name, first + 1
}

// list writes connections, one a line.
type list struct {
	*bufio.Writer
	// The widths of the columns.
	names, ports int
	words        portWords
}

// maxPortsWidth keeps one long list of ports from widening every line.
const maxPortsWidth = 32

func newList(w io.Writer, matrices ...*Matrix) *list {
	l := &list{bufio.NewWriterSize(w, 64<<10), len(everyAddress), len("PORTS"), portWords{}}
	for _, m := range matrices {
		for _, row := range m.Rows {
			for _, run := range row {
				l.ports = max(l.ports, min(len(l.words.of(run.Cell)), maxPortsWidth))
			}
		}
	}
	for _, group := range matrices[0].Groups {
		l.names = max(l.names, utf8.RuneCountInString(group.Name))
	}
	return l
}

func (l *list) line(mark, from, to, ports, reason string) {
	column := func(text string, width int) {
		l.WriteString(text)
		for range max(width-utf8.RuneCountInString(text), 0) + 2 {
			l.WriteByte(' ')
		}
	}
	l.WriteString(mark)
	column(from, l.names)
	column(to, l.names)
	if reason != "" {
		column(ports, l.ports)
		ports = reason
	}
	l.WriteString(ports)
	l.WriteByte('\n')
}

func (l *list) add(mark string, m *Matrix) {
	for from, row := range m.Rows {
		for _, run := range row {
			for to := run.First; to < run.End; {
				var name string
				name, to = m.survey.shorthand(to, run.End)
				l.line(mark, m.Groups[from].Name, name, l.words.of(run.Cell), run.Reason)
			}
		}
	}
}

// WriteList writes a line for each open connection, or for many that are alike.
func (m *Matrix) WriteList(w io.Writer) error {
	l := newList(w, m)
	l.line("", "FROM", "TO", "PORTS", "")
	if l.add("", m); m.hasPartial() {
		l.WriteString(partialNote)
	}
	return l.Flush()
}

// WriteList writes the closed connections, the opened ones, and their numbers.
func (d *Diff) WriteList(w io.Writer) error {
	l := newList(w, d.Closed, d.Opened)
	if d.Empty() {
		l.WriteString("No connection opens or closes.\n")
		return l.Flush()
	}
	l.line("        ", "FROM", "TO", "PORTS", "BECAUSE")
	l.add("closes  ", d.Closed)
	if l.add("opens   ", d.Opened); d.Closed.hasPartial() || d.Opened.hasPartial() {
		l.WriteString(partialNote)
	}
	fmt.Fprintf(l, "\nThe change closes %s and opens %d.\n", printable.Count(d.Closed.Count(), "connection", "connections"), d.Opened.Count())
	return l.Flush()
}

func quote(value any) []byte {
	text, _ := json.Marshal(value) // strings and groups always can be
	return text
}

// writeConnections writes a JSON array, with an entry for each client and kind
// of cell. It is made by hand because it can hold millions of names.
func (m *Matrix) writeConnections(w *bufio.Writer) {
	// All names, each after a comma, so that a run is one piece.
	var names []byte
	starts := make([]int, len(m.Groups)+1)
	for i, group := range m.Groups {
		names = append(append(names, ','), quote(group.Name)...)
		starts[i+1] = len(names)
	}
	tails, separator := map[Cell][]byte{}, "\n    "
	w.WriteByte('[')
	for from, row := range m.Rows {
		var cells []Cell
		runs := map[Cell][]Run{}
		for _, run := range row {
			if runs[run.Cell] == nil {
				cells = append(cells, run.Cell)
			}
			runs[run.Cell] = append(runs[run.Cell], run)
		}
		for _, cell := range cells {
			if tails[cell] == nil {
				tails[cell] = quote(struct {
					Ports   string `json:"ports"`
					Partial bool   `json:"partial,omitempty"`
					Reason  string `json:"reason,omitempty"`
				}{cell.Ports.String(), cell.Partial, cell.Reason})[1:]
			}
			fmt.Fprintf(w, `%s{"from":%s,"to":[`, separator, names[starts[from]+1:starts[from+1]])
			for i, run := range runs[cell] {
				w.Write(names[starts[run.First]+1-min(i, 1) : starts[run.End]])
			}
			w.WriteString("],")
			w.Write(tails[cell])
			separator = ",\n    "
		}
	}
	w.WriteString("\n  ]")
}

// WriteJSON writes the groups and the open connections.
func (m *Matrix) WriteJSON(to io.Writer) error {
	w, separator := bufio.NewWriterSize(to, 64<<10), "\n    "
	w.WriteString("{\n  \"groups\": [")
	for _, i := range m.shown() {
		w.WriteString(separator)
		w.Write(quote(m.Groups[i]))
		separator = ",\n    "
	}
	w.WriteString("\n  ],\n  \"connections\": ")
	m.writeConnections(w)
	w.WriteString("\n}\n")
	return w.Flush()
}

// WriteJSON writes the closed and the opened connections.
func (d *Diff) WriteJSON(to io.Writer) error {
	w := bufio.NewWriterSize(to, 64<<10)
	w.WriteString("{\n  \"closed\": ")
	d.Closed.writeConnections(w)
	w.WriteString(",\n  \"opened\": ")
	d.Opened.writeConnections(w)
	w.WriteString("\n}\n")
	return w.Flush()
}
