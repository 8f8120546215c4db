package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"picket.dev/picket/test/lab"
)

// peer is another engine's command, given as NAME=COMMAND. It runs under sh on
// one of the lab's hosts, with KUBECONFIG set.
type peer struct{ name, command string }

func (p *peer) given() bool    { return p.command != "" }
func (p *peer) String() string { return p.name }

func (p *peer) Set(value string) error {
	p.name, p.command, _ = strings.Cut(value, "=")
	if p.name == "" || p.command == "" || strings.ContainsAny(p.name, "/") {
		return errors.New("want NAME=COMMAND")
	}
	return nil
}

// arguments are those of an env that becomes the command, with more variables.
func (p *peer) arguments(variables ...string) []string {
	return append(variables, "sh", "-c", "exec "+p.command)
}

func clock(id int32) time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(id, &now) // a process that has ended has used none
	return time.Duration(now.Nano())
}

// cpuTime is exact, where /proc counts in ticks of 10 ms.
func cpuTime(p *lab.Process) time.Duration {
	const schedulerClock = 2 // as clock_getcpuclockid(3) makes it
	return clock(int32(^p.Pid()<<3 | schedulerClock))
}

func memoryOf(p *lab.Process) (procfs.ProcStatus, error) {
	proc, err := procfs.NewProc(p.Pid())
	if err != nil {
		return procfs.ProcStatus{}, fmt.Errorf("%s: %w", p, err)
	}
	return proc.NewStatus()
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(d):
		return nil
	}
}

// patience bounds a wait for an engine, which may be a slow one.
const patience = 10 * time.Minute

// await returns when done does, and fails if the process ends first.
func await(ctx context.Context, p *lab.Process, what string, interval time.Duration, done func() bool) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for !done() {
		if !p.Running() {
			log := p.Log()
			return fmt.Errorf("%s ended before %s:\n%s", p, what, log[max(0, len(log)-2000):])
		}
		if err := sleep(ctx, interval); err != nil {
			return fmt.Errorf("waiting until %s: %w", what, err)
		}
	}
	return nil
}

// awaitIdle returns after a window in which a process used under a tenth of a CPU.
func awaitIdle(ctx context.Context, p *lab.Process, window time.Duration) error {
	before := -window
	return await(ctx, p, "it is idle", window, func() bool {
		now := cpuTime(p)
		used := now - before
		before = now
		return used < window/10
	})
}

func (b *bench) daemonOptions(flags ...string) lab.DaemonOptions {
	if b.profiles != "" {
		flags = append(flags, "--profiling")
	}
	return lab.DaemonOptions{Flags: flags}
}

// profile saves one of a daemon's profiles, if they were asked for.
func (b *bench) profile(ctx context.Context, d *lab.Daemon, name, kind string) {
	if b.profiles == "" || d.URL == "" {
		return
	}
	err := lab.Eventually(ctx, func(ctx context.Context) error {
		data, err := d.Get(ctx, "/debug/pprof/"+kind)
		if err != nil {
			return err
		}
		return writeFile(b.profiles, name+".pprof", []byte(data))
	})
	if err != nil {
		b.say("no profile %s: %v", name, err)
	}
}
