package selectorindex

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/labels"
)

func TestIndexesAgreeWithTryingEveryPair(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	forms := []string{"K=V", "K!=V", "K in (V,v0,v1)", "K notin (V)", "K", "!K"}
	var selectors Selectors[int]
	var labelled Labelled[int]
	allSelectors, allSets := map[int]labels.Selector{}, map[int]labels.Set{}
	for step := range 2000 {
		set, parts := labels.Set{}, []string{}
		for range random.IntN(4) {
			set[fmt.Sprint("k", random.IntN(4))] = fmt.Sprint("v", random.IntN(3))
		}
		for range random.IntN(3) {
			fill := strings.NewReplacer("K", fmt.Sprint("k", random.IntN(4)), "V", fmt.Sprint("v", random.IntN(3)))
			parts = append(parts, fill.Replace(forms[random.IntN(len(forms))]))
		}
		selector, err := labels.Parse(strings.Join(parts, ","))
		if err != nil {
			t.Fatal(err)
		}

		// The indexes grow past the size up to which they only scan.
		item := random.IntN(1 + step/20)
		if _, present := allSets[item]; present {
			selectors.Remove(item)
			labelled.Remove(item)
			delete(allSelectors, item)
			delete(allSets, item)
		} else {
			selectors.Add(item, selector)
			labelled.Add(item, set)
			allSelectors[item], allSets[item] = selector, set
		}

		var wantSelectors, wantSets []int
		for item := range 1 + step/20 {
			if other, present := allSelectors[item]; present && other.Matches(set) {
				wantSelectors = append(wantSelectors, item)
			}
			if other, present := allSets[item]; present && selector.Matches(other) {
				wantSets = append(wantSets, item)
			}
		}
		if got := slices.Sorted(selectors.Matching(set)); !slices.Equal(got, wantSelectors) {
			t.Fatalf("step %d: %v is matched by %v, want %v", step, set, got, wantSelectors)
		}
		if got := slices.Sorted(labelled.Matching(selector)); !slices.Equal(got, wantSets) {
			t.Fatalf("step %d: %v matches %v, want %v", step, selector, got, wantSets)
		}
	}
}
