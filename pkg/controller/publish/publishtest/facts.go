// Package publishtest compares sets of records by what they tell an agent.
package publishtest

import (
	"encoding/json"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

// Diff returns an error that lists the facts in only one of two sets of
// records. How pods are split into batches, and who wrote when, play no part.
func Diff(got, want []*v1alpha1.PolicyRecord) error {
	have, wanted := facts(got), facts(want)
	if have.Equal(wanted) {
		return nil
	}
	return fmt.Errorf("the records lack:\n  %s\nand should not have:\n  %s",
		strings.Join(sets.List(wanted.Difference(have)), "\n  "), strings.Join(sets.List(have.Difference(wanted)), "\n  "))
}

func facts(records []*v1alpha1.PolicyRecord) sets.Set[string] {
	lines := sets.New[string]()
	add := func(line string) {
		for lines.Has(line) {
			line += " again"
		}
		lines.Insert(line)
	}
	for _, record := range records {
		switch spec := record.Spec; spec.Type {
		case v1alpha1.RecordPolicy:
			policy, _ := json.Marshal(spec.Policy) // plain data
			add(fmt.Sprintf("%s %s", record.Name, policy))
		case v1alpha1.RecordNamespace:
			add(fmt.Sprint(record.Name, spec.NamespaceLabels))
		case v1alpha1.RecordEndpoints:
			for _, group := range spec.Endpoints {
				for _, pod := range group.Pods {
					add(fmt.Sprint(spec.Namespace, pod, group.Sets, group.Ports))
				}
			}
		}
	}
	return lines
}
