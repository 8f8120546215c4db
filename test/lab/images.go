package lab

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/sync/errgroup"

	"picket.dev/picket/hack/image"
)

// BusyboxImage is on every node that runs kubelet. It sleeps unless told otherwise.
const BusyboxImage = "lab.invalid/busybox:1"

// Busybox describes BusyboxImage, as a base for others.
func (l *Lab) Busybox(ctx context.Context) (image.Spec, error) {
	applets, err := l.Control.Run(ctx, "busybox", "--list")
	if err != nil {
		return image.Spec{}, fmt.Errorf("%w (run hack/prepare-machine.sh cluster)", err)
	}
	spec := image.Spec{
		Programs: map[string]string{"/bin/busybox": findProgram(l.path, "busybox")},
		Links:    map[string]string{},
		Config:   v1.Config{Cmd: []string{"sleep", "inf"}, Env: []string{"PATH=/bin"}, StopSignal: "SIGKILL"},
	}
	for applet := range strings.FieldsSeq(applets) {
		spec.Links["/bin/"+applet] = "busybox"
	}
	delete(spec.Links, "/bin/busybox")
	return spec, nil
}

// LoadImage builds an image and gives it to every node's containerd.
func (l *Lab) LoadImage(ctx context.Context, reference string, spec image.Spec) error {
	tag, err := name.NewTag(reference)
	if err != nil {
		return err
	}
	built, err := spec.Build(runtime.GOARCH)
	if err != nil {
		return err
	}
	archive := filepath.Join(l.Dir, strings.ReplaceAll(reference, "/", "_")+".tar")
	defer os.Remove(archive)
	if err := tarball.WriteToFile(archive, tag, built); err != nil {
		return err
	}
	return l.ImportImage(ctx, archive)
}

// ImportImage gives every node's containerd the image in an archive.
func (l *Lab) ImportImage(ctx context.Context, archive string) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, node := range l.Nodes {
		group.Go(func() error {
			_, err := node.Run(ctx, "ctr", "--namespace=k8s.io", "images", "import", archive)
			return err
		})
	}
	return group.Wait()
}

// startRuntimes starts each node's containerd, with BusyboxImage.
func (l *Lab) startRuntimes(ctx context.Context) error {
	for _, node := range l.Nodes {
		if err := node.startContainerd(ctx); err != nil {
			return err
		}
	}
	busybox, err := l.Busybox(ctx)
	if err != nil {
		return err
	}
	return l.LoadImage(ctx, BusyboxImage, busybox)
}

// InstallPicket does as an operator would on a lab with kubelets: it loads the
// image that `make image` wrote, and runs kubectl picket install.
func (l *Lab) InstallPicket(ctx context.Context, flags ...string) error {
	if err := l.ImportImage(ctx, l.Path("dist/picket.tar")); err != nil {
		return fmt.Errorf("%w (run make image)", err)
	}
	_, err := l.Kubectl(ctx, append([]string{"picket", "install"}, flags...)...)
	return err
}
