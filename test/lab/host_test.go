package lab_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

func TestHostsKeepToThemselves(t *testing.T) {
	l := bareLab(t)
	one, other := l.Nodes[0], l.Nodes[1]
	for _, dir := range []string{"/run", "/etc", "/etc/cni", "/opt/cni", "/var/lib", "/sys/fs/bpf"} {
		path := dir + "/made-in-the-lab"
		_, err := one.Run(t.Context(), "mkdir", path)
		lab.Must(t, err)
		for seen, want := range map[string]bool{one.Path(path): true, other.Path(path): false, path: false} {
			if _, err := os.Stat(seen); (err == nil) != want {
				t.Errorf("%s: want it to exist: %t; got %v", seen, want, err)
			}
		}
	}
	err := one.Enter(func() error { return unix.Access("/proc/sys/vm/swappiness", unix.W_OK) })
	if !errors.Is(err, unix.EROFS) {
		t.Errorf("a machine-wide setting is not read-only: %v", err)
	}
}

func TestProgramsRunInPods(t *testing.T) {
	l := bareLab(t)
	pod := l.Nodes[0].MustStartPod(t, lab.PodSpec{Name: "web"})
	addr := pod.Addr(lab.IPv4).String()
	routes, err := pod.Run(t.Context(), "cat", "/proc/self/net/fib_trie")
	lab.Must(t, err)
	if !strings.Contains(routes, addr) || strings.Contains(routes, "172.30.") {
		t.Errorf("these are not the pod's routes:\n%s", routes)
	}
	lab.Must(t, pod.Handle().Run("grep", "-qF", addr, "/proc/self/net/fib_trie"))

	lab.Must(t, lab.Serve(pod, lab.TCP, 80))
	page, err := l.Outside.Get(t.Context(), "http://"+addr+":80/")
	if err != nil || page != "Hello from default/web\n" {
		t.Errorf("got %q, %v", page, err)
	}
}

func TestProcessRestartsAndStops(t *testing.T) {
	l := bareLab(t)
	p, err := l.Control.Start("sleeper", "sh", "-c", "echo started; exec sleep 600")
	lab.Must(t, err)
	started := func(times int) {
		lab.Must(t, lab.Eventually(t.Context(), func(context.Context) error {
			if log := p.Log(); log != strings.Repeat("started\n", times) {
				return fmt.Errorf("the log is %q", log)
			}
			return nil
		}))
	}
	started(1)
	lab.Must(t, p.Restart())
	started(2)
	var exit *exec.ExitError
	if err := p.Stop(t.Context()); !errors.As(err, &exit) || exit.Sys().(syscall.WaitStatus).Signal() != syscall.SIGTERM || p.Running() {
		t.Errorf("got %v", err)
	}
}

func TestLabDiesWithItsProcess(t *testing.T) {
	const childEnv = "PICKET_LAB_CHILD"
	l := bareLab(t)
	if os.Getenv(childEnv) != "" {
		p, err := l.Nodes[0].Start("sleeper", "sleep", "600")
		lab.Must(t, err)
		fmt.Println(p.Pid())
		_, _ = io.Copy(io.Discard, os.Stdin) // The kill comes first.
		return
	}

	child := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), childEnv+"=1", "TMPDIR="+t.TempDir())
	_, err := child.StdinPipe()
	lab.Must(t, err)
	stdout, err := child.StdoutPipe()
	lab.Must(t, err)
	lab.Must(t, child.Start())
	var pid int
	_, err = fmt.Fscan(stdout, &pid)
	lab.Must(t, err)
	alive := func() bool {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		return strings.Contains(string(name), "sleep")
	}
	await := func(want bool) {
		lab.Must(t, lab.Eventually(t.Context(), func(context.Context) error {
			if alive() != want {
				return fmt.Errorf("process %d: want it alive: %t", pid, want)
			}
			return nil
		}))
	}
	await(true)
	lab.Must(t, child.Process.Kill())
	if child.Wait() == nil {
		t.Fatal("the child ended in good order")
	}
	await(false)
	l.MustCheck(t, everyWay(l.Nodes[0], l.Nodes[1], lab.Answered)...)
}
