package stream

import (
	"encoding/json"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/lru"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
)

const (
	// Records are listed by name, so what one namespace has in common with the
	// next recurs soon.
	sharedParts   = 1024
	maxSharedSize = 2048
)

// Slimmer shrinks records as they arrive. A node keeps every policy of the
// cluster, and most repeat the selectors, ports and rules of others.
type Slimmer struct{ recent *lru.Cache }

// NewSlimmer returns a Slimmer that has seen nothing.
func NewSlimmer() *Slimmer { return &Slimmer{lru.New(sharedParts)} }

// Slim drops what no agent reads, and makes a record share its parts with equal
// ones of others. It must not be changed afterwards.
func (s *Slimmer) Slim(record *v1alpha1.PolicyRecord) {
	record.TypeMeta, record.ManagedFields = metav1.TypeMeta{}, nil
	spec := &record.Spec
	spec.Summary, spec.Observed = "", nil
	for i := range spec.Endpoints {
		share(s, &spec.Endpoints[i].Ports)
	}
	if spec.Policy == nil {
		return
	}
	s.shareSelectors(&spec.Policy.Subject)
	for _, list := range []**v1alpha1.RuleList{&spec.Policy.Ingress, &spec.Policy.Egress} {
		if *list == nil || share(s, list) {
			continue
		}
		for i := range (*list).Rules {
			rule := &(*list).Rules[i]
			share(s, &rule.Ports)
			for j := range rule.Pods {
				s.shareSelectors(&rule.Pods[j].PodSelection)
			}
		}
	}
}

func (s *Slimmer) shareSelectors(selection *v1alpha1.PodSelection) {
	share(s, &selection.NamespaceSelector)
	share(s, &selection.PodSelector)
}

// share replaces a part with an equal one that came lately, if there was one.
func share[T any](s *Slimmer, part *T) bool {
	type key struct {
		_    [0]*T // parts of different types can be spelled alike
		text string
	}
	text, err := json.Marshal(*part)
	if err != nil || len(text) > maxSharedSize {
		return false
	}
	earlier, found := s.recent.Get(key{text: string(text)})
	if found {
		*part = earlier.(T)
	} else {
		s.recent.Add(key{text: string(text)}, *part)
	}
	return found
}
