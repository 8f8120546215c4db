package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// onSpareThread runs fn on a thread that is destroyed afterwards, so fn may
// move it to other namespaces.
func onSpareThread(fn func() error) error {
	done := make(chan error, 1)
	go func() {
		err := errors.New("the function ended its goroutine")
		defer func() { done <- err }()
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot be destroyed, and /proc/self describes it.
			// While this goroutine occupies it, the next one gets another.
			defer runtime.UnlockOSThread()
			err = onSpareThread(fn)
			return
		}
		err = fn()
	}()
	return <-done
}

// withFD lends fn the descriptor of f, which cannot be closed meanwhile.
func withFD(f *os.File, fn func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	var inner error
	if err := raw.Control(func(fd uintptr) { inner = fn(int(fd)) }); err != nil {
		return fmt.Errorf("%s: %w", f.Name(), err)
	}
	return inner
}

func setns(f *os.File, kinds int) error {
	return withFD(f, func(fd int) error { return os.NewSyscallError("setns", unix.Setns(fd, kinds)) })
}

// Netns is the network namespace of a host or of a pod's sandbox.
type Netns struct {
	file   *os.File
	prober *prober
	name   string

	mu      sync.Mutex
	closed  bool
	sockets map[socketKey]*socket
}

func newNetns(name string, file *os.File, p *prober) *Netns {
	return &Netns{name: name, file: file, prober: p, sockets: map[socketKey]*socket{}}
}

// createNetns makes a network namespace that lives as long as its descriptor.
func createNetns(name string, p *prober) (*Netns, error) {
	var file *os.File
	err := onSpareThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		if err := prepareNetns(); err != nil {
			return err
		}
		file, err = os.Open("/proc/thread-self/ns/net")
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("create the network namespace of %s: %w", name, err)
	}
	return newNetns(name, file, p), nil
}

// prepareNetns makes addresses usable at once, and overrides the settings that
// a new namespace would inherit from the machine.
func prepareNetns() error {
	for _, scope := range []string{"all", "default"} {
		if err := writeSysctls(map[string]string{
			"net/ipv4/conf/" + scope + "/forwarding":     "0",
			"net/ipv4/conf/" + scope + "/rp_filter":      "0",
			"net/ipv4/conf/" + scope + "/send_redirects": "0",
			"net/ipv6/conf/" + scope + "/accept_dad":     "0",
			"net/ipv6/conf/" + scope + "/ndisc_notify":   "1",
		}); err != nil {
			return err
		}
	}
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
}

func writeSysctls(values map[string]string) error {
	for name, value := range values {
		if err := os.WriteFile("/proc/sys/"+name, []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}

// Do runs fn inside the namespace. Sockets that fn opens stay there; goroutines
// that it starts run outside.
func (n *Netns) Do(fn func() error) error {
	return onSpareThread(func() error {
		if err := setns(n.file, unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter %s: %w", n.name, err)
		}
		return fn()
	})
}

// Sysctl sets one of the namespace's own settings, named as under /proc/sys/net:
// "ipv4/ip_forward".
func (n *Netns) Sysctl(name, value string) error {
	return n.Do(func() error { return writeSysctls(map[string]string{"net/" + name: value}) })
}

// Dial connects from inside the namespace to a numeric address.
func (n *Netns) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	// Resolving a name would move the dial to a goroutine outside the namespace.
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, fmt.Errorf("dial from %s: %w", n.name, err)
	}
	err = n.Do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

func (n *Netns) close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.closed = true
	for _, s := range n.sockets {
		s.close()
	}
	clear(n.sockets)
	n.file.Close()
}
