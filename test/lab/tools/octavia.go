package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// ErrNoOctavia is Octavia's error on a system whose packages it does not know.
var ErrNoOctavia = errors.New("they need Debian 12, for its packages of Octavia 11")

// Octavia returns a PYTHONPATH with which /usr/bin/python3 runs Debian's Octavia.
// The packages are only unpacked, so that no service starts and the machine stays as it is.
func Octavia(ctx context.Context, progress io.Writer) (string, error) {
	if release, _ := os.ReadFile("/etc/debian_version"); !strings.HasPrefix(string(release), "12.") {
		return "", ErrNoOctavia
	}
	bin, err := tool{name: "octavia", install: unpackOctavia}.ensureVersion(ctx, progress, "", "11")
	return filepath.Join(bin, "../usr/lib/python3/dist-packages"), err
}

func unpackOctavia(ctx context.Context, _, _, prefix string) error {
	plan, err := exec.CommandContext(ctx, "apt-get", "install", "--simulate", "--reinstall", "--no-install-recommends", "python3-octavia").CombinedOutput()
	if err != nil {
		return fmt.Errorf("apt-get: %w (run apt-get update)\n%s", err, plan)
	}
	download := []string{"download", "-qq"}
	for line := range strings.Lines(string(plan)) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == "Inst" {
			download = append(download, words[1])
		}
	}
	archives := filepath.Join(prefix, "archives")
	if err := os.MkdirAll(archives, 0o755); err != nil {
		return err
	}
	if err := run(ctx, archives, "apt-get", download...); err != nil {
		return err
	}
	files, _ := filepath.Glob(filepath.Join(archives, "*.deb"))
	for _, file := range files {
		if err := run(ctx, archives, "dpkg-deb", "--extract", file, prefix); err != nil {
			return err
		}
	}
	return os.RemoveAll(archives)
}
