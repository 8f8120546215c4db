package lab

import (
	"fmt"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"
)

// Handle lets another process run programs on a host or in a pod for as long as
// the lab is up. It can be stored as JSON.
type Handle struct {
	Host string
	Pid  int
	// Netns is the path of a pod's sandbox on the host.
	Netns     string
	Path, Env []string
}

// Handle returns the way into the host.
func (h *Host) Handle() Handle {
	return Handle{Host: h.Name, Pid: h.Pid(), Path: h.lab.path, Env: h.env()}
}

// Handle returns the way into the pod's network, with its node's files.
func (p *Pod) Handle() Handle {
	handle := p.Node.Handle()
	if s := p.Sandbox(); s != nil {
		handle.Netns = s.path
	}
	return handle
}

// Run runs a program with this process's standard streams.
func (h Handle) Run(program string, args ...string) error {
	// Reading the name after taking the descriptor rules out a reused process ID.
	fd, err := unix.PidfdOpen(h.Pid, 0)
	if err != nil {
		return fmt.Errorf("host %s is not running: %w", h.Host, err)
	}
	pidfd := os.NewFile(uintptr(fd), "host "+h.Host)
	defer pidfd.Close()
	if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", h.Pid)); string(name) != hostInitName+"\x00"+h.Host+"\x00" {
		return fmt.Errorf("host %s is not running", h.Host)
	}
	cmd := exec.Command(findProgram(h.Path, program), args...)
	cmd.Env = append([]string{"TERM=" + os.Getenv("TERM")}, h.Env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return enter(pidfd, func() error {
		if h.Netns != "" {
			sandbox, err := os.Open(h.Netns)
			if err != nil {
				return err
			}
			defer sandbox.Close()
			if err := setns(sandbox, unix.CLONE_NEWNET); err != nil {
				return err
			}
		}
		return cmd.Run()
	})
}
