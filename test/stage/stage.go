// Package stage lets the tests of a package take turns on one lab, and write
// their pods, policies and flows in a few words.
package stage

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"testing"

	"picket.dev/picket/test/lab"
)

// Stage is a lab that starts with the first scene. Its options must run Picket.
type Stage struct {
	Options lab.Options

	once sync.Once
	err  error
	lab  *lab.Lab
	// sentinels are one pod a node, for Settle, whose calls settles counts.
	sentinels []*lab.Pod
	settles   int
}

// Main is the body of a TestMain.
func (st *Stage) Main(m *testing.M) {
	status := m.Run()
	if st.lab != nil {
		if err := st.lab.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			status = 1
		}
	}
	os.Exit(status)
}

// Scene gives a test its turn. Without root the test is skipped, except in CI.
func (st *Stage) Scene(t *testing.T) *Scene {
	t.Helper()
	st.once.Do(func() { st.err = st.start(context.Background()) })
	lab.SkipIfNotRoot(t, st.err)
	lab.Must(t, st.err)
	st.lab.ShowLogsOnFailure(t)
	s := &Scene{Lab: st.lab, Pods: map[string]*lab.Pod{}, Services: map[string][]netip.AddrPort{}, stage: st, lastHost: new(byte(100))}
	return s.Within(t)
}

func (st *Stage) start(ctx context.Context) (err error) {
	if st.lab, err = lab.Start(ctx, st.Options); err != nil {
		return err
	}
	for _, node := range st.lab.Nodes {
		pod, err := node.StartPod(ctx, lab.PodSpec{Namespace: "sentinel", Name: node.Name, Addrs: podAddrs(node, 250)})
		if err != nil {
			return err
		}
		st.sentinels = append(st.sentinels, pod)
	}
	// Picket is already running, and has to notice the CRD.
	return st.lab.InstallClusterPolicyCRD(ctx)
}
