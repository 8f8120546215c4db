package insight

import (
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"
)

func TestFilesAsPeopleSaveThem(t *testing.T) {
	clean := read(t, shop)
	var objects []string
	for document := range strings.SplitSeq(clean, "---\n") {
		object, err := yaml.YAMLToJSON([]byte(document))
		if err != nil {
			t.Fatal(err)
		}
		objects = append(objects, string(object))
	}
	list := `{"apiVersion": "v1", "items": [` + strings.Join(objects, ",\n") + `], "kind": "List"}`
	listAsYAML, err := yaml.JSONToYAML([]byte(list))
	if err != nil {
		t.Fatal(err)
	}
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	if err != nil {
		t.Fatal(err)
	}
	const others = `---
{apiVersion: example.org/v1, kind: AllowList, metadata: {name: x}, spec: [1], status: ok, items: {a: b}}
---
{apiVersion: example.org/v1, kind: Deployment, metadata: {name: x}, spec: {template: 7}}
---
apiVersion: v1
kind: ConfigMap
data: {twice: a, twice: b}
`
	answers := func(t *testing.T, stdin, source string) string {
		return run(t, 0, stdin, "matrix -o json "+source) + run(t, 1, stdin, "lint "+source) + run(t, 1, stdin, "explain shop/web shop/db --port 5432 "+source)
	}
	expected := answers(t, "", "-f "+shop)
	for name, text := range map[string]string{
		"CRLF":                crlf,
		"byte-order mark":     "\ufeff" + crlf,
		"joined marks":        "\ufeff" + strings.ReplaceAll(clean, "---\n", "---\n\ufeff"),
		"UTF-16":              utf16,
		"comments":            "# top\n" + strings.ReplaceAll(clean, "---\n", "--- # next\n# Source: chart/x.yaml\n"),
		"empty documents":     "---\n\n" + strings.ReplaceAll(clean, "---\n", "---\n---\n# nothing\n---\n") + "---",
		"end markers":         strings.ReplaceAll(clean, "---\n", "...\n---\n"),
		"no last newline":     strings.TrimSpace(clean),
		"other kinds":         clean + others,
		"JSON List":           list,
		"JSON with a mark":    "\ufeff" + list,
		"JSON objects":        strings.Join(objects, "\n"),
		"JSON between dashes": strings.Join(objects, "\n---\n"),
		"YAML List":           string(listAsYAML),
	} {
		t.Run(name, func(t *testing.T) {
			for _, got := range []string{answers(t, text, "-f -"), answers(t, "", "-f "+write(t, t.TempDir(), "file", text))} {
				if got != expected {
					t.Errorf("got\n%s\nwant\n%s", got, expected)
				}
			}
		})
	}

	dir := t.TempDir()
	write(t, dir, "README.md", "not: [yaml")
	write(t, dir, "kustomization.yaml", "resources: [a.json]")
	write(t, dir, "a.json", objects[0])
	write(t, dir, "deeper/rest.yml", strings.Join(objects[1:], "\n"))
	for _, source := range []string{"-R -f " + dir, "-f " + dir + "/*.json -f " + dir + "/*/*.yml"} {
		if got := answers(t, "", source); got != expected {
			t.Errorf("%s gave\n%s", source, got)
		}
	}
}

func TestMistakesNameTheFileAndTheField(t *testing.T) {
	for message, text := range map[string]string{
		`unknown field "spec.ingress[0].form"`:   policy("p", "podSelector: {}, ingress: [{form: []}]"),
		`unknown field "spec.podselector"`:       policy("p", "podselector: {}"),
		`unknown field "ingress"`:                strings.Replace(policy("p", ""), "spec:", "ingress: [], spec:", 1),
		`key "ingress" already set`:              policy("p", "ingress: [], ingress: [{}]"),
		`spec.podSelector.matchLabels of type`:   policy("p", "podSelector: {matchLabels: {version: 1}}"),
		`spec.policyTypes[0]: "egress"`:          policy("p", "policyTypes: [egress]"),
		`spec.ingress[0].ports[0].port: "80"`:    policy("p", "ingress: [{ports: [{port: '80'}]}]"),
		`"tcp" is not TCP`:                       policy("p", "ingress: [{ports: [{protocol: tcp}]}]"),
		`"10.0.0.0" is not a CIDR`:               policy("p", "egress: [{to: [{ipBlock: {cidr: 10.0.0.0}}]}]"),
		`unknown field "spec.ingress[0].ports"`:  clusterPolicy("p", "tier: Admin, subject: {namespaces: {}}, ingress: [{action: Deny, ports: []}]"),
		`the action "Allow" is unknown`:          clusterPolicy("p", "tier: Admin, subject: {namespaces: {}}, ingress: [{action: Allow}]"),
		`Networkpolicy "p": apiVersion`:          strings.Replace(policy("p", ""), "NetworkPolicy", "Networkpolicy", 1),
		"want kind ClusterNetworkPolicy":         strings.Replace(clusterPolicy("p", ""), "NetworkPolicy", "NetworkPolcy", 1),
		`apiVersion "extensions/v1beta1" has no`: strings.Replace(policy("p", ""), "networking.k8s.io/v1", "extensions/v1beta1", 1),
		`items[0]: NetworkPolicy "p"`:            `{"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "p"}, "x": 1}]}`,
		"needs a kind and an apiVersion":         "replicas: 3",
		"document 2: yaml: line":                 policy("p", "") + "---\na: [",
		"nested more than":                       strings.Repeat(`{"apiVersion": "v1", "kind": "List", "items": [`, 20) + strings.Repeat("]}", 20),
		"no policy, pod or workload":             "# nothing\n",
	} {
		path := write(t, t.TempDir(), "bad.yaml", text)
		want(t, run(t, 2, "", "lint -f "+path), path, message)
	}
	want(t, run(t, 2, "", "lint -f missing.yaml"), "missing.yaml")
	want(t, run(t, 2, "", "lint -f "+t.TempDir()), "holds no .yaml")
	want(t, run(t, 2, read(t, shop), "diff -f - --base -"), "only once")
	want(t, run(t, 2, "", "lint -n shpo -f "+shop), `no namespace "shpo"`)
	want(t, run(t, 0, read(t, shop)+pod("far", "a", "", "10.244.1.1"), "matrix -f -"), "Warning: the files do not define the namespace far")
	foreign := strings.Replace(policy("p", "selector: all()"), "networking.k8s.io/v1", "projectcalico.org/v3", 1)
	want(t, run(t, 0, read(t, shop)+foreign, "matrix -f -"), "Warning: Picket does not enforce these", "NetworkPolicy.projectcalico.org p")
}

func TestNamesCannotSteerATerminal(t *testing.T) {
	const odd = `"a\e[2J\nb"`
	objects := pod("shop", odd, "app: "+odd, "10.244.1.9") + policy(odd, "podSelector: {}, ingress: [{from: [{podSelector: {matchLabels: {app: x}}}]}]")
	text := run(t, 0, objects, "matrix -f -") + run(t, 0, objects, "matrix -f - -o list") + run(t, 1, objects, "lint -f -") +
		run(t, 1, objects+pod("shop", "b", "app: b", "10.244.1.8"), "explain -f - 10.244.1.9 10.244.1.8 --port 1") + run(t, 1, objects, "diff -f - --base ../../../examples/tutorial/store.yaml")
	want(t, text, `"a\x1b[2J\nb"`, "!\x1b")
}
