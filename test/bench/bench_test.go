package main

import (
	"encoding/xml"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"picket.dev/picket/test/lab"
)

const tiny = "--namespaces=2 --apps=2 --replicas=2 --nodes=2 --samples=1 --replaced=4 --local-pods=3 --duration=200ms " +
	"--agents=3 --large-nodes=5 --rounds=1 --peers=10 --many-peers=200 --many-rules=50"

// TestSmoke runs rows at a tiny size. It asserts counts, and never times.
func TestSmoke(t *testing.T) {
	type bounds struct {
		name, unit  string
		least, most float64
	}
	for rows, wanted := range map[string][]bounds{
		"tenants": {
			{"tenants: new pod", "writes", 1, 1},
			{"tenants: new pod, sent to each node", "kB", 0.1, 4},
			{"tenants: monitoring pod replaced", "writes", 1, 2},
			{"tenants: namespace relabelled", "writes", 1, 5},
			{"tenants: 4 pods replaced", "writes", 1, 8},
		},
		"wire cni throughput": nil, // each fails unless its packets meet the right verdict
		"packet":              nil,
	} {
		t.Run(rows, func(t *testing.T) {
			t.Parallel()
			s, chosen, err := parse(strings.Fields(tiny+" "+rows), io.Discard)
			lab.Must(t, err)
			figures, err := (&bench{settings: s, progress: t.Output()}).run(t.Context(), chosen, t.Output())
			lab.SkipIfNotRoot(t, err)
			lab.Must(t, err)
			for _, want := range wanted {
				at := slices.IndexFunc(figures, func(f figure) bool { return f.Name == want.name && f.Unit == want.unit })
				if at < 0 || figures[at].Value < want.least || figures[at].Value > want.most {
					t.Errorf("%s: want %v to %v %s", want.name, want.least, want.most, want.unit)
				}
			}
		})
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	for args, want := range map[string]string{
		"packets":               `no row "packets"`,
		"--samples=0":           "--samples must be at least 1",
		"--local-pods=300":      "--local-pods must be at most",
		"--peer-agent=command":  "want NAME=COMMAND",
		"--peer-controller=a=b": "go together",
		"--peer-controller=a=b --peer-resource=things": "RESOURCE.VERSION.GROUP",
	} {
		if _, _, err := parse(strings.Fields(args), io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}

func TestChartHoldsEverySavedRow(t *testing.T) {
	folder := t.TempDir()
	lab.Must(t, save(folder, "wire", []figure{measured("edit", "ms", 10).against("<a & b>", 1400).charted()}))
	lab.Must(t, save(folder, "packet", []figure{measured("packet", "ns", 150).against("tc", 450).charted(), measured("aside", "ns", 1)}))
	data, err := os.ReadFile(filepath.Join(folder, "chart.svg"))
	lab.Must(t, err)
	var svg struct {
		Text []string `xml:"text"`
	}
	lab.Must(t, xml.Unmarshal(data, &svg))
	want := []string{"edit", "10 ms, Picket", "1400 ms, <a & b>", "140×", "packet", "150 ns, Picket", "450 ns, tc", "3×"}
	if got := svg.Text[2:]; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
