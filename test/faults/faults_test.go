package faults

import (
	"context"
	"fmt"
	"syscall"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/digest"
	"picket.dev/picket/test/lab"
)

// A fault strikes, has the cluster edited at the worst moment, and ends.
type fault struct {
	name   string
	inject func(s scene, victims []*lab.Node, edit func())
	// stopsAgents means that no pod can start on a victim during the edit.
	stopsAgents    bool
	endsController bool
	restartsAPI    bool
}

var faults = []fault{
	{name: "selector edits", inject: func(_ scene, _ []*lab.Node, edit func()) { edit() }},
	{name: "kill -9 of the agent", stopsAgents: true, inject: func(s scene, victims []*lab.Node, edit func()) {
		s.withoutAgents(victims, syscall.SIGKILL, edit)
	}},
	{name: "SIGTERM of the agent", stopsAgents: true, inject: func(s scene, victims []*lab.Node, edit func()) {
		s.withoutAgents(victims, syscall.SIGTERM, edit)
	}},
	{name: "an agent with another program and layout", stopsAgents: true, inject: upgradeAndRollBack},
	{name: "kill -9 of the leader in mid-round", endsController: true, inject: killInMidRound},
	{name: "two leaders", endsController: true, inject: func(s scene, _ []*lab.Node, edit func()) {
		old := s.usurp()
		edit()
		s.expectExit(old)
	}},
	{name: "a frozen leader that wakes up deposed", endsController: true, inject: func(s scene, _ []*lab.Node, edit func()) {
		s.Must(s.Lab.Controller.Signal(syscall.SIGSTOP))
		old := s.usurp()
		edit()
		s.Settle()
		s.Must(old.Signal(syscall.SIGCONT))
		s.expectExit(old)
	}},
	{name: "deletion of every record", inject: func(s scene, _ []*lab.Node, edit func()) {
		s.deleteRecords()
		edit()
	}},
	{name: "deletion of every record, with no controller and an agent restart", stopsAgents: true, endsController: true,
		inject: func(s scene, victims []*lab.Node, edit func()) {
			s.Lab.Controller.Kill()
			s.deleteRecords()
			s.restartUnready(victims)
			edit()
			linger()
			s.start(s.Lab.Controller)
			s.awaitAgents(victims)
		}},
	{name: "deletion and re-creation of the CRDs", inject: func(s scene, _ []*lab.Node, edit func()) {
		s.deleteCRDs()
		edit()
		linger()
		s.Must(s.Lab.InstallCRDs(s.Context()))
	}},
	{name: "an API server outage with an agent restart", restartsAPI: true, inject: func(s scene, victims []*lab.Node, edit func()) {
		edit()
		s.Lab.StopAPIServer()
		s.restartUnready(victims)
		s.Must(s.Lab.StartAPIServer(s.Context()))
		s.awaitAgents(victims)
	}},
	{name: "watches that expire", restartsAPI: true, stopsAgents: true, inject: func(s scene, victims []*lab.Node, edit func()) {
		// Frozen, the agents can learn of the edit only from a new list.
		s.signalAgents(victims, syscall.SIGSTOP)
		defer s.signalAgents(victims, syscall.SIGCONT)
		edit()
		s.Must(s.Lab.ExpireWatches(s.Context()))
	}},
}

func (s scene) signalAgents(nodes []*lab.Node, signal syscall.Signal) {
	for _, node := range nodes {
		s.Must(node.Agent.Signal(signal))
	}
}

func (s scene) awaitAgents(nodes []*lab.Node) {
	for _, node := range nodes {
		s.Must(node.Agent.WaitReady(s.Context()))
	}
}

func (s scene) withoutAgents(nodes []*lab.Node, signal syscall.Signal, meanwhile func()) {
	s.signalAgents(nodes, signal)
	for _, node := range nodes {
		if err := node.Agent.Wait(s.Context()); signal == syscall.SIGTERM {
			s.Must(err)
		}
	}
	meanwhile()
	linger()
	for _, node := range nodes {
		s.Must(node.Agent.Start())
	}
	s.awaitAgents(nodes)
}

// restartUnready restarts agents that cannot get a whole set of records.
func (s scene) restartUnready(nodes []*lab.Node) {
	for _, node := range nodes {
		s.Must(node.Agent.Restart())
	}
	for _, node := range nodes {
		s.eventually(func(ctx context.Context) error {
			_, err := node.Agent.Get(ctx, "/livez")
			return err
		})
	}
}

func upgradeAndRollBack(s scene, victims []*lab.Node, edit func()) {
	switchTo := func(program string, meanwhile func()) {
		for _, node := range victims {
			node.Agent.Program = s.Lab.Path(program)
		}
		s.withoutAgents(victims, syscall.SIGTERM, meanwhile)
	}
	switchTo("bin/picket-agent-variant", edit)
	s.Settle()
	switchTo("bin/picket-agent", func() {})
}

