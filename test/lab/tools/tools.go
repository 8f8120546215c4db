// Package tools provides the outside programs that the lab runs: Kubernetes,
// etcd and the reference CNI plugins. They are cached outside the checkout.
package tools

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/mod/modfile"
	"golang.org/x/sys/unix"
)

// CacheEnv names the variable that overrides the cache folder. It lets root
// use what an ordinary user has built.
const CacheEnv = "PICKET_CACHE"

// CompleteMarker is the file, beside a tool's bin, that says it is all there.
const CompleteMarker = ".complete"

// Dirs are the folders that hold the programs.
type Dirs struct {
	Kubernetes, Etcd, CNI string
}

// A tool is pinned by the module hack/tools/<name>, through one requirement.
type tool struct {
	name, module string
	install      func(ctx context.Context, moduleDir, version, prefix string) error
}

// Ensure installs whatever the cache lacks. It is safe across processes.
func Ensure(ctx context.Context, progress io.Writer) (dirs Dirs, err error) {
	if dirs.Kubernetes, err = (tool{"kubernetes", "k8s.io/kubernetes", installKubernetes}).ensure(ctx, progress); err != nil {
		return dirs, err
	}
	if dirs.Etcd, err = (tool{"etcd", "go.etcd.io/etcd/server/v3", installEtcd}).ensure(ctx, progress); err != nil {
		return dirs, err
	}
	dirs.CNI, err = tool{"cni", "github.com/containernetworking/plugins", installCNI}.ensure(ctx, progress)
	return dirs, err
}

// Checkout returns the root of the checkout that holds the working directory.
func Checkout() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "hack/tools/etcd/go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", errors.New("the working directory is not inside a checkout of Picket")
}

// CacheDir returns the folder in which tools are kept.
func CacheDir() (string, error) {
	if dir := os.Getenv(CacheEnv); dir != "" {
		return filepath.Abs(dir)
	}
	dir, err := os.UserCacheDir()
	return filepath.Join(dir, "picket"), err
}

func (t tool) ensure(ctx context.Context, progress io.Writer) (string, error) {
	root, err := Checkout()
	if err != nil {
		return "", err
	}
	moduleDir := filepath.Join(root, "hack/tools", t.name)
	version, err := pinnedVersion(moduleDir, t.module)
	if err != nil {
		return "", err
	}
	return t.ensureVersion(ctx, progress, moduleDir, version)
}

func (t tool) ensureVersion(ctx context.Context, progress io.Writer, moduleDir, version string) (string, error) {
	cache, err := CacheDir()
	if err != nil {
		return "", err
	}
	prefix := filepath.Join(cache, t.name+"-"+version)
	bin, marker := filepath.Join(prefix, "bin"), filepath.Join(prefix, CompleteMarker)
	if _, err := os.Stat(marker); err == nil {
		return bin, nil
	}

	defer report(progress, fmt.Sprintf("Installing %s %s in %s (once)", t.name, version, prefix))()
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return "", err
	}
	lock, err := os.Create(prefix + ".lock")
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", fmt.Errorf("lock %s: %w", lock.Name(), err)
	}
	if _, err := os.Stat(marker); err == nil {
		return bin, nil
	}
	if err := os.RemoveAll(prefix); err != nil {
		return "", err
	}
	if err := t.install(ctx, moduleDir, version, prefix); err != nil {
		return "", fmt.Errorf("install %s: %w", t.name, err)
	}
	return bin, os.WriteFile(marker, nil, 0o644)
}

func pinnedVersion(moduleDir, module string) (string, error) {
	path := filepath.Join(moduleDir, "go.mod")
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	file, err := modfile.ParseLax(path, data, nil)
	if err != nil {
		return "", err
	}
	for _, r := range file.Require {
		if r.Mod.Path == module {
			return r.Mod.Version, nil
		}
	}
	return "", fmt.Errorf("%s does not require %s", path, module)
}

// report announces a slow job, and shows that it is alive until stop is called.
func report(w io.Writer, job string) (stop func()) {
	fmt.Fprintln(w, job)
	start, done := time.Now(), make(chan struct{})
	go func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(20 * time.Second):
				fmt.Fprintf(w, "  still working after %s\n", time.Since(start).Round(time.Second))
			}
		}
	}()
	return func() { done <- struct{}{} }
}

func installKubernetes(ctx context.Context, moduleDir, version, prefix string) error {
	if _, err := exec.LookPath("micromamba"); err == nil {
		return run(ctx, moduleDir, "micromamba", "create", "--yes", "--quiet", "--prefix", prefix,
			"--override-channels", "--channel", "conda-forge",
			"kubernetes-server="+version[1:], "kubernetes-client="+version[1:])
	}
	// Unstamped programs call themselves v0.0.0.
	return run(ctx, moduleDir, "go", "build", "-ldflags=-s -X k8s.io/component-base/version.gitVersion="+version,
		"-o", prefix+"/bin/", "tool")
}

func installEtcd(ctx context.Context, moduleDir, _, prefix string) error {
	if err := run(ctx, moduleDir, "go", "build", "-ldflags=-s", "-o", prefix+"/bin/", "tool"); err != nil {
		return err
	}
	return os.Rename(prefix+"/bin/server", prefix+"/bin/etcd")
}

func installCNI(ctx context.Context, moduleDir, _, prefix string) error {
	return run(ctx, moduleDir, "go", "build", "-ldflags=-s", "-o", prefix+"/bin/", "tool")
}

func run(ctx context.Context, dir, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, bytes.TrimSpace(out))
	}
	return nil
}
