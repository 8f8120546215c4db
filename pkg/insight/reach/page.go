package reach

import (
	"crypto/sha256"
	_ "embed" // the page
	"encoding/base64"
	"fmt"
	"html/template"
	"io"

	"picket.dev/picket/pkg/agent/table"
	"picket.dev/picket/pkg/insight/model"
)

var (
	//go:embed page/page.html
	pageHTML string
	//go:embed page/page.css
	pageCSS string
	//go:embed page/page.js
	pageJS string
)

// pageData is what the page's script shows. Everything that repeats is an index
// into a list, and members are steps, so that it grows as the policies do.
type pageData struct {
	// Groups is null for those that are not shown.
	Groups []*Group `json:"groups"`
	Scope  string   `json:"scope"`
	// Rows has, for each run, its first group, its end and its entry of Texts.
	Rows  [][][3]int `json:"rows"`
	Lines []pageLine `json:"lines"`
	// Steps has, for each step, its start and its entry of Outcomes.
	Steps [][][2]int `json:"steps"`
	// Outcomes has, for each ruling, the entries of Texts for its verdict, ports and ground.
	Outcomes [][][3]int `json:"outcomes"`
	Texts    []string   `json:"texts"`

	texts    map[string]int
	steps    map[*step]int
	outcomes map[*model.Outcome]int
}

type pageLine struct {
	Starts []int `json:"starts"`
	// Members has, by table.Direction, each member's entry of Steps.
	Members [][2]int `json:"members"`
}

// intern returns the index of a key's entry, and adds that the first time.
func intern[K comparable, V any](indexes map[K]int, list *[]V, key K, entry func() V) int {
	index, ok := indexes[key]
	if !ok {
		*list = append(*list, entry())
		index = len(*list) - 1
		indexes[key] = index
	}
	return index
}

func (p *pageData) text(text string) int {
	return intern(p.texts, &p.Texts, text, func() string { return text })
}

func (p *pageData) addSteps(steps []step, direction table.Direction) int {
	return intern(p.steps, &p.Steps, &steps[0], func() (entries [][2]int) {
		for _, s := range steps {
			entries = append(entries, [2]int{s.start, intern(p.outcomes, &p.Outcomes, s.outcome, func() (rulings [][3]int) {
				for _, ruling := range s.outcome.Rulings {
					decision := s.outcome.Decision(ruling)
					rulings = append(rulings, [3]int{p.text(string(decision.Verdict)), p.text(ruling.Ports.String()), p.text(decision.Why(direction.String()))})
				}
				return rulings
			})})
		}
		return entries
	})
}

// WriteHTML writes a page that needs no other file and no network.
func (m *Matrix) WriteHTML(w io.Writer) error {
	p := &pageData{
		Groups: make([]*Group, len(m.Groups)), Scope: m.survey.options.Namespace, Rows: make([][][3]int, len(m.Rows)),
		texts: map[string]int{}, steps: map[*step]int{}, outcomes: map[*model.Outcome]int{},
	}
	for _, i := range m.shown() {
		p.Groups[i] = &m.Groups[i]
	}
	words := portWords{}
	for from, row := range m.Rows {
		for _, run := range row {
			p.Rows[from] = append(p.Rows[from], [3]int{run.First, run.End, p.text(words.of(run.Cell))})
		}
	}
	for _, s := range m.sweeps {
		line := pageLine{s.starts, make([][2]int, len(s.members))}
		for i, member := range s.members {
			for _, direction := range directions {
				if p.Groups[member.group] != nil {
					line.Members[i][direction] = p.addSteps(s.stepsOf(i, direction), direction)
				}
			}
		}
		p.Lines = append(p.Lines, line)
	}

	hash := func(text string) string {
		sum := sha256.Sum256([]byte(text))
		return base64.StdEncoding.EncodeToString(sum[:])
	}
	return template.Must(template.New("page").Parse(pageHTML)).Execute(w, map[string]any{
		// Should a name ever get past the escaping, it can still run and load nothing.
		"Policy": fmt.Sprintf("default-src 'none'; script-src 'sha256-%s'; style-src 'sha256-%s'", hash(pageJS), hash(pageCSS)),
		"Style":  template.CSS(pageCSS), "Script": template.JS(pageJS), "Data": p,
	})
}
