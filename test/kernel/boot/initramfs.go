package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"picket.dev/picket/test/lab/tools"
)

// buildInitramfs lays out a checkout and a tool cache with just what a lab
// without a control plane uses.
func buildInitramfs(ctx context.Context, scratch string, kernel kernelFiles, test string, flags []string) (string, error) {
	checkout, err := tools.Checkout()
	if err != nil {
		return "", err
	}
	dirs, err := tools.Ensure(ctx, os.Stderr)
	if err != nil {
		return "", err
	}
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	arguments, err := json.Marshal(flags)
	if err != nil {
		return "", err
	}
	files := map[string]string{initPath: self, testPath: test, flagsPath: filepath.Join(scratch, "flags")}
	if err := os.WriteFile(files[flagsPath], arguments, 0o644); err != nil {
		return "", err
	}
	for _, name := range modules {
		if files[modulePath(name)] = kernel[name]; kernel[name] == "" {
			return "", fmt.Errorf("the kernel has no module %s", name)
		}
	}
	for _, name := range []string{"bin/picket-agent", "bin/picket-cni", "hack/tools/cni/go.mod", "hack/tools/etcd/go.mod", "hack/tools/kubernetes/go.mod"} {
		files[filepath.Join(guestCheckout, name)] = filepath.Join(checkout, name)
	}
	for bin, names := range map[string][]string{
		dirs.CNI:        {tools.CompleteMarker, "bin/ptp", "bin/bridge", "bin/host-local"},
		dirs.Etcd:       {tools.CompleteMarker},
		dirs.Kubernetes: {tools.CompleteMarker},
	} {
		prefix := filepath.Dir(bin)
		for _, name := range names {
			files[filepath.Join(guestCache, filepath.Base(prefix), name)] = filepath.Join(prefix, name)
		}
	}

	root := filepath.Join(scratch, "root")
	for path, source := range files {
		if _, err := os.Stat(source); err != nil {
			return "", err
		}
		link := filepath.Join(root, path)
		if err := os.MkdirAll(filepath.Dir(link), 0o755); err != nil {
			return "", err
		}
		if err := os.Symlink(source, link); err != nil {
			return "", err
		}
	}
	_, err = run(ctx, root, "sh", "-c", "find . | cpio --create --format=newc --dereference --owner=0:0 --io-size=65536 >../initramfs")
	return filepath.Join(scratch, "initramfs"), err
}
