package hostnet_test

import (
	"slices"
	"testing"

	"picket.dev/picket/pkg/agent/hostnet"
	"picket.dev/picket/test/lab"
)

func TestInspectReadsThePodsAddresses(t *testing.T) {
	node := lab.New(t, lab.Options{NoControlPlane: true, Nodes: []lab.NodeOptions{{NoPicketCNI: true}}}).Nodes[0]
	pod := node.MustStartPod(t, lab.PodSpec{Name: "a"})
	link, err := pod.Sandbox().HostLink()
	lab.Must(t, err)
	var found hostnet.Found
	lab.Must(t, node.Do(func() (err error) {
		found, err = hostnet.Inspect(link.Attrs().Index)
		return err
	}))
	for _, family := range lab.Families {
		if !slices.Contains(found.Addresses, pod.Addr(family)) {
			t.Errorf("%v lacks %s", found.Addresses, pod.Addr(family))
		}
	}
}
