package agent

import (
	"testing"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
)

func TestExemptions(t *testing.T) {
	gateway := &pod{podFacts: podFacts{name: types.NamespacedName{Namespace: "vpn", Name: "gateway"}, labels: labels.Set{"app": "gateway"}}}
	for text, want := range map[string]bool{"vpn": true, "vpn:app=gateway": true, "vpn:app in (a, gateway),!x": true, "vpn:app=other": false, "shop:app=gateway": false} {
		if exemption, err := ParseExemption(text); err != nil || exemption.covers(gateway) != want {
			t.Errorf("%q: error %v, want to cover: %v", text, err, want)
		}
	}
	for _, text := range []string{"", ":app=gateway", "app=gateway", "*", "vpn:=="} {
		if _, err := ParseExemption(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}
