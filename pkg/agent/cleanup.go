package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"picket.dev/picket/pkg/agent/attachment"
	"picket.dev/picket/pkg/agent/conntrack"
	"picket.dev/picket/pkg/agent/datapath"
)

// StateDir holds the agent's socket and state. A reboot empties it.
const StateDir = "/run/picket"

const store = attachment.Store(StateDir + "/attachments")

// lockNode keeps a second agent, or a cleanup, off the node until the file is
// closed or the process ends.
func lockNode() (*os.File, error) {
	if err := os.MkdirAll(StateDir, 0o700); err != nil {
		return nil, err
	}
	dir, err := os.Open(StateDir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		dir.Close()
		return nil, fmt.Errorf("another picket-agent is running on this node: locking %s: %w", StateDir, err)
	}
	return dir, nil
}

// Cleanup removes the links, the nftables table and the state that agents left
// on the node. Its pods are then open.
func Cleanup() error {
	lock, err := lockNode()
	if err != nil {
		return err
	}
	defer lock.Close()
	// The links go first: without conntrack they would drop replies.
	if err := datapath.Detach(datapath.PinDir); err != nil {
		return err
	}
	keeper, err := conntrack.NewKeeper()
	if err != nil {
		return err
	}
	defer keeper.Close()
	paths, err := filepath.Glob(StateDir + "/*")
	errs := []error{err, keeper.Remove()}
	for _, path := range paths {
		errs = append(errs, os.RemoveAll(path))
	}
	// In a pod the folder is a mount point, on a read-only root.
	if err := os.Remove(StateDir); !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.EROFS) {
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}
