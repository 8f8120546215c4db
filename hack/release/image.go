package main

import (
	"errors"
	"fmt"
	"log"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"picket.dev/picket/hack/image"
)

var imageCommands = []string{"controller", "agent", "cni"}

func (r release) image(p platform) (v1.Image, error) {
	if p.os != "linux" {
		return nil, fmt.Errorf("the image is for linux, not %s", p.os)
	}
	dir, err := r.compile(p, imageCommands...)
	if err != nil {
		return nil, err
	}
	spec := image.Spec{Programs: map[string]string{}, Config: v1.Config{
		User: "65532:65532",
		Env:  []string{"PATH=/"},
		Labels: map[string]string{
			"org.opencontainers.image.title":   "picket",
			"org.opencontainers.image.version": r.version,
		},
	}}
	for _, command := range imageCommands {
		spec.Programs["/picket-"+command] = filepath.Join(dir, command)
	}
	return spec.Build(p.arch)
}

// saveImage writes an archive that ctr, docker, podman and kind can load.
func (r release) saveImage(reference string, platforms []platform) error {
	tag, err := name.NewTag(reference)
	if err != nil {
		return fmt.Errorf("IMAGE: %w", err)
	}
	if len(platforms) != 1 {
		return errors.New("an image archive holds one platform")
	}
	built, err := r.image(platforms[0])
	if err != nil {
		return err
	}
	path := filepath.Join(distDir, "picket.tar")
	if err := tarball.WriteToFile(path, tag, built); err != nil {
		return err
	}
	log.Printf("Wrote %s to %s", reference, path)
	return nil
}

// pushImage uses the credentials of docker login or podman login.
func (r release) pushImage(reference string, platforms []platform) error {
	tag, err := name.NewTag(reference, name.StrictValidation)
	if err != nil {
		return fmt.Errorf("set IMAGE to REGISTRY/NAME:TAG: %w", err)
	}
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for _, p := range platforms {
		built, err := r.image(p)
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add:        built,
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: p.os, Architecture: p.arch}},
		})
	}
	if err := remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return err
	}
	digest, err := index.Digest()
	if err == nil {
		log.Printf("Pushed %s@%s", tag, digest)
	}
	return err
}
