package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"text/tabwriter"
	"time"
)

// figure is one of Picket's results, beside a baseline's from the same run.
type figure struct {
	Name  string  `json:"name"`
	Unit  string  `json:"unit"`
	Value float64 `json:"value"`
	// Baseline names what Other was measured on. It may be empty.
	Baseline string  `json:"baseline,omitempty"`
	Other    float64 `json:"other,omitempty"`
	// Charted figures are those where less is better and the baseline is a rival.
	Charted bool `json:"charted,omitempty"`
}

func (f figure) against(baseline string, value float64) figure {
	f.Baseline, f.Other = baseline, value
	return f
}

func (f figure) charted() figure {
	f.Charted = true
	return f
}

// pair gives each figure the baseline's of the same name and unit.
func pair(figures []figure, baseline string, others []figure) []figure {
	for i, f := range figures {
		if at := slices.IndexFunc(others, func(o figure) bool { return o.Name == f.Name && o.Unit == f.Unit }); at >= 0 {
			figures[i] = f.against(baseline, others[at].Value)
		}
	}
	return figures
}

func prefixed(prefix string, figures []figure) []figure {
	for i := range figures {
		figures[i].Name = prefix + ": " + figures[i].Name
	}
	return figures
}

func measured(name, unit string, value float64) figure {
	return figure{Name: name, Unit: unit, Value: value}
}

func inMillis(name string, d time.Duration) figure { return measured(name, "ms", millis(d)) }
func inMiB(name string, bytes uint64) figure       { return measured(name, "MiB", float64(bytes)/(1<<20)) }

func millis(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// percentile returns the sample that a share of them do not exceed.
func percentile[T time.Duration | float64](samples []T, share float64) T {
	sorted := slices.Sorted(slices.Values(samples))
	return sorted[max(0, int(math.Ceil(share*float64(len(sorted))))-1)]
}

func median[T time.Duration | float64](samples []T) T { return percentile(samples, 0.5) }

// round keeps three digits, or all that come before the point.
func round(value float64) string {
	if math.Abs(value) >= 100 {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}

func printFigures(output io.Writer, figures []figure) {
	table := tabwriter.NewWriter(output, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\tPicket\tBaseline\t\tBaseline ÷ Picket")
	for _, f := range figures {
		other, ratio := "", ""
		if f.Baseline != "" {
			other = round(f.Other) + " " + f.Unit
		}
		if f.Value > 0 && f.Other > 0 {
			ratio = round(f.Other / f.Value)
		}
		fmt.Fprintf(table, "%s\t%s %s\t%s\t%s\t%s\n", f.Name, round(f.Value), f.Unit, other, f.Baseline, ratio)
	}
	table.Flush()
}

// save writes a row's figures, and redraws the chart from all rows in the folder.
func save(folder, name string, figures []figure) error {
	data, err := json.MarshalIndent(figures, "", "  ")
	if err != nil {
		return err
	}
	if err := writeFile(folder, name+".json", data); err != nil {
		return err
	}
	var all []figure
	for _, r := range rows {
		path := filepath.Join(folder, r.name+".json")
		data, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		var saved []figure
		if err := json.Unmarshal(data, &saved); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		all = append(all, saved...)
	}
	return writeFile(folder, "chart.svg", chart(all))
}

func writeFile(folder, name string, data []byte) error {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(folder, name), data, 0o644)
}
