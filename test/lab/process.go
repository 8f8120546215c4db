package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"
)

// Process is a program that runs on a host and logs to a file.
type Process struct {
	Host *Host
	// Program and Args may be changed before Start or Restart.
	Program string
	Args    []string
	// LogPath receives the output of every run.
	LogPath string

	current atomic.Pointer[processRun]
}

type processRun struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error
}

// Start starts a program that logs to <name>.log. It ends with the lab.
func (h *Host) Start(name, program string, args ...string) (*Process, error) {
	p := &Process{Host: h, Program: program, Args: args, LogPath: filepath.Join(h.Dir, name+".log")}
	return p, p.Start()
}

func (p *Process) String() string { return filepath.Base(p.Program) + " on " + p.Host.Name }

func openLog(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
}

// Start runs the program again after it has ended.
func (p *Process) Start() error {
	if p.Running() {
		return fmt.Errorf("%s is already running", p)
	}
	log, err := openLog(p.LogPath)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := p.Host.Command(context.Background(), p.Program, p.Args...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = p.Host.inCgroup(&syscall.SysProcAttr{Setsid: true})
	if err := p.Host.Enter(cmd.Start); err != nil {
		return fmt.Errorf("start %s: %w", p, err)
	}
	run := &processRun{cmd: cmd, done: make(chan struct{})}
	p.current.Store(run)
	go func() {
		run.err = cmd.Wait()
		close(run.done)
	}()
	return nil
}

// Running reports whether the program has been started and has not ended.
func (p *Process) Running() bool {
	run := p.current.Load()
	if run == nil {
		return false
	}
	select {
	case <-run.done:
		return false
	default:
		return true
	}
}

// Pid returns the process ID as the machine sees it, for use with /proc.
func (p *Process) Pid() int { return p.current.Load().cmd.Process.Pid }

// Signal sends a signal, such as SIGSTOP or SIGCONT.
func (p *Process) Signal(sig syscall.Signal) error { return p.current.Load().cmd.Process.Signal(sig) }

// Wait returns when the program ends: nil for status 0, or an *exec.ExitError.
func (p *Process) Wait(ctx context.Context) error {
	run := p.current.Load()
	select {
	case <-run.done:
		return run.err
	case <-ctx.Done():
		return fmt.Errorf("wait for %s to end: %w", p, ctx.Err())
	}
}

// Stop sends SIGTERM and waits.
func (p *Process) Stop(ctx context.Context) error {
	if err := p.Signal(syscall.SIGTERM); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	return p.Wait(ctx)
}

// Kill sends SIGKILL and waits.
func (p *Process) Kill() {
	run := p.current.Load()
	_ = run.cmd.Process.Kill() // It fails only if the program has ended.
	<-run.done
}

// Restart kills the program and starts it again.
func (p *Process) Restart() error {
	p.Kill()
	return p.Start()
}

// Log returns all that the program has written, or why that cannot be read.
func (p *Process) Log() string {
	data, err := os.ReadFile(p.LogPath)
	if err != nil {
		return err.Error()
	}
	return string(data)
}

// waitUntil retries check, and gives up early if the program ends.
func (p *Process) waitUntil(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		_ = p.Wait(ctx)
		cancel()
	}()
	err := Eventually(ctx, check)
	switch {
	case err == nil:
		return nil
	case !p.Running():
		return fmt.Errorf("%s ended (%s):\n%s", p, p.current.Load().cmd.ProcessState, tail(p.LogPath))
	default:
		return fmt.Errorf("%s is not ready: %w", p, err)
	}
}
