package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"picket.dev/picket/test/lab/tools"
)

// kernelPackage matches Debian 12's backport and Debian 13's own kernel.
var kernelPackage = regexp.MustCompile(`(?m)^linux-image-6\.12\.(\d+)\+deb\d+-cloud-amd64$`)

// kernelFiles maps "vmlinuz", and each module's name, to a path.
type kernelFiles map[string]string

// fetchKernel unpacks the newest such package into the tool cache, unless one is there.
func fetchKernel(ctx context.Context) (kernelFiles, error) {
	cache, err := tools.CacheDir()
	if err != nil {
		return nil, err
	}
	dir := filepath.Join(cache, "linux-6.12")
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		if err := download(ctx, dir); err != nil {
			return nil, err
		}
	}
	files := kernelFiles{}
	return files, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		if name, ok := strings.CutSuffix(filepath.Base(path), moduleSuffix); ok {
			files[name] = path
		} else if strings.HasPrefix(name, "vmlinuz-") {
			files["vmlinuz"] = path
		}
		return err
	})
}

func download(ctx context.Context, dir string) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(dir), "download-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	names, err := run(ctx, scratch, "apt-cache", "pkgnames", "linux-image-6.12.")
	if err != nil {
		return err
	}
	name, newest := "", -1
	for _, match := range kernelPackage.FindAllStringSubmatch(names, -1) {
		if patch, _ := strconv.Atoi(match[1]); patch > newest {
			name, newest = match[0], patch
		}
	}
	if name == "" {
		return errors.New("apt knows no 6.12 cloud kernel: this takes Debian 12 or 13 on amd64, after apt-get update")
	}
	if _, err := run(ctx, scratch, "apt-get", "download", name); err != nil {
		return err
	}
	if _, err := run(ctx, scratch, "sh", "-c", "dpkg-deb --extract *.deb root"); err != nil {
		return err
	}
	// A run beside this one may have been first.
	if err := os.Rename(filepath.Join(scratch, "root"), dir); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func run(ctx context.Context, dir, program string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}
