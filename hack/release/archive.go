package main

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"
	"testing/fstest"
	"time"
)

// documents go into every archive, beside the kubectl plugins.
var documents = []string{"LICENSE", "README.md", "docs", "examples", "manifests"}

// archiveTime is every file's, so that the same files give the same checksum.
var archiveTime = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

func (r release) writeArchives(platforms []platform) error {
	var sums bytes.Buffer
	for _, p := range platforms {
		name := fmt.Sprintf("picket_%s_%s", r.version, p)
		files, err := r.archiveFiles(p, name)
		if err != nil {
			return err
		}
		write, extension := writeTarGz, ".tar.gz"
		if p.os == "windows" {
			write, extension = writeZip, ".zip"
		}
		var archive bytes.Buffer
		if err := write(&archive, files); err != nil {
			return err
		}
		path := filepath.Join(distDir, name+extension)
		if err := os.WriteFile(path, archive.Bytes(), 0o644); err != nil {
			return err
		}
		log.Print("Wrote ", path)
		fmt.Fprintf(&sums, "%x  %s\n", sha256.Sum256(archive.Bytes()), name+extension)
	}
	return os.WriteFile(filepath.Join(distDir, "SHA256SUMS"), sums.Bytes(), 0o644)
}

// archiveFiles lays an archive out as a built checkout is, under one folder.
func (r release) archiveFiles(p platform, root string) (fs.FS, error) {
	files := fstest.MapFS{}
	add := func(name, source string, mode fs.FileMode) error {
		data, err := os.ReadFile(source)
		name = root + "/" + filepath.ToSlash(name)
		files[name] = &fstest.MapFile{Data: data, Mode: mode, ModTime: archiveTime}
		for dir := filepath.Dir(name); dir != "."; dir = filepath.Dir(dir) {
			files[filepath.ToSlash(dir)] = &fstest.MapFile{Mode: fs.ModeDir | 0o755, ModTime: archiveTime}
		}
		return err
	}
	for _, document := range documents {
		err := filepath.WalkDir(document, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() || strings.HasSuffix(path, ".go") {
				return err
			}
			return add(path, path, 0o644)
		})
		if err != nil {
			return nil, err
		}
	}
	plugins, _ := fs.Glob(os.DirFS("cmd"), "kubectl-*")
	dir, err := r.compile(p, plugins...)
	if err != nil {
		return nil, err
	}
	for _, plugin := range plugins {
		if p.os == "windows" {
			plugin += ".exe"
		}
		if err := add("bin/"+plugin, filepath.Join(dir, plugin), 0o755); err != nil {
			return nil, err
		}
	}
	return files, nil
}

func writeTarGz(out io.Writer, files fs.FS) error {
	compressed := gzip.NewWriter(out)
	archive := tar.NewWriter(compressed)
	return errors.Join(archive.AddFS(files), archive.Close(), compressed.Close())
}

func writeZip(out io.Writer, files fs.FS) error {
	archive := zip.NewWriter(out)
	return errors.Join(archive.AddFS(files), archive.Close())
}
