package lab

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// makeCgroup gives a host that runs kubelet a cgroup v2 to take for its root.
// It lies two levels down, where no controller reaches, so that the node looks
// the same on every machine and can change none of the machine's limits.
func (h *Host) makeCgroup() (err error) {
	mounts := []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"}
	i := slices.IndexFunc(mounts, func(path string) bool {
		var stat unix.Statfs_t
		return unix.Statfs(path, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC
	})
	if i < 0 {
		return errors.New("kubelet needs cgroup v2, which is not mounted under /sys/fs/cgroup")
	}
	parent := filepath.Join(mounts[i], filepath.Base(h.lab.Dir)+"-"+h.Name)
	if err := os.MkdirAll(filepath.Join(parent, "root"), 0o755); err != nil {
		return err
	}
	h.lab.onClose(func() {
		h.cgroup.Close()
		removeCgroup(parent)
	})
	h.cgroup, err = os.Open(filepath.Join(parent, "root"))
	return err
}

func removeCgroup(root string) {
	var dirs []string
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	for _, dir := range slices.Backward(dirs) {
		_ = os.Remove(dir) // An empty cgroup that stays does no harm.
	}
}

// inCgroup makes a new process see the host's cgroup, if it has one, as the root.
func (h *Host) inCgroup(attr *syscall.SysProcAttr) *syscall.SysProcAttr {
	if h.cgroup != nil {
		attr.Cloneflags |= unix.CLONE_NEWCGROUP
		attr.UseCgroupFD, attr.CgroupFD = true, int(h.cgroup.Fd())
	}
	return attr
}
