package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"
)

// allocate asks the IPAM plugin for addresses.
func (c *call) allocate(ctx context.Context) (*current.Result, error) {
	out, err := c.runIPAM(ctx, "ADD")
	if err != nil {
		return nil, err
	}
	result, err := parseResult(out)
	if err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "cannot decode the result of IPAM plugin "+c.conf.IPAM.Type, err.Error())
	}
	return result, nil
}

func parseResult(data []byte) (*current.Result, error) {
	var raw map[string]any
	if err := json.Unmarshal(data, &raw); err != nil {
		return nil, err
	}
	if err := rejectNulls(raw); err != nil {
		return nil, err
	}
	result, err := create.CreateFromBytes(data)
	if err != nil {
		return nil, err
	}
	return current.NewResultFromResult(result)
}

// tellIPAM passes on a verb that has no result, if this plugin uses IPAM at all.
func (c *call) tellIPAM(ctx context.Context, verb string) error {
	if c.conf.Bridge == "" || c.conf.IPAM.Type == "" {
		return nil
	}
	_, err := c.runIPAM(ctx, verb)
	return err
}

// runIPAM stands in for the CNI library's package invoke, which links net/http.
func (c *call) runIPAM(ctx context.Context, verb string) ([]byte, error) {
	name := c.conf.IPAM.Type
	for _, dir := range filepath.SplitList(c.args.Path) {
		path, err := exec.LookPath(dir + string(filepath.Separator) + name)
		if err != nil {
			continue
		}
		cmd := exec.CommandContext(ctx, path)
		cmd.Env = append(os.Environ(), "CNI_COMMAND="+verb)
		cmd.Stdin = bytes.NewReader(c.args.StdinData)
		cmd.Stderr = os.Stderr
		cmd.WaitDelay = time.Second
		out, err := cmd.Output()
		if err == nil {
			return out, nil
		}
		if ctx.Err() != nil {
			return nil, types.NewError(types.ErrTryAgainLater, "timed out waiting for IPAM plugin "+name, "")
		}
		var coded types.Error
		if json.Unmarshal(out, &coded) != nil || coded.Msg == "" {
			return nil, fmt.Errorf("IPAM plugin %s: %w", name, err)
		}
		return nil, &coded
	}
	return nil, invalidConfig(fmt.Sprintf("IPAM plugin %q is not in %s", name, c.args.Path))
}
