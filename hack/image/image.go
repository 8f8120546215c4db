// Package image makes container images from files, with no container engine.
package image

import (
	"archive/tar"
	"bytes"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// Spec describes a Linux image of one layer. Paths in the image are absolute.
type Spec struct {
	// Programs maps a path in the image to the file that is copied there.
	Programs map[string]string
	// Links maps a path in the image to the target of a symbolic link.
	Links  map[string]string
	Config v1.Config
}

// Build returns the image for an architecture. The same files give the same digest.
func (s Spec) Build(arch string) (v1.Image, error) {
	content, err := s.layer()
	if err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(content)), nil
	}, tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: arch, Config: s.Config, RootFS: v1.RootFS{Type: "layers"}})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}

func (s Spec) layer() ([]byte, error) {
	var out bytes.Buffer
	archive := tar.NewWriter(&out)
	header := func(kind byte, path string) *tar.Header {
		return &tar.Header{Typeflag: kind, Name: strings.TrimPrefix(path, "/"), Mode: 0o755}
	}
	for _, path := range slices.Sorted(maps.Keys(s.Programs)) {
		data, err := os.ReadFile(s.Programs[path])
		if err != nil {
			return nil, err
		}
		h := header(tar.TypeReg, path)
		h.Size = int64(len(data))
		if err := archive.WriteHeader(h); err != nil {
			return nil, err
		}
		if _, err := archive.Write(data); err != nil {
			return nil, err
		}
	}
	for _, path := range slices.Sorted(maps.Keys(s.Links)) {
		h := header(tar.TypeSymlink, path)
		h.Linkname = s.Links[path]
		if err := archive.WriteHeader(h); err != nil {
			return nil, err
		}
	}
	err := archive.Close()
	return out.Bytes(), err
}
