package cniconf

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	cniversion "github.com/containernetworking/cni/pkg/version"
)

const entry = `{"type": "` + PluginName + `"}`

// plugin is an item of a list's "plugins", and where it lies in the file. Edits
// splice bytes, so that all else stays as its owner wrote it.
type plugin struct {
	Type string `json:"type"`

	start, end int
}

func (p plugin) isPicket() bool { return p.Type == PluginName }

func parsePlugins(list []byte) ([]plugin, error) {
	if err := json.Unmarshal(list, new(map[string]json.RawMessage)); err != nil {
		return nil, err
	}
	var plugins []plugin
	decoder := json.NewDecoder(bytes.NewReader(list))
	_, _ = decoder.Token() // The syntax is checked, so tokens cannot fail.
	for decoder.More() {
		key, _ := decoder.Token()
		if name, _ := key.(string); !strings.EqualFold(name, "plugins") {
			_ = decoder.Decode(new(json.RawMessage))
			continue
		}
		if token, _ := decoder.Token(); token != json.Delim('[') {
			return nil, errors.New(`"plugins" is not a list`)
		}
		plugins = nil // As for a runtime, the last of two such keys counts.
		for decoder.More() {
			var raw json.RawMessage
			_ = decoder.Decode(&raw)
			end := int(decoder.InputOffset())
			p := plugin{start: end - len(raw), end: end}
			if err := json.Unmarshal(raw, &p); err != nil {
				return nil, fmt.Errorf("plugin %d: %w", len(plugins), err)
			}
			plugins = append(plugins, p)
		}
		_, _ = decoder.Token()
	}
	if len(plugins) == 0 {
		return nil, errors.New(`"plugins" is missing or empty`)
	}
	return plugins, nil
}

// withEntry puts Picket last in a list that does not have it.
func withEntry(list []byte) ([]byte, error) {
	plugins, err := parsePlugins(list)
	if err != nil || slices.ContainsFunc(plugins, plugin.isPicket) {
		return list, err
	}
	version, err := new(cniversion.ConfigDecoder).Decode(list)
	if err != nil {
		return nil, err
	}
	if chains, _ := cniversion.GreaterThanOrEqualTo(version, "0.3.0"); !chains {
		return nil, fmt.Errorf("cniVersion %q cannot chain plugins: it must be 0.3.0 or later", version)
	}
	last := plugins[len(plugins)-1]
	before := list[:last.start]
	indent := before[len(bytes.TrimRight(before, " \t\r\n")):]
	return slices.Concat(list[:last.end], []byte(","), indent, []byte(entry), list[last.end:]), nil
}

// withoutEntry undoes withEntry. It leaves Picket where it is a list's first
// plugin, because there it makes the pod's network.
func withoutEntry(list []byte) (_ []byte, stillUsed bool, _ error) {
	plugins, err := parsePlugins(list)
	if err != nil {
		return nil, false, err
	}
	for i := len(plugins) - 1; i > 0; i-- {
		if plugins[i].isPicket() {
			list = slices.Concat(list[:plugins[i-1].end], list[plugins[i].end:])
		}
	}
	return list, plugins[0].isPicket(), nil
}

// asList turns the configuration of a single plugin into a list of one.
func asList(conf []byte) ([]byte, error) {
	var head struct {
		CNIVersion string `json:"cniVersion"`
		Name       string `json:"name"`
		Type       string `json:"type"`
	}
	if err := json.Unmarshal(conf, &head); err != nil {
		return nil, err
	}
	if head.Type == "" {
		return nil, errors.New(`"type" is missing`)
	}
	return json.MarshalIndent(map[string]any{
		"cniVersion": head.CNIVersion, "name": head.Name, "plugins": []json.RawMessage{conf},
	}, "", "  ")
}
