package tools

import (
	"context"
	"io"
	"os/exec"
	"path/filepath"
)

// Helm returns the path of helm. It is apart from Ensure because few need it.
func Helm(ctx context.Context, progress io.Writer) (string, error) {
	bin, err := tool{"helm", "helm.sh/helm/v4", installHelm}.ensure(ctx, progress)
	return filepath.Join(bin, "helm"), err
}

func installHelm(ctx context.Context, moduleDir, version, prefix string) error {
	if _, err := exec.LookPath("micromamba"); err == nil {
		return run(ctx, moduleDir, "micromamba", "create", "--yes", "--quiet", "--prefix", prefix,
			"--override-channels", "--channel", "conda-forge", "kubernetes-helm="+version[1:])
	}
	return run(ctx, moduleDir, "go", "build", "-ldflags=-s", "-o", prefix+"/bin/", "tool")
}
