package hostnet

import (
	"fmt"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"

	"picket.dev/picket/pkg/bridgefilter"
)

// Gap is a way for pods' traffic to pass the verdict by.
type Gap struct {
	// Reason is a word in CamelCase, for a condition.
	Reason  string
	Message string
}

// skippers maps an interface to the datapath that it gives away.
var skippers = map[string]string{"cilium_host": "Cilium", "bpfin.cali": "Calico's eBPF mode"}

// Survey has the bridges of some veths filtered, and returns the gaps that remain.
func Survey(veths map[int]bool) ([]Gap, error) {
	links, err := netlinksafe.LinkList()
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	masters := map[int]bool{}
	for _, link := range links {
		if veths[link.Attrs().Index] {
			masters[link.Attrs().MasterIndex] = true
		}
	}
	var gaps []Gap
	skipped := func(datapath string, link netlink.Link) {
		gaps = append(gaps, Gap{"NetfilterSkipped", fmt.Sprintf("%s (interface %s) forwards pods' packets without netfilter", datapath, link.Attrs().Name)})
	}
	for _, link := range links {
		switch datapath := skippers[link.Attrs().Name]; {
		case datapath != "":
			skipped(datapath, link)
		case !masters[link.Attrs().Index]:
		case link.Type() == "openvswitch":
			skipped("Open vSwitch", link)
		case link.Type() == "bridge":
			if err := bridgefilter.Enable(link); err != nil {
				gaps = append(gaps, Gap{"BridgeNotFiltered", err.Error()})
			}
		}
	}
	return gaps, nil
}
