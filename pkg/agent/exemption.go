package agent

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
)

// Exemption selects pods that forward by design, and so may send from any
// address. It always names a namespace: a tenant can set any label.
type Exemption struct {
	namespace string
	selector  labels.Selector
}

// ParseExemption reads NAMESPACE or NAMESPACE:SELECTOR.
func ParseExemption(text string) (Exemption, error) {
	namespace, rest, _ := strings.Cut(text, ":")
	if len(validation.IsDNS1123Label(namespace)) > 0 {
		return Exemption{}, fmt.Errorf("%q is not a namespace's name: write NAMESPACE or NAMESPACE:SELECTOR", namespace)
	}
	selector, err := labels.Parse(rest)
	return Exemption{namespace, selector}, err
}

func (e Exemption) covers(p *pod) bool {
	return p.name.Namespace == e.namespace && e.selector.Matches(p.labels)
}
