// Package cniconf puts picket-cni into a node's CNI folders, and takes it out.
package cniconf

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// PluginName is the plugin's type and the name of its binary.
const PluginName = "picket-cni"

// wrapperSuffix ends the list that stands in for a single plugin's file, which
// cannot hold a chain. The hyphen sorts it just before that file.
const wrapperSuffix = "-picket.conflist"

// wrapperMark tells a wrapper from a file that someone named alike.
const wrapperMark = `"picket.dev/generated": true`

// Dirs are a node's CNI folders.
type Dirs struct {
	Conf, Bin string
}

func (d Dirs) binary() string { return filepath.Join(d.Bin, PluginName) }

// HasBinary reports whether some version of the plugin is installed.
func (d Dirs) HasBinary() bool {
	_, err := os.Stat(d.binary())
	return err == nil
}

// InstallBinary copies the plugin from source, with its receipt.
func (d Dirs) InstallBinary(source string, receipt Receipt) error {
	program, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	if _, err := replace(d.binary(), program, 0o755); err != nil {
		return err
	}
	return receipt.write(d.binary())
}

// EnsureEntry adds Picket to the configuration that the runtime uses, if there
// is one yet. It returns the file that it wrote, if any.
func (d Dirs) EnsureEntry() (written string, err error) {
	configs, wrappers, err := d.list()
	if err != nil {
		return "", err
	}
	var target string
	if len(configs) > 0 {
		var list []byte
		if target, list, err = chained(configs[0]); err != nil {
			return "", fmt.Errorf("%s: %w", configs[0], err)
		}
		if changed, err := replace(target, list, 0o600); err != nil {
			return "", err
		} else if changed {
			written = target
		}
	}
	return written, removeAll(slices.DeleteFunc(wrappers, func(path string) bool { return path == target })...)
}

// chained returns the file that gives a configuration Picket's entry, and its content.
func chained(path string) (target string, list []byte, err error) {
	original, err := os.ReadFile(path)
	if err != nil {
		return "", nil, err
	}
	if isList(path) {
		list, err = withEntry(original)
		return path, list, err
	}
	if list, err = asList(original); err != nil {
		return "", nil, err
	}
	if plugins, _ := parsePlugins(list); slices.ContainsFunc(plugins, plugin.isPicket) {
		return path, original, nil
	}
	list, err = withEntry(slices.Concat([]byte("{\n  "+wrapperMark+","), list[1:]))
	return strings.TrimSuffix(path, filepath.Ext(path)) + wrapperSuffix, list, err
}

// Remove takes Picket out of every configuration, and then removes the binary.
// Where picket-cni makes the pods' network it stays, and stops asking the agent.
func (d Dirs) Remove() error {
	configs, wrappers, err := d.list()
	if err != nil {
		return err
	}
	errs, stillUsed := []error{removeAll(wrappers...)}, false
	for _, path := range configs {
		used, err := removeEntry(path)
		stillUsed = stillUsed || used
		errs = append(errs, err)
	}
	if err := errors.Join(errs...); err != nil || stillUsed {
		return errors.Join(err, Receipt{Removed: true}.write(d.binary()))
	}
	return removeAll(d.binary(), receiptPath(d.binary()))
}

func removeEntry(path string) (stillUsed bool, err error) {
	data, err := os.ReadFile(path)
	if err != nil || !bytes.Contains(data, []byte(PluginName)) {
		return false, ignoreAbsent(err)
	}
	if !isList(path) {
		return true, nil
	}
	if data, stillUsed, err = withoutEntry(data); err != nil {
		return false, fmt.Errorf("%s: %w", path, err)
	}
	_, err = replace(path, data, 0o600)
	return stillUsed, err
}

// list returns the configurations in the order in which runtimes choose, and
// apart from them the wrappers.
func (d Dirs) list() (configs, wrappers []string, err error) {
	entries, err := os.ReadDir(d.Conf)
	for _, e := range entries {
		path := filepath.Join(d.Conf, e.Name())
		switch {
		case e.IsDir() || !slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(path)):
		case isWrapper(path):
			wrappers = append(wrappers, path)
		default:
			configs = append(configs, path)
		}
	}
	return configs, wrappers, ignoreAbsent(err)
}

func isList(path string) bool { return filepath.Ext(path) == ".conflist" }

func isWrapper(path string) bool {
	if !strings.HasSuffix(path, wrapperSuffix) {
		return false
	}
	data, _ := os.ReadFile(path)
	return bytes.Contains(data, []byte(wrapperMark))
}

// replace gives a file new content by rename, so that no runtime reads half of
// it. An existing file keeps its mode, and a link to it stays a link.
func replace(path string, content []byte, mode fs.FileMode) (changed bool, err error) {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return false, nil
	}
	if info, err := os.Stat(path); err == nil {
		mode = info.Mode().Perm() | mode&0o111
		if path, err = filepath.EvalSymlinks(path); err != nil {
			return false, err
		}
	}
	temp, err := os.CreateTemp(filepath.Dir(path), ".picket-*.tmp")
	if err != nil {
		return false, err
	}
	defer os.Remove(temp.Name())
	_, err = temp.Write(content)
	if err := errors.Join(err, temp.Chmod(mode), temp.Sync(), temp.Close()); err != nil {
		return false, err
	}
	return true, os.Rename(temp.Name(), path)
}

func removeAll(paths ...string) error {
	var errs []error
	for _, path := range paths {
		errs = append(errs, ignoreAbsent(os.Remove(path)))
	}
	return errors.Join(errs...)
}

func ignoreAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
