package compiler

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"picket.dev/picket/pkg/agent/table"
)

// Long step functions are read through a guide. The numbers here crowd into a
// few of its buckets, fill all, or leave most empty.
func TestLongListsOfPortsAndBlocksAreExact(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for _, count := range []int{7, 8, 9, 60, 500} {
		for _, spread := range []int{2 * count, 60000} {
			listed, far := map[int]bool{}, []int{65534}[:random.IntN(2)]
			for len(listed) < count {
				listed[1000+random.IntN(spread)] = true
			}
			for _, number := range far {
				listed[number] = true
			}
			peer := func(number int) string { return fmt.Sprintf("100.64.%d.%d", number>>8, number&255) }
			var ports, blocks []string
			probes := []int{1, 65535}
			for number := range listed {
				ports = append(ports, fmt.Sprintf("{protocol: TCP, first: %d, last: %[1]d}", number))
				blocks = append(blocks, "{cidr: "+peer(number)+"/32}")
				probes = append(probes, number-1, number, number+1)
			}
			n := newKernelNode(t, Options{})
			n.policy("shop/ports", ingress("action: Accept, allPeers: true, ports: ["+strings.Join(ports, ",")+"]"))
			n.policy("vault/blocks", ingress("action: Accept, allPorts: true, blocks: ["+strings.Join(blocks, ",")+"]"))
			n.commit()
			view := n.image.View()
			anyRow, rows := view.Rows()
			profile := view.Pod(netip.MustParseAddr("10.0.1.2")).Enforced[table.Ingress]
			for _, number := range probes {
				n.expect(listed[number], fmt.Sprint("192.0.2.1 10.0.1.1 ", number), peer(number)+" 10.0.1.2")
				if tables := n.image.PortTables(anyRow, rows, profile, table.Pod{}, netip.MustParseAddr(peer(number))); (tables[2] != 0) != listed[number] {
					t.Errorf("the tools and the programs differ on %s", peer(number))
				}
			}
			n.denies("192.0.2.1 10.0.1.1 0", "2001:db8::1 10.0.1.2", "255.255.255.254 10.0.1.2")
		}
	}
}
