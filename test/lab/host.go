package lab

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const hostNamespaces = unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC

// Host is a machine of the lab. It has its own network, processes, bpffs and
// /run, and what it writes under /etc, /opt and /var/lib is its own. It shares
// all other files with the real machine.
type Host struct {
	*Netns
	Name string
	// Dir holds the host's logs. It has the same path inside and outside.
	Dir string

	lab      *Lab
	addrs    addrPair
	init     *exec.Cmd
	lifeline io.Closer
	pidfd    *os.File
	// cgroup is nil unless the host runs kubelet.
	cgroup *os.File
}

// startHost boots a host and plugs it into the switch as the given host number.
func (l *Lab) startHost(name string, number int) (*Host, error) {
	h := &Host{Name: name, Dir: filepath.Join(l.Dir, name), lab: l, addrs: hostAddrs(number)}
	if l.options.Kubelet && number >= firstNode {
		if err := h.makeCgroup(); err != nil {
			return nil, err
		}
	}
	if err := h.boot(); err != nil {
		return nil, fmt.Errorf("start host %s: %w", name, err)
	}
	l.onClose(h.close)
	if err := l.plugIn(h, number); err != nil {
		return nil, fmt.Errorf("connect host %s: %w", name, err)
	}
	return h, nil
}

func (h *Host) boot() (err error) {
	if err := os.Mkdir(h.Dir, 0o755); err != nil {
		return err
	}
	pidfd := -1
	h.init = &exec.Cmd{
		Path:        "/proc/self/exe",
		Args:        []string{hostInitName, h.Name},
		Stderr:      os.Stderr,
		SysProcAttr: h.inCgroup(&syscall.SysProcAttr{Cloneflags: hostNamespaces, Setsid: true, PidFD: &pidfd}),
	}
	if h.cgroup != nil {
		h.init.Env = []string{podLogsEnv + "=" + filepath.Join(h.Dir, "pods")}
	}
	if h.lifeline, err = h.init.StdinPipe(); err != nil {
		return err
	}
	stdout, err := h.init.StdoutPipe()
	if err != nil {
		return err
	}
	if err := h.init.Start(); err != nil {
		return err
	}
	h.pidfd = os.NewFile(uintptr(pidfd), "host "+h.Name)
	defer func() {
		if err != nil {
			h.halt()
		}
	}()
	if said, _ := io.ReadAll(stdout); !strings.HasSuffix(string(said), hostReady) {
		return fmt.Errorf("init: %s", said)
	}
	file, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", h.Pid()))
	if err != nil {
		return err
	}
	h.Netns = newNetns(h.Name, file, h.lab.prober)
	return nil
}

func (h *Host) halt() {
	h.lifeline.Close()
	defer h.pidfd.Close()
	ended := make(chan error, 1)
	go func() { ended <- h.init.Wait() }()
	select {
	case <-ended:
	case <-time.After(10 * time.Second):
		// Its processes are dead, but PID 1 lingers until each has been waited for.
		fmt.Fprintf(os.Stderr, "host %s is slow to end: was a command started and never waited for?\n", h.Name)
	}
}

func (h *Host) close() {
	h.Netns.close()
	h.halt()
}

func (h *Host) String() string { return h.Name }

// Addr returns the host's address on the switch.
func (h *Host) Addr(f Family) netip.Addr { return h.addrs[f] }

func (h *Host) netns() *Netns { return h.Netns }

// Pid returns the ID of the host's first process, as the machine sees it.
func (h *Host) Pid() int { return h.init.Process.Pid }

// Path turns a path on the host into one that this process can open. A link to
// an absolute path leads back out of the host: write /run, not /var/run.
func (h *Host) Path(path string) string {
	return filepath.Join(fmt.Sprintf("/proc/%d/root", h.Pid()), path)
}

// Enter is Do with the host's files too. Programs that fn starts run on the host.
func (h *Host) Enter(fn func() error) error { return enter(h.pidfd, fn) }

func enter(pidfd *os.File, fn func() error) error {
	cwd, err := os.Getwd()
	if err != nil {
		return err
	}
	return onSpareThread(func() error {
		// Threads that share a root directory cannot change mount namespace.
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		if err := setns(pidfd, hostNamespaces); err != nil {
			return err
		}
		if err := os.Chdir(cwd); err != nil {
			return err
		}
		return fn()
	})
}

// Command prepares a program for the host, with a clean environment in which
// KUBECONFIG is the administrator's. Start it inside Enter. A bare name is
// looked for in the checkout's bin, among the lab's tools, then on PATH.
func (h *Host) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, findProgram(h.lab.path, program), args...)
	cmd.Env = h.env()
	return cmd
}

func (h *Host) env() []string {
	return []string{"PATH=" + strings.Join(h.lab.path, ":"), "HOME=" + h.Dir, "KUBECONFIG=" + h.lab.Kubeconfig}
}

// Run runs a program on the host and returns its standard output. An error
// includes its standard error.
func (h *Host) Run(ctx context.Context, program string, args ...string) (string, error) {
	return output(h.Enter, h.Command(ctx, program, args...))
}

func output(inside func(func() error) error, cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := inside(cmd.Run); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), nil
}

// HTTP returns a client that connects from the namespace, so 127.0.0.1 is the
// namespace's own loopback.
func (n *Netns) HTTP() *http.Client {
	// A daemon would keep 0.8 MB for each gzip writer, which looks like a leak.
	return &http.Client{Transport: &http.Transport{DisableCompression: true, DialContext: n.Dial, DisableKeepAlives: true}}
}

// Get returns the body at a URL. A status other than 200 is an error.
func (n *Netns) Get(ctx context.Context, url string) (string, error) {
	return n.request(ctx, http.MethodGet, url, "")
}

func (n *Netns) request(ctx context.Context, method, url, body string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	resp, err := n.HTTP().Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s on %s: %s: %s", url, n.name, resp.Status, bytes.TrimSpace(answer))
	}
	return string(answer), err
}
