package datapath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// PinDir is where a node's links are pinned.
const PinDir = "/sys/fs/bpf/picket"

// ErrNoDevice means that an interface is gone.
var ErrNoDevice = unix.ENODEV

const (
	guardPrefix = "guard-"

	// The verdict comes before SNAT, at 100, as a packet leaves, and after IPVS
	// as one is delivered. A priority holds one program, so a successor takes
	// one of the next few.
	leavingPriority   = 91
	deliveredPriority = 111
	priorityChoices   = 8
)

// Links are a Datapath's attachments to the kernel. They are safe for
// concurrent use.
type Links struct {
	dir   string
	guard *ebpf.Program

	mu       sync.Mutex
	verdicts []*hook
	guards   map[int]link.Link
	repairs  int
}

type hook struct {
	name    string
	options link.NetfilterOptions
	link    link.Link
}

// Attach puts the programs in force, and then removes whatever an earlier agent
// pinned in dir. In between a packet has to pass both. The tables must already
// hold every local pod.
func (d *Datapath) Attach(dir string) (*Links, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("is a BPF file system mounted at %s? %w", filepath.Dir(dir), err)
	}
	earlier, err := loadPins(dir)
	if err != nil {
		return nil, err
	}
	defer closeAll(earlier)

	l := &Links{dir: dir, guard: d.objects.PicketGuard, guards: map[int]link.Link{}}
	at := func(name string, program *ebpf.Program, family link.NetfilterProtocolFamily, point link.NetfilterInetHook, priority int32) *hook {
		return &hook{name: name, options: link.NetfilterOptions{Program: program, ProtocolFamily: family, Hook: point, Priority: priority}}
	}
	l.verdicts = []*hook{
		at("postrouting4", d.objects.PicketVerdict4, link.NetfilterProtoIPv4, link.NetfilterInetPostRouting, leavingPriority),
		at("postrouting6", d.objects.PicketVerdict6, link.NetfilterProtoIPv6, link.NetfilterInetPostRouting, leavingPriority),
		at("input4", d.objects.PicketVerdict4, link.NetfilterProtoIPv4, link.NetfilterInetLocalIn, deliveredPriority),
		at("input6", d.objects.PicketVerdict6, link.NetfilterProtoIPv6, link.NetfilterInetLocalIn, deliveredPriority),
	}
	if err := l.takeOver(earlier); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func (l *Links) takeOver(earlier map[string]link.Link) error {
	for _, h := range l.verdicts {
		var err error
		for range priorityChoices {
			if h.link, err = link.AttachNetfilter(h.options); !errors.Is(err, unix.EBUSY) {
				break
			}
			h.options.Priority++
		}
		if err != nil {
			return fmt.Errorf("attaching the verdict at %s: %w", h.name, err)
		}
	}
	for _, h := range l.verdicts {
		path := l.verdictPath(h)
		// The priority was free, so a link pinned under this name is dead.
		if dead := earlier[path]; dead != nil {
			dead.Close()
			delete(earlier, path)
		}
		if err := pin(h.link, path); err != nil {
			return err
		}
	}
	for path, old := range earlier {
		number, isGuard := strings.CutPrefix(filepath.Base(path), guardPrefix)
		if device, err := strconv.Atoi(number); isGuard && err == nil && attached(old) {
			if err := old.Update(l.guard); err == nil {
				l.guards[device] = old
				delete(earlier, path)
				continue
			} else if attached(old) {
				return fmt.Errorf("replacing the guard of interface %d: %w", device, err)
			}
		}
		if err := retire(old, path); err != nil {
			return err
		}
	}
	return nil
}

func (l *Links) verdictPath(h *hook) string {
	return filepath.Join(l.dir, fmt.Sprintf("verdict-%s-%d", h.name, h.options.Priority))
}

func (l *Links) guardPath(device int) string {
	return filepath.Join(l.dir, guardPrefix+strconv.Itoa(device))
}

// Guard makes sure that the source guard is on an interface. It stays until the
// interface goes, and drops everything while the tables do not list that.
func (l *Links) Guard(device int) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	old, path := l.guards[device], l.guardPath(device)
	if old != nil && attached(old) {
		return l.keepPinned(old, path)
	}
	// First in line, since another program may redirect the frame.
	fresh, err := link.AttachTCX(link.TCXOptions{Interface: device, Program: l.guard, Attach: ebpf.AttachTCXIngress, Anchor: link.Head()})
	if err != nil {
		return fmt.Errorf("attaching the source guard (TCX, Linux 6.6 or later) to interface %d: %w", device, err)
	}
	if old != nil {
		old.Close()
		l.repairs++
	}
	l.guards[device] = fresh
	return pin(fresh, path)
}

// Repair restores the verdict wherever something detached or unpinned it, and
// lets go of the guards of interfaces that are gone.
func (l *Links) Repair() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var errs []error
	for _, h := range l.verdicts {
		// A netfilter link does not say whether it is attached, but its
		// priority is taken for as long as it is.
		switch fresh, err := link.AttachNetfilter(h.options); {
		case errors.Is(err, unix.EBUSY):
			errs = append(errs, l.keepPinned(h.link, l.verdictPath(h)))
		case err != nil:
			errs = append(errs, fmt.Errorf("attaching the verdict at %s: %w", h.name, err))
		default:
			h.link.Close()
			h.link = fresh
			l.repairs++
			errs = append(errs, pin(fresh, l.verdictPath(h)))
		}
	}
	for device, guard := range l.guards {
		if !attached(guard) {
			errs = append(errs, os.RemoveAll(l.guardPath(device)), guard.Close())
			delete(l.guards, device)
		}
	}
	return errors.Join(errs...)
}

// TakeRepairs counts the links and pins that were put back since the last call.
func (l *Links) TakeRepairs() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	repairs := l.repairs
	l.repairs = 0
	return repairs
}

func (l *Links) keepPinned(held link.Link, path string) error {
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	l.repairs++
	// The library skips pinning where it believes the link to be pinned.
	return errors.Join(os.MkdirAll(l.dir, 0o700), held.Unpin(), held.Pin(path))
}

// Close lets go of the links. Their pins keep them attached.
func (l *Links) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, h := range l.verdicts {
		if h.link != nil {
			h.link.Close()
		}
	}
	closeAll(l.guards)
}

// Detach removes every link that is pinned in dir, and dir.
func Detach(dir string) error {
	pinned, err := loadPins(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer closeAll(pinned)
	var errs []error
	for path, old := range pinned {
		errs = append(errs, retire(old, path))
	}
	return errors.Join(append(errs, os.Remove(dir))...)
}

func loadPins(dir string) (map[string]link.Link, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	pinned := map[string]link.Link{}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		held, err := link.LoadPinnedLink(path, nil)
		if err != nil {
			closeAll(pinned)
			return nil, fmt.Errorf("opening %s: %w", path, err)
		}
		pinned[path] = held
	}
	return pinned, nil
}

func attached(guard link.Link) bool {
	info, err := guard.Info()
	return err == nil && info.TCX() != nil && info.TCX().Ifindex != 0
}

func pin(held link.Link, path string) error {
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.RemoveAll(path), held.Pin(path)); err != nil {
		return fmt.Errorf("pinning %s: %w", path, err)
	}
	return nil
}

// retire detaches explicitly: an unpinned link lives on for as long as any
// process has it open.
func retire(old link.Link, path string) error {
	if err := old.Detach(); err != nil {
		return fmt.Errorf("detaching %s: %w", path, err)
	}
	return os.RemoveAll(path)
}

func closeAll[K comparable](links map[K]link.Link) {
	for _, held := range links {
		held.Close()
	}
}
