package cni

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/utils"
	cniversion "github.com/containernetworking/cni/pkg/version"

	"picket.dev/picket/pkg/cniapi"
)

// config is the plugin's entry in a network configuration.
type config struct {
	types.PluginConf
	Socket   string `json:"socket"`
	Timeout  string `json:"timeout"`
	LogLevel string `json:"logLevel"`
	LogFile  string `json:"logFile"`

	// The keys of bridge binding, spelled as the reference bridge plugin's are.
	Bridge        string `json:"bridge"`
	MTU           int    `json:"mtu"`
	IsGateway     bool   `json:"isGateway"`
	HairpinMode   bool   `json:"hairpinMode"`
	RuntimeConfig struct {
		MAC string `json:"mac"`
	} `json:"runtimeConfig"`

	// Attachments is the name that the text of specification 1.1.0 first gave
	// to ValidAttachments. Overlooking it would release live pods.
	Attachments []types.GCAttachment `json:"cni.dev/attachments"`

	timeout  time.Duration
	logLevel slog.Level
	// previous is nil if there is no previous result.
	previous *current.Result
}

func parseConfig(data []byte) (*config, error) {
	conf := &config{Socket: cniapi.DefaultSocket, Timeout: "30s", LogLevel: "info", HairpinMode: true}
	if err := json.Unmarshal(data, conf); err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "cannot decode the picket-cni configuration", err.Error())
	}
	if err := conf.complete(); err != nil {
		return nil, invalidConfig(err.Error())
	}
	if err := conf.parsePrevious(); err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "cannot decode prevResult", err.Error())
	}
	return conf, nil
}

func invalidConfig(cause string) error {
	return types.NewError(types.ErrInvalidNetworkConfig, "invalid picket-cni configuration", cause)
}

// complete checks the keys and derives the typed fields.
func (c *config) complete() (err error) {
	if c.timeout, err = time.ParseDuration(c.Timeout); err != nil || c.timeout <= 0 || c.timeout > cniapi.MaxTimeout {
		return fmt.Errorf(`timeout %q is not a duration such as "30s", above 0 and up to %v`, c.Timeout, cniapi.MaxTimeout)
	}
	if c.logLevel.UnmarshalText([]byte(c.LogLevel)) != nil {
		return fmt.Errorf("logLevel %q is not debug, info, warn or error", c.LogLevel)
	}
	if !filepath.IsAbs(c.Socket) {
		return fmt.Errorf("socket %q is not an absolute path", c.Socket)
	}
	if c.Bridge == "" {
		return nil
	}
	if err := utils.ValidateInterfaceName(c.Bridge); err != nil {
		return fmt.Errorf("bridge %q: %w", c.Bridge, err)
	}
	if c.MTU != 0 && (c.MTU < 68 || c.MTU > 65535) {
		return fmt.Errorf("mtu %d is not between 68 and 65535", c.MTU)
	}
	if strings.ContainsRune(c.IPAM.Type, filepath.Separator) {
		return fmt.Errorf("ipam.type %q is a path, not a plugin's name", c.IPAM.Type)
	}
	return nil
}

func (c *config) parsePrevious() (err error) {
	if c.RawPrevResult == nil {
		return nil
	}
	if err := rejectNulls(c.RawPrevResult); err != nil {
		return err
	}
	if err := cniversion.ParsePrevResult(&c.PluginConf); err != nil {
		return err
	}
	c.previous, err = current.NewResultFromResult(c.PrevResult)
	return err
}

// rejectNulls keeps null list items from the library, which dereferences them.
func rejectNulls(result map[string]any) error {
	for key, value := range result {
		if list, ok := value.([]any); ok && slices.Contains(list, nil) {
			return errors.New(key + " holds a null")
		}
	}
	return nil
}

// podArgs is what a Kubernetes runtime puts in CNI_ARGS.
type podArgs struct {
	namespace, name, uid, mac string
}

// parsePodArgs ignores unknown keys, which belong to the chain's other plugins.
func parsePodArgs(args string) (podArgs, error) {
	var pod podArgs
	for pair := range strings.SplitSeq(args, ";") {
		key, value, ok := strings.Cut(pair, "=")
		if !ok && pair != "" {
			return pod, invalidArgs(fmt.Sprintf("%q is not KEY=VALUE", pair))
		}
		switch key {
		case "K8S_POD_NAMESPACE":
			pod.namespace = value
		case "K8S_POD_NAME":
			pod.name = value
		case "K8S_POD_UID":
			pod.uid = value
		case "MAC":
			pod.mac = value
		}
	}
	return pod, nil
}

// isKubernetes is false for a container of Podman or nerdctl, say. Podman sets
// K8S_POD_NAME too, but no namespace.
func (p podArgs) isKubernetes() bool {
	return p.name != "" && p.namespace != ""
}

func invalidArgs(cause string) error {
	return types.NewError(types.ErrInvalidEnvironmentVariables, "invalid CNI_ARGS", cause)
}
