package workload

import (
	"reflect"
	"testing"
)

func TestStandardSizes(t *testing.T) {
	for shape, policies := range map[Shape]int{Tenants: 1000, Wide: 50, Huge: 505, Unique: 1500, Unindexed: 1100, Blocks: 1100} {
		c := New(shape, Standard, 1)
		addresses := map[string]bool{}
		for _, pod := range c.Pods {
			addresses[pod.Status.PodIP] = true
		}
		if len(c.Pods) != 5022 || len(addresses) != 5022 || len(c.Policies) != policies {
			t.Errorf("%s has %d pods at %d addresses and %d policies, want 5022 and %d", shape, len(c.Pods), len(addresses), len(c.Policies), policies)
		}
	}
}

func TestSeedDecidesTheObjects(t *testing.T) {
	generate := func(seed uint64) any {
		return New(Blocks, Size{Namespaces: 2, Apps: 2, Replicas: 2, Nodes: 3}, seed).Objects()
	}
	if first := generate(1); !reflect.DeepEqual(first, generate(1)) || reflect.DeepEqual(first, generate(2)) {
		t.Error("clusters must be equal exactly when their seeds are")
	}
}
