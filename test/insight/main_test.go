// Package insight checks flow records, dumps and the plugin's answers against
// real packets.
package insight

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"picket.dev/picket/pkg/flowlog"
	"picket.dev/picket/test/lab"
	"picket.dev/picket/test/stage"
)

var shared = stage.Stage{Options: lab.Options{Nodes: []lab.NodeOptions{{}, {Bridged: true}}, Picket: true}}

func TestMain(m *testing.M) { shared.Main(m) }

// journal reads the records that the agents have written since it was opened.
type journal struct {
	*stage.Scene
	from   []int
	opened time.Time
}

func openJournal(s *stage.Scene) *journal {
	j := &journal{Scene: s, opened: time.Now()}
	for _, node := range s.Lab.Nodes {
		j.from = append(j.from, len(node.Agent.Log()))
	}
	return j
}

func (j *journal) records() (records []flowlog.Record) {
	for i, node := range j.Lab.Nodes {
		for line := range strings.Lines(node.Agent.Log()[j.from[i]:]) {
			if record, ok := flowlog.Parse([]byte(line)); ok {
				records = append(records, record)
			}
		}
	}
	return records
}

// summary is a record without what varies between runs and families.
func summary(r flowlog.Record) string {
	text := fmt.Sprintf("%s %s %s %s > %s %s: %s", r.Node, r.Outcome(), r.Direction, r.Source, r.Destination, r.Port(), r.Why(r.Direction))
	if r.Audit != nil {
		text += "; audit: " + r.Audit.Why(r.Direction)
	}
	return text
}

func (j *journal) summaries() map[string]bool {
	found := map[string]bool{}
	for _, record := range j.records() {
		if record.Flow != nil && !record.Time.Before(j.opened) && record.Destination.Namespace != "sentinel" && !record.Destination.IP.IsMulticast() {
			found[summary(record)] = true
		}
	}
	return found
}

// expect sends packets until these summaries are there, since an earlier test may
// have spent this second's allowance. It then demands that there are no others.
func (j *journal) expect(send func(), want ...string) {
	j.Helper()
	var found map[string]bool
	j.Must(lab.Eventually(j.Context(), func(context.Context) error {
		send()
		found = j.summaries()
		for _, text := range want {
			if !found[text] {
				return fmt.Errorf("no record %q among\n%s", text, stage.Dump(found))
			}
			delete(found, text)
		}
		return nil
	}))
	if len(found) > 0 {
		j.Fatalf("records that should not be there:\n%s", stage.Dump(found))
	}
}
