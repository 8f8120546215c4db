package lab

import (
	"context"
	"errors"
	"os"
	"testing"
)

// New starts a lab that ends with the test, and shows its logs if the test
// fails. Without root the test is skipped, except in CI.
func New(tb testing.TB, options Options) *Lab {
	tb.Helper()
	l, err := Start(tb.Context(), options)
	SkipIfNotRoot(tb, err)
	Must(tb, err)
	tb.Cleanup(func() { Must(tb, l.Close()) })
	l.ShowLogsOnFailure(tb)
	return l
}

// SkipIfNotRoot skips the test if err is ErrNotRoot, except in CI.
func SkipIfNotRoot(tb testing.TB, err error) {
	tb.Helper()
	if errors.Is(err, ErrNotRoot) && os.Getenv("CI") != "true" {
		tb.Skip(err)
	}
}

// ShowLogsOnFailure is for a test that shares a lab made with Start.
func (l *Lab) ShowLogsOnFailure(tb testing.TB) {
	tb.Cleanup(func() {
		if tb.Failed() {
			tb.Logf("logs (set %s=1 to keep them whole):\n%s", KeepLogsEnv, l.LogTails())
		}
	})
}

// Must ends the test on an error.
func Must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// MustStartPod is StartPod for a pod that is removed when the test ends.
func (n *Node) MustStartPod(tb testing.TB, spec PodSpec) *Pod {
	tb.Helper()
	pod, err := n.StartPod(tb.Context(), spec)
	Must(tb, err)
	tb.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), Timeout)
		defer cancel()
		Must(tb, pod.Remove(ctx))
	})
	return pod
}

// MustExpect ends the test unless the probes come to have their wanted outcomes.
func (l *Lab) MustExpect(tb testing.TB, probes ...Probe) {
	tb.Helper()
	Must(tb, l.Expect(tb.Context(), probes...))
}

// MustCheck ends the test unless the probes have their wanted outcomes at the first try.
func (l *Lab) MustCheck(tb testing.TB, probes ...Probe) {
	tb.Helper()
	Must(tb, l.Check(tb.Context(), probes...))
}

// MustOpenFlow is OpenFlow for a flow that is closed when the test ends.
func (l *Lab) MustOpenFlow(tb testing.TB, path Probe) *Flow {
	tb.Helper()
	flow, err := l.OpenFlow(tb.Context(), path)
	Must(tb, err)
	tb.Cleanup(flow.Close)
	return flow
}
