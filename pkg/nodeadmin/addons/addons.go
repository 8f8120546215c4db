// Package addons reads a folder of manifests.
package addons

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"k8s.io/apimachinery/pkg/runtime"

	"picket.dev/picket/pkg/apply"
)

// maxFileSize is several times that of the largest bundles of CRDs.
const maxFileSize = 64 << 20

// Read returns the objects in the YAML and JSON files in and below a folder, in
// the order of their paths. It gives the namespace to each that has none.
func Read(dir, namespace string) ([]*apply.Object, error) {
	var objects []*apply.Object
	sources := map[string]string{}
	// The final separator makes the walk enter a link to a folder, and refuse a file.
	root := filepath.Clean(dir) + string(filepath.Separator)
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == root {
			return err
		}
		hidden := strings.HasPrefix(entry.Name(), ".")
		if hidden && entry.IsDir() {
			return filepath.SkipDir
		}
		if hidden || entry.IsDir() || !slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(path))) {
			return nil
		}
		found, err := readFile(path)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		for _, object := range found {
			if object.GetNamespace() == "" {
				object.SetNamespace(namespace) // The server ignores it on a cluster-wide kind.
			}
			// The second would silently undo the fields of the first.
			key := object.GetNamespace() + " " + apply.Name(object)
			if other, twice := sources[key]; twice {
				return fmt.Errorf("%s is in both %s and %s", apply.Name(object), other, path)
			}
			sources[key] = path
		}
		objects = append(objects, found...)
		return nil
	})
	if err == nil && len(objects) == 0 {
		err = fmt.Errorf("%s holds no object in a .yaml, .yml or .json file", dir)
	}
	return objects, err
}

func readFile(path string) ([]*apply.Object, error) {
	switch info, err := os.Stat(path); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular() || info.Size() > maxFileSize:
		return nil, fmt.Errorf("not a regular file of at most %d MiB", maxFileSize>>20)
	case strings.HasPrefix(info.Name(), "kustomization."):
		return nil, errors.New("this folder is a kustomization: apply the output of kubectl kustomize instead")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	// Windows tools write a byte-order mark, and PowerShell UTF-16.
	text, err := io.ReadAll(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	if err != nil {
		return nil, err
	}
	documents, err := apply.Decode(text)
	if err != nil {
		return nil, withoutDocument(err)
	}
	var objects []*apply.Object
	add := func(item runtime.Object) error {
		object := item.(*apply.Object)
		if object.GetAPIVersion() == "" || object.GetKind() == "" || object.GetName() == "" {
			return fmt.Errorf("object %d needs an apiVersion, a kind and a metadata.name", len(objects)+1)
		}
		objects = append(objects, object)
		return nil
	}
	for _, document := range documents {
		if document.IsList() && strings.HasSuffix(document.GetKind(), "List") {
			err = document.EachListItem(add)
		} else {
			err = add(document)
		}
		if err != nil {
			return nil, err
		}
	}
	return objects, nil
}

// withoutDocument shortens the decoder's error for a missing kind, which quotes
// the whole document. That may be a Secret, or a chart's values.
func withoutDocument(err error) error {
	if before, _, found := strings.Cut(err.Error(), "Object 'Kind' is missing"); found {
		document, _, _ := strings.Cut(before, ":")
		return fmt.Errorf("%s has no kind", document)
	}
	return err
}
