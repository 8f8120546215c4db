package compiler

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"testing"
)

func addressOf(pod int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(1 + pod>>16), byte(pod >> 8), byte(pod)})
}

func TestAChangeCostsWhatItTouches(t *testing.T) {
	n := newNode(t, heap{}, Options{})
	n.policy("shop/friends", ingress(acceptFriend))
	n.batch("shop.0", "one=10.0.2.1,friend")
	n.commit()
	for _, change := range []struct {
		name     string
		make     func()
		switches bool
		words    int
	}{
		{"a peer like another", func() { n.batch("shop.0", "one=10.0.2.1,friend", "two=10.0.2.2,friend") }, false, 0},
		{"a peer of a known class", func() { n.batch("vault.0", "three=10.0.2.3,friend") }, false, 2},
		{"a peer's departure", func() { n.remove("vault.0") }, false, 0},
		{"the same policy again", func() { n.policy("shop/friends", ingress(acceptFriend)) }, false, 0},
		{"a policy of other nodes' pods", func() { n.policy("elsewhere/http", ingress(acceptHTTP)) }, false, 0},
		{"a local pod like another", func() { n.SetLocal("twin", localPod("shop", "twin", "10.0.1.3")) }, false, 2},
		{"a policy of a local pod", func() { n.policy("vault/http", ingress(acceptHTTP)) }, true, 1000},
	} {
		before := n.Stats()
		change.make()
		result, after := n.commit(), n.Stats()
		if words := (after.UsedBytes - before.UsedBytes) / 8; result.Rebuilt || result.Switched != change.switches || words > change.words ||
			(after.Generation != before.Generation) != change.switches {
			t.Errorf("%s took %d words: %+v", change.name, words, result)
		}
	}
}

func TestTheImageGrowsWithTheCluster(t *testing.T) {
	const pods = 20000
	n := newKernelNode(t, Options{})
	n.policy("shop/friends", ingress(acceptFriend))
	admitted := func(pod int) {
		n.expect(pod%2 == 0, addressOf(pod).String()+" 10.0.1.1")
	}
	rebuilds := 0
	for pod := 0; pod < pods && !t.Failed(); pod++ {
		n.batch(fmt.Sprint("shop.", pod), fmt.Sprintf("pod-%d=%s,%s,app-%d", pod, addressOf(pod), []string{"friend", "foe"}[pod%2], pod/10))
		if n.commit().Rebuilt {
			rebuilds++
		}
		admitted(pod)
		admitted(pod / 3)
	}
	if stats := n.Stats(); rebuilds == 0 || rebuilds > 20 || stats.Addresses != pods+2 || stats.Bytes > 200*pods {
		t.Errorf("%d rebuilds led to %+v", rebuilds, stats)
	}
}

type failing struct {
	Memory
	err error
}

func (f *failing) Replace(words int, fill func([]uint64)) error {
	if f.err != nil {
		return f.err
	}
	return f.Memory.Replace(words, fill)
}

func TestAFailedCommitChangesNothingAndIsTriedAgain(t *testing.T) {
	n := newKernelNode(t, Options{})
	memory := &failing{n.memory, errors.New("out of memory")}
	n.policy("shop/policy", ingress(acceptHTTP))
	n.commit()

	n.memory = memory
	n.policy("shop/policy", ingress(acceptFriend))
	n.batch("shop.0", "one=10.0.2.1,friend")
	for range 2 {
		if _, err := n.Commit(); !errors.Is(err, memory.err) {
			t.Fatalf("got the error %v", err)
		}
		n.allows("192.0.2.1 10.0.1.1")
		n.denies("10.0.2.1 10.0.1.1 81")
	}
	memory.err = nil
	n.commit()
	n.denies("192.0.2.1 10.0.1.1")
	n.allows("10.0.2.1 10.0.1.1 81")
}

// remembered counts what the compiler keeps by name or address.
func (c *Compiler) remembered() int {
	count := len(c.policies) + len(c.policiesIn) + len(c.locals) + len(c.localsAt) + len(c.shunning) +
		len(c.namespaces) + len(c.namespaceRecords) + len(c.batches) + len(c.claims) + len(c.neighbourhoods)
	for _, n := range c.namespaces {
		count += len(n.batches) + len(n.identities)
	}
	return count
}

func TestChurnLeavesNothingBehind(t *testing.T) {
	n := newNode(t, heap{}, Options{})
	n.policy("shop/friends", ingress(acceptFriend))
	job := 0
	churn := func(jobs int) (heapBytes uint64) {
		for end := job + jobs; job < end; job++ {
			name := fmt.Sprint("job-", job)
			local := localPod(name, name, addressOf(job).String())
			local.Device = 1 + job
			n.labels(name, "job="+name)
			n.policy(name+"/own", ingress(acceptFriend))
			n.SetLocal(name, local)
			n.commit()
			n.batch(name+".0", fmt.Sprintf("%s=%s,friend,%[1]s", name, addressOf(job)))
			n.commit()
			n.DeleteLocal(name)
			n.remove(name + ".0")
			n.remove(name + "/own")
			n.remove("ns." + name)
			n.commit()
		}
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return stats.HeapAlloc
	}
	early, remembered, image := churn(500), n.remembered(), n.Stats().Bytes
	if late := churn(10000); late > early+300_000 || n.remembered() != remembered || n.Stats().Bytes > 2*image {
		t.Errorf("the heap went from %d to %d bytes, entries from %d to %d, and the image from %d to %d bytes",
			early, late, remembered, n.remembered(), image, n.Stats().Bytes)
	}
}
