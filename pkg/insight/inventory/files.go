package inventory

import (
	"bufio"
	"bytes"
	"encoding/json"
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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"
)

// MaxFileBytes is several times a dump of the largest supported cluster.
const MaxFileBytes = 4 << 30

// Files says what to read.
type Files struct {
	// Paths are files, folders, patterns of files, or "-" for Stdin. Later objects replace earlier ones.
	Paths     []string
	Recursive bool
	Stdin     io.Reader
	// Namespace is for the objects that name none.
	Namespace string
}

// Read reads manifests and dumps, and passes over kinds that play no part.
func (f Files) Read() (*Inventory, error) {
	d := &decoder{Inventory: New(), namespace: f.Namespace}
	for _, root := range f.Paths {
		paths, err := f.expand(root)
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			data, err := ReadText(path, f.Stdin)
			if err != nil {
				return nil, err
			}
			if err := d.addFile(data); err != nil {
				return nil, fmt.Errorf("%s: %w", Title(path), err)
			}
		}
	}
	return d.Inventory, nil
}

// Title names a path in a message.
func Title(path string) string {
	if path == "-" {
		return "standard input"
	}
	return path
}

func (f Files) expand(root string) (paths []string, err error) {
	info, err := os.Stat(root)
	// As kubectl does, for the shells that leave a pattern alone.
	if matches, _ := filepath.Glob(root); err != nil && len(matches) > 0 {
		return matches, nil
	}
	if root == "-" || err != nil || !info.IsDir() {
		return []string{root}, nil
	}
	// Unlike filepath.WalkDir, this follows a root that is a link.
	err = fs.WalkDir(os.DirFS(root), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return fmt.Errorf("%s: %w", root, err)
		case entry.IsDir() && path != "." && (!f.Recursive || strings.HasPrefix(entry.Name(), ".")):
			return fs.SkipDir
		case !entry.IsDir() && slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(path)) && !strings.EqualFold(entry.Name(), "kustomization"+filepath.Ext(path)):
			paths = append(paths, filepath.Join(root, path))
		}
		return nil
	})
	if err == nil && len(paths) == 0 {
		err = fmt.Errorf("%s holds no .yaml, .yml or .json file (-R looks in its folders too)", root)
	}
	return paths, err
}

// ReadText returns a file, or for "-" standard input, as UTF-8 with no
// byte-order mark. PowerShell's ">" writes UTF-16.
func ReadText(path string, stdin io.Reader) ([]byte, error) {
	var text bytes.Buffer
	tooLarge := fmt.Errorf("%s is larger than %d GiB", Title(path), MaxFileBytes>>30)
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		info, err := file.Stat()
		if err != nil {
			return nil, err
		}
		if info.Size() > MaxFileBytes {
			return nil, tooLarge
		}
		text.Grow(int(info.Size()) + bytes.MinRead)
		stdin = file
	}
	size, err := text.ReadFrom(io.LimitReader(transform.NewReader(stdin, unicode.BOMOverride(transform.Nop)), MaxFileBytes+1))
	if size > MaxFileBytes {
		return nil, tooLarge
	}
	return text.Bytes(), err
}

func (d *decoder) addFile(data []byte) error {
	d.flaw = nil
	if utilyaml.IsJSONBuffer(data) {
		// One object is the common case, and a large one.
		if _, err := d.add(data, metav1.TypeMeta{}, 0); err == nil || json.Valid(data) {
			return err
		}
		if objects, ok := splitJSON(data); ok {
			for i, object := range objects {
				if _, err := d.add(object, metav1.TypeMeta{}, 0); err != nil {
					return fmt.Errorf("document %d: %w", i+1, err)
				}
			}
			return nil
		}
	}
	// Joining files leaves their byte-order marks at the starts of lines.
	data = bytes.ReplaceAll(data, []byte("\n\ufeff"), []byte("\n"))
	documents := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(data)))
	for number := 1; ; number++ {
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = d.addYAML(document)
		}
		if err != nil {
			return fmt.Errorf("document %d: %w", number, err)
		}
	}
}

// splitJSON reads objects that follow each other, as jq prints them.
func splitJSON(data []byte) (objects []json.RawMessage, ok bool) {
	for stream := json.NewDecoder(bytes.NewReader(data)); ; {
		var object json.RawMessage
		if err := stream.Decode(&object); err != nil {
			return objects, errors.Is(err, io.EOF)
		}
		objects = append(objects, object)
	}
}

func (d *decoder) addYAML(document []byte) error {
	data, err := yaml.YAMLToJSONStrict(document)
	if d.flaw = err; err != nil {
		if data, err = yaml.YAMLToJSON(document); err != nil {
			return err
		}
		// Strict YAML also objects to a key that overrides a merged one, which is no mistake.
		if bytes.Contains(document, []byte("<<:")) {
			d.flaw = nil
		}
	}
	if string(data) != "null" {
		_, err = d.add(data, metav1.TypeMeta{}, 0)
	}
	return err
}
