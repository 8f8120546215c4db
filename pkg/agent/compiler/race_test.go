package compiler

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"picket.dev/picket/pkg/agent/datapath"
)

// A commit is several stores to memory that packets are reading.
func TestNoGlitchDuringACommit(t *testing.T) {
	// The friend is in one of two sets by turns, among enough others to make a commit last.
	peers := func(n *node, turn int) {
		pods := []string{fmt.Sprint("friend=10.0.2.1,set-", turn%2), fmt.Sprint("foe=10.0.2.2,set-", 2+turn%2)}
		for pod := range 30 {
			pods = append(pods, fmt.Sprintf("pod-%d=%s,set-%d,own-%[1]d", pod, addressOf(pod), turn%2))
		}
		n.batch("shop.0", pods...)
	}
	admit := func(set int) string {
		return fmt.Sprintf("action: Accept, allPorts: true, pods: [{podSelector: {}, set: set-%d}]", set)
	}
	// The extra rules move everything else in the image.
	rules := func(n *node, turn int, admitted ...string) {
		n.policy("shop/policy", ingress(append(slices.Repeat([]string{acceptHTTP}, turn%2), admitted...)...))
	}
	for name, test := range map[string]struct {
		turns  int
		change func(*node, int)
	}{
		"peers": {2000, peers},
		"rules": {2000, func(n *node, turn int) { rules(n, turn, admit(0)) }},
		"rules and peers": {200, func(n *node, turn int) {
			peers(n, turn)
			rules(n, turn, admit(turn%2))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			n := newKernelNode(t, Options{})
			peers(n, 0)
			rules(n, 0, admit(0), admit(1))
			n.commit()

			var done atomic.Bool
			var traffic errgroup.Group
			traffic.Go(func() error {
				defer done.Store(true)
				web, friend, foe := netip.MustParseAddr("10.0.1.1"), netip.MustParseAddr("10.0.2.1"), netip.MustParseAddr("10.0.2.2")
				for !done.Load() {
					for _, client := range []netip.Addr{friend, foe} {
						verdict, err := n.kernel.Judge(datapath.Connection{Client: client, Server: web})
						if err != nil || verdict.Allowed() != (client == friend) {
							return errors.Join(err, fmt.Errorf("%s got %+v", client, verdict))
						}
					}
				}
				return nil
			})
			defer func() {
				done.Store(true)
				n.must(traffic.Wait())
			}()
			for turn := 1; turn <= test.turns && !done.Load(); turn++ {
				test.change(n, turn)
				n.commit()
			}
		})
	}
}