// usurp starts a leader beside the running one, which it returns.
func (s scene) usurp() (old *lab.Daemon) {
	next, err := s.Lab.StartController(profiled)
	s.Must(err)
	old, s.Lab.Controller = s.Lab.Controller, next
	s.Cleanup(old.Kill)
	s.Must(next.WaitReady(s.Context()))
	return old
}

func (s scene) expectExit(daemon *lab.Daemon) {
	s.eventually(func(context.Context) error {
		if daemon.Running() {
			return fmt.Errorf("%s goes on beside a newer leader", daemon)
		}
		return nil
	})
}

// killInMidRound lets changes pile up before a frozen leader, and kills it at
// its first write, until that leaves records that no checkpoint has committed.
func killInMidRound(s scene, _ []*lab.Node, edit func()) {
	const policies, tries = 20, 20
	s.Must(s.Lab.SetNamespace(s.Context(), "filler", nil))
	for try := range tries {
		s.Settle()
		s.Must(s.Lab.Controller.Signal(syscall.SIGSTOP))
		version := s.records().ResourceVersion
		if try == 0 {
			edit()
		}
		for i := range policies {
			s.Policy(fmt.Sprint("filler/policy-", i), fmt.Sprintf("ingress: [{from: [{podSelector: {matchLabels: {version: v%s}}}]}]", version))
		}
		writes, err := s.Lab.Picket.PicketV1alpha1().PolicyRecords().Watch(s.Context(),
			metav1.ListOptions{ResourceVersion: version, FieldSelector: "spec.type=Policy"})
		s.Must(err)
		s.Must(s.Lab.Controller.Signal(syscall.SIGCONT))
		<-writes.ResultChan()
		s.Lab.Controller.Kill()
		writes.Stop()
		linger()
		checkpoint, sum := checkpointOf(s.records())
		s.start(s.Lab.Controller)
		if checkpoint.Spec.Checkpoint.Digest != sum.String() {
			return
		}
	}
	s.Fatalf("the leader finished its round before each of %d kills", tries)
}

// checkpointOf returns the checkpoint, and what the other records add up to.
func checkpointOf(records *v1alpha1.PolicyRecordList) (checkpoint *v1alpha1.PolicyRecord, sum digest.Sum) {
	for _, record := range records.Items {
		if sum += digest.Of(&record); record.Name == v1alpha1.CheckpointName {
			checkpoint = &record
		}
	}
	return checkpoint, sum
}

func (s scene) deleteRecords() {
	s.Must(s.Lab.Picket.PicketV1alpha1().PolicyRecords().DeleteCollection(s.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
}

func (s scene) deleteCRDs() {
	crds := s.Lab.Dynamic.Resource(schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"})
	s.eventually(func(ctx context.Context) (remaining error) {
		for _, name := range []string{"policyrecords.picket.dev", "policynodes.picket.dev"} {
			if err := crds.Delete(ctx, name, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
				remaining = fmt.Errorf("%s is still there (%w)", name, err)
			}
		}
		return remaining
	})
}

// convergence returns a function that waits until every watch of every daemon
// has delivered something newer than the call. After an outage they come back
// one by one. It opens a port by a new policy, new labels on two pods, their
// namespace and a node, all of which it takes.
func (s scene) convergence() (await func()) {
	pods := []*lab.Pod{s.Pod(1, "beacon/ping", ""), s.Pod(2, "beacon/pong", "")}
	// By priority and name, these come before every other cluster policy.
	s.Policy("0-b", `tier: Admin, priority: 0, subject: {namespaces: {matchLabels: {kubernetes.io/metadata.name: beacon}}},
		ingress: [{action: Deny, from: [{namespaces: {}}]}], egress: [{action: Deny, to: [{networks: [0.0.0.0/0]}]}]`)
	turn := 0
	return func() {
		s.Helper()
		turn++
		value, port := fmt.Sprint("t", turn), 2000+turn%2
		s.Policy("0-a", fmt.Sprintf(`tier: Admin, priority: 0, subject: {pods: %[1]s},
			ingress: [{action: Accept, from: [{pods: %[1]s}]}],
			egress: [{action: Accept, to: [{pods: %[1]s}, {nodes: {matchLabels: {turn: %[2]s}}}], protocols: [{udp: {destinationPort: {number: %[3]d}}}]}]`,
			fmt.Sprintf("{namespaceSelector: {matchLabels: {turn: %[1]s}}, podSelector: {matchLabels: {turn: %[1]s}}}", value), value, port))
		labels := map[string]string{"turn": value}
		s.Must(s.Lab.SetNamespace(s.Context(), "beacon", labels))
		for _, pod := range pods {
			s.Must(pod.SetLabels(s.Context(), labels))
		}
		_, err := s.Lab.Client.CoreV1().Nodes().Patch(s.Context(), "node-1", types.MergePatchType,
			fmt.Appendf(nil, `{"metadata": {"labels": {"turn": %q}}}`, value), metav1.PatchOptions{})
		s.Must(err)
		var paths flows
		for _, pair := range []string{"ping pong", "pong ping", "pong node-1"} {
			paths = append(paths, fmt.Sprintf("%s UDP/%d IPv4", pair, port))
		}
		s.Expect(paths, nil)
	}
}
