package lab

import (
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// hostInitName is the argv[0] under which a program that imports this package
// becomes PID 1 of a host.
const hostInitName = "picket-lab-init"

func init() {
	if len(os.Args) != 2 || os.Args[0] != hostInitName || os.Getpid() != 1 {
		return
	}
	if err := prepareHost(os.Args[1]); err != nil {
		fmt.Print(err)
		os.Exit(1)
	}
	signal.Ignore(unix.SIGCHLD) // The kernel then reaps orphans.
	fmt.Print(hostReady)
	os.Stdout.Close()
	// Standard input closes when the harness ends, however it ends. The kernel
	// then kills the host's processes, which frees its mounts, pins and pods.
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

const hostReady = "ready"

type mount struct {
	source, target, fstype string
	flags                  uintptr
	options                string
}

func (m mount) apply() error {
	if err := os.MkdirAll(m.target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(m.source, m.target, m.fstype, m.flags, m.options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
	}
	return nil
}

func tmpfs(target string) mount { return mount{"tmpfs", target, "tmpfs", 0, "mode=755"} }

func prepareHost(name string) error {
	if err := unix.Sethostname([]byte(name)); err != nil {
		return err
	}
	if err := prepareNetns(); err != nil {
		return err
	}
	const readOnly = unix.MS_REMOUNT | unix.MS_BIND | unix.MS_RDONLY
	for _, m := range []mount{
		{target: "/", flags: unix.MS_REC | unix.MS_PRIVATE},
		{source: "proc", target: "/proc", fstype: "proc"},
		{source: "sysfs", target: "/sys", fstype: "sysfs"},
		{source: "bpf", target: "/sys/fs/bpf", fstype: "bpf"},
		tmpfs("/run"),
		// Machine-wide settings are read-only; /proc/sys/net is the host's own.
		{source: "/proc/sys", target: "/proc/sys", flags: unix.MS_BIND},
		{source: "/proc/sys/net", target: "/proc/sys/net", flags: unix.MS_BIND},
		{target: "/proc/sys", flags: readOnly},
		{source: "/sys/module", target: "/sys/module", flags: unix.MS_BIND},
		{target: "/sys/module", flags: readOnly},
	} {
		if err := m.apply(); err != nil {
			return err
		}
	}
	for _, dir := range []string{"/etc", "/opt", "/var/lib"} {
		if err := shadow(dir); err != nil {
			return err
		}
		if err := tmpfs(dir + "/cni").apply(); err != nil {
			return err
		}
	}
	if podLogs := os.Getenv(podLogsEnv); podLogs != "" {
		return prepareForKubelet(podLogs)
	}
	return nil
}

// shadow keeps dir readable while writes to it stay on the host.
func shadow(dir string) error {
	upper, work := filepath.Join("/run/.shadow", dir, "upper"), filepath.Join("/run/.shadow", dir, "work")
	for _, d := range []string{upper, work} {
		if err := os.MkdirAll(d, 0o755); err != nil {
			return err
		}
	}
	return mount{"overlay", dir, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", dir, upper, work)}.apply()
}
