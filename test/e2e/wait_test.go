package e2e

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"picket.dev/picket/test/lab"
)

// wait runs kubectl picket wait, and demands an exit status and some words.
func (s *scene) wait(status int, words string, args ...string) {
	s.Helper()
	out, err := s.Lab.Control.Run(s.Context(), "kubectl-picket", append([]string{"wait", "--namespace=w", "--timeout=2m"}, args...)...)
	got := 0
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		got = exit.ExitCode()
	}
	if text := fmt.Sprint(out, err); got != status || !strings.Contains(text, words) {
		s.Fatalf("wait %v: want exit status %d and %q, got %d: %s", args, status, words, got, text)
	}
}

func (s *scene) freeze(d *lab.Daemon) (thaw func()) {
	thaw = func() { s.Must(d.Signal(syscall.SIGCONT)) }
	s.Cleanup(thaw)
	s.Must(d.Signal(syscall.SIGSTOP))
	return thaw
}

func TestWait(t *testing.T) {
	s := newScene(t)
	s.Namespace("w", "team=w")
	a, b := s.Pod(1, "w/a", "app=a"), s.Pod(2, "w/b", "app=b")
	toA, toB := lab.Probe{From: s.Lab.Outside, To: a, Port: 80}, lab.Probe{From: s.Lab.Outside, To: b, Port: 80}
	check := func(s *scene, a, b lab.Outcome) { s.Lab.MustCheck(s, toA.Wanting(a), toB.Wanting(b)) }
	const onA, onB = "podSelector: {matchLabels: {app: a}}", "podSelector: {matchLabels: {app: b}}"
	s.Lab.MustExpect(s, toA.Wanting(lab.Answered), toB.Wanting(lab.Answered))

	s.run("bad arguments", func(s *scene) {
		s.wait(2, "not found", "absent")
		s.wait(2, "give a namespace with -n", "w/p")
	})
	s.run("a new policy waits for its pods' nodes alone", func(s *scene) {
		s.freeze(b.Node.Agent)
		thaw := s.freeze(a.Node.Agent)
		s.Policy("w/p", onA)
		s.wait(1, "is not in force", "p", "--timeout=0")
		thaw()
		s.wait(0, "generation 1, is in force on the 1 node", "networkpolicy.networking.k8s.io/p")
		check(s, lab.Dropped, lab.Answered)
	})
	s.run("a node that a policy has left still matters", func(s *scene) {
		s.Policy("w/p", onA)
		s.wait(0, "generation 1", "p")
		thaw := s.freeze(a.Node.Agent)
		s.Policy("w/p", onB)
		s.Must(lab.Eventually(s.Context(), func(ctx context.Context) error {
			_, err := s.Lab.Control.Run(ctx, "kubectl-picket", "wait", "-n=w", "p", "--timeout=0")
			if err == nil {
				s.Fatal("wait succeeded while node-1 had the earlier subject")
			}
			if !strings.HasSuffix(err.Error(), "waiting for node-1 (at an earlier checkpoint)") {
				return err
			}
			return nil
		}))
		thaw()
		s.wait(0, "generation 2", "p")
		check(s, lab.Answered, lab.Dropped)
	})
	s.run("a change of mode, which keeps the generation", func(s *scene) {
		policy := s.Policy("w-guard", "tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {team: w}}}, egress: [{action: Deny, to: [{networks: [0.0.0.0/0]}]}]")
		out := lab.Probe{From: a, To: s.Lab.Outside, Port: 80}
		s.wait(0, "in force on the 2 nodes", "cnp/w-guard")
		s.Lab.MustCheck(s, out.Wanting(lab.Dropped))
		thaw := s.freeze(s.Lab.Controller)
		policy.SetAnnotations(map[string]string{"picket.dev/mode": "audit"})
		s.Put(policy)
		s.wait(1, "has not published", "cnp/w-guard", "--timeout=0")
		thaw()
		s.wait(0, "being audited", "cnp/w-guard")
		s.Lab.MustCheck(s, out.Wanting(lab.Answered))
	})
	s.run("a policy that is not enforced as written", func(s *scene) {
		s.Policy("w-names", "tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {team: w}}}, egress: [{action: Accept, to: [{domainNames: [example.com]}]}]")
		s.wait(1, "is not enforced as written", "cnp/w-names")
	})
}
