// Package attachment keeps the node's pod interfaces on disk, so that the next
// agent knows each one before it takes over.
package attachment

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"picket.dev/picket/pkg/agent/hostnet"
	"picket.dev/picket/pkg/cniapi"
)

// formatVersion changes when a file could be misread without it.
const formatVersion = 1

// Record is one interface of a pod.
type Record struct {
	cniapi.Attachment
	// Veth is zero if the interface is something else.
	Veth  hostnet.Veth `json:"veth,omitzero"`
	Added time.Time    `json:"added"`
	// Adopted means that it was found from the pod's status, not through CNI.
	Adopted bool `json:"adopted,omitempty"`
}

type file struct {
	Version int `json:"version"`
	Record
}

// Store is a folder with a file for each Record. Files are not synced: they
// mean nothing after a reboot.
type Store string

// Load returns the records, and an error for each file that it cannot read. It
// removes those, which no DEL would.
func (s Store) Load() ([]Record, error) {
	paths, err := filepath.Glob(filepath.Join(string(s), "*.json"))
	errs := []error{err}
	var records []Record
	for _, path := range paths {
		if record, err := read(path); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", path, err), os.Remove(path))
		} else {
			records = append(records, record)
		}
	}
	return records, errors.Join(errs...)
}

func read(path string) (Record, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return Record{}, err
	}
	var stored file
	if err := json.Unmarshal(data, &stored); err != nil {
		return Record{}, err
	}
	if stored.Version != formatVersion {
		return Record{}, fmt.Errorf("format version %d is not known", stored.Version)
	}
	return stored.Record, nil
}

// Save writes a record, whole or not at all. Calls must not overlap.
func (s Store) Save(record Record) error {
	data, err := json.Marshal(file{formatVersion, record})
	if err != nil {
		return err
	}
	draft := filepath.Join(string(s), "draft")
	if err := errors.Join(os.MkdirAll(string(s), 0o700), os.WriteFile(draft, data, 0o600)); err != nil {
		return err
	}
	return os.Rename(draft, s.path(record.Interface))
}

// Delete removes a record, if it is there.
func (s Store) Delete(id cniapi.Interface) error { return os.RemoveAll(s.path(id)) }

// path hashes, because a container's ID can be too long for a file's name.
func (s Store) path(id cniapi.Interface) string {
	hash := sha256.Sum256([]byte(id.ContainerID + "\x00" + id.IfName))
	return filepath.Join(string(s), fmt.Sprintf("%x.json", hash[:16]))
}
