package translate

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/lru"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/digest"
)

// SetOf returns the ID of the peer set of a normalised selection, or nothing
// for one that takes whole namespaces.
func SetOf(selection v1alpha1.PodSelection) v1alpha1.SetID {
	if selection.PodSelector == nil {
		return ""
	}
	return digest.Set(selection.Namespace + "|" + spell(selection.NamespaceSelector) + "|" + spell(selection.PodSelector))
}

// spell writes a valid selector with separators that no key or value can hold.
// Stored IDs depend on it, so it does not borrow a library's format.
func spell(selector *metav1.LabelSelector) string {
	if selector == nil {
		return ""
	}
	var text strings.Builder
	for _, key := range slices.Sorted(maps.Keys(selector.MatchLabels)) {
		text.WriteString(key + "=" + selector.MatchLabels[key] + ";")
	}
	for _, requirement := range selector.MatchExpressions {
		text.WriteString(requirement.Key + " " + string(requirement.Operator) + " " + strings.Join(requirement.Values, ",") + ";")
	}
	return text.String()
}

func addPods(rule *v1alpha1.Rule, namespace string, namespaces, pods *metav1.LabelSelector) error {
	selection, err := selectPods(namespace, namespaces, pods)
	if err == nil {
		rule.Pods = append(rule.Pods, v1alpha1.PodPeer{PodSelection: selection, Set: SetOf(selection)})
	}
	return err
}

// selectPods normalises a selection. It looks in namespace only if there is no
// namespace selector.
func selectPods(namespace string, namespaces, pods *metav1.LabelSelector) (selection v1alpha1.PodSelection, err error) {
	if selection.PodSelector, err = normalise(pods); err != nil {
		return selection, err
	}
	if namespaces == nil {
		selection.Namespace = namespace
		return selection, nil
	}
	scope, err := normalise(namespaces)
	if scope != nil && len(scope.MatchLabels) == 1 && len(scope.MatchExpressions) == 0 {
		selection.Namespace = scope.MatchLabels[corev1.LabelMetadataName]
	}
	if selection.Namespace == "" {
		selection.NamespaceSelector = scope
	}
	return selection, err
}

// recent interns normalised selectors. A cluster repeats a few of them in every
// namespace, and each costs a map and a validation by regular expressions.
var recent = lru.New(4096)

// normalise gives the spellings of a selector one form, so that they share a
// peer set. That of the empty selector is nil. The result must not be changed.
func normalise(selector *metav1.LabelSelector) (*metav1.LabelSelector, error) {
	if selector == nil || len(selector.MatchLabels)+len(selector.MatchExpressions) == 0 {
		return nil, nil
	}
	key, _ := selector.Marshal() // plain data, and in a fixed order
	if normal, known := recent.Get(string(key)); known {
		return normal.(*metav1.LabelSelector), nil
	}
	if _, err := metav1.LabelSelectorAsSelector(selector); err != nil {
		return nil, err
	}
	normal := &metav1.LabelSelector{}
	if len(selector.MatchLabels) > 0 {
		normal.MatchLabels = maps.Clone(selector.MatchLabels)
	}
	requirements := slices.Clone(selector.MatchExpressions)
	for i := range requirements {
		requirements[i].Values = slices.Compact(slices.Sorted(slices.Values(requirements[i].Values)))
	}
	slices.SortFunc(requirements, compareRequirements)
	for i, requirement := range requirements {
		if i > 0 && compareRequirements(requirement, requirements[i-1]) == 0 {
			continue
		}
		if requirement.Operator == metav1.LabelSelectorOpIn && len(requirement.Values) == 1 {
			if value, taken := normal.MatchLabels[requirement.Key]; !taken || value == requirement.Values[0] {
				if normal.MatchLabels == nil {
					normal.MatchLabels = map[string]string{}
				}
				normal.MatchLabels[requirement.Key] = requirement.Values[0]
				continue
			}
		}
		normal.MatchExpressions = append(normal.MatchExpressions, requirement)
	}
	recent.Add(string(key), normal)
	return normal, nil
}

func compareRequirements(a, b metav1.LabelSelectorRequirement) int {
	return cmp.Or(cmp.Compare(a.Key, b.Key), cmp.Compare(a.Operator, b.Operator), slices.Compare(a.Values, b.Values))
}
