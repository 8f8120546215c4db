package addons

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/text/encoding/unicode"
)

func configMap(name string) string {
	return "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: " + name + "\n"
}

func TestRead(t *testing.T) {
	windows := strings.ReplaceAll("---\n"+configMap("a")+"---\n# nothing\n---\n"+configMap("b"), "\n", "\r\n")
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
	const asJSON = `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "namespace": "own"}}`
	for name, c := range map[string]struct {
		files map[string]string
		want  string
	}{
		"folders":          {map[string]string{"2.YML": configMap("b"), "1/x.yaml": configMap("a"), "empty.yaml": "", "README.md": "{"}, "[ns/a ns/b]"},
		"hidden":           {map[string]string{"a.yaml": configMap("a"), "._a.yaml": "\x00", ".github/ci.yml": "on: push"}, "[ns/a]"},
		"Notepad":          {map[string]string{"a.yaml": "\ufeff" + windows}, "[ns/a ns/b]"},
		"PowerShell":       {map[string]string{"a.yaml": utf16}, "[ns/a ns/b]"},
		"JSON":             {map[string]string{"a.json": "\ufeff" + asJSON}, "[own/a]"},
		"a list":           {map[string]string{"a.json": `{"apiVersion": "v1", "kind": "List", "items": [` + asJSON + "]}"}, "[own/a]"},
		"nothing":          {map[string]string{"README.md": ""}, "holds no object"},
		"twice":            {map[string]string{"a.yaml": configMap("a"), "b.yaml": configMap("a")}, "configmap/a is in both"},
		"no name":          {map[string]string{"a.yaml": configMap("a") + "---\n" + configMap("")}, "a.yaml: object 2 needs"},
		"a chart's values": {map[string]string{"values.yaml": "password: hunter2"}, "values.yaml: document 1 has no kind"},
		"bad YAML":         {map[string]string{"a.yaml": configMap("a") + "---\nkind: [\n"}, "a.yaml: document 2"},
		"kustomize":        {map[string]string{"kustomization.yaml": "resources: []"}, "kubectl kustomize"},
	} {
		t.Run(name, func(t *testing.T) {
			files, dir := fstest.MapFS{}, t.TempDir()
			for path, text := range c.files {
				files[path] = &fstest.MapFile{Data: []byte(text)}
			}
			link := filepath.Join(t.TempDir(), "link")
			if err := errors.Join(os.CopyFS(dir, files), os.Symlink(dir, link)); err != nil {
				t.Fatal(err)
			}
			objects, err := Read(link, "ns")
			var names []string
			for _, object := range objects {
				names = append(names, object.GetNamespace()+"/"+object.GetName())
			}
			got := fmt.Sprint(names)
			if err != nil {
				got = err.Error()
			}
			if !strings.Contains(got, c.want) || strings.Contains(got, "hunter2") {
				t.Errorf("got %s, want %s", got, c.want)
			}
		})
	}
}
