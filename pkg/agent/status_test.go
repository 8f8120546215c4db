package agent

import (
	"net/netip"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/agent/conntrack"
	"picket.dev/picket/pkg/agent/nodereport"
	"picket.dev/picket/pkg/cniapi"
)

// A node that has died keeps its claims, and those outrank any pod's status.
func TestAClaimStaysWhileAnotherNodesPodMayHaveTheAddress(t *testing.T) {
	addrs := []netip.Addr{netip.MustParseAddr("10.0.1.9")}
	rival := []compiler.Ownership{{Addr: addrs[0], Pod: "rival"}}
	for name, test := range map[string]struct {
		handover compiler.Result
		claims   int
	}{
		"no rival":               {compiler.Result{}, 0},
		"a rival lost it":        {compiler.Result{Withdrawn: rival}, 1},
		"a rival has taken over": {compiler.Result{Published: rival}, 1},
	} {
		web := &pod{addressesSince: time.Now().Add(-2 * claimLinger), podFacts: podFacts{uid: "web", addresses: addrs, networked: true}}
		i := &podInterface{pod: web, primary: true}
		i.IPs = addrs
		a := &Agent{
			pods: map[types.NamespacedName]*pod{{}: web}, purger: conntrack.NewPurger(), reporter: nodereport.New("node", nil, nil, nil),
			interfaces: map[cniapi.Interface]*podInterface{{}: i}, owners: map[netip.Addr]*podInterface{addrs[0]: i},
		}
		a.followHandovers(compiler.Result{Published: []compiler.Ownership{{Addr: addrs[0], Pod: i.podID()}}})
		a.followHandovers(test.handover)
		if claims := a.claims(); len(claims) != test.claims {
			t.Errorf("%s: the claims are %v", name, claims)
		}
	}
}
