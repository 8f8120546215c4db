// Package cni is the picket-cni plugin. It runs once for every pod's start, so
// it imports neither net/http nor Kubernetes' libraries, whose initialisation
// would take longer than its work.
package cni

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	cniversion "github.com/containernetworking/cni/pkg/version"

	"picket.dev/picket/pkg/cniapi"
	"picket.dev/picket/pkg/version"
)

// call is one run of the plugin.
type call struct {
	args  *skel.CmdArgs
	conf  *config
	agent cniapi.Agent
	log   *slog.Logger
}

// errorResult adds the version, which the specification asks for and the
// library leaves out.
type errorResult struct {
	CNIVersion string `json:"cniVersion"`
	*types.Error
}

// Main runs the verb that the environment names, and returns the exit status.
func Main() int {
	failure := errorResult{CNIVersion: cniversion.Current()}
	verb := func(do func(*call, context.Context) error) func(*skel.CmdArgs) error {
		return func(args *skel.CmdArgs) error {
			// skel has decoded it once already.
			failure.CNIVersion, _ = new(cniversion.ConfigDecoder).Decode(args.StdinData)
			return run(args, do)
		}
	}
	failure.Error = skel.PluginMainFuncsWithError(skel.CNIFuncs{
		Add:    verb((*call).add),
		Del:    verb((*call).del),
		Check:  verb((*call).check),
		GC:     verb((*call).gc),
		Status: verb((*call).status),
	}, cniversion.PluginSupports("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"), "CNI plugin picket-cni "+version.Version)
	if failure.Error == nil {
		return 0
	}
	if err := json.NewEncoder(os.Stdout).Encode(failure); err != nil {
		fmt.Fprintln(os.Stderr, failure.Error, err)
	}
	return 1
}

func run(args *skel.CmdArgs, do func(*call, context.Context) error) error {
	conf, err := parseConfig(args.StdinData)
	if err != nil {
		return err
	}
	c := &call{args: args, conf: conf, agent: cniapi.Client{Socket: conf.Socket}}
	c.log = newLogger(conf).With("command", os.Getenv("CNI_COMMAND"), "containerID", args.ContainerID, "ifName", args.IfName)

	ctx, cancel := context.WithTimeout(context.Background(), conf.timeout)
	defer cancel()
	start := time.Now()
	c.log.Debug("Called", "network", conf.Name, "netns", args.Netns, "args", args.Args)
	if err := do(c, ctx); err != nil {
		c.log.Error("Failed", "err", err)
		return err
	}
	c.log.Debug("Done", "took", time.Since(start))
	return nil
}

// newLogger leaves the log file open until the process ends. A log that cannot
// be written is no reason to keep a pod from starting.
func newLogger(conf *config) *slog.Logger {
	var out io.Writer = os.Stderr
	if conf.LogFile != "" {
		file, err := os.OpenFile(conf.LogFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
		if err != nil {
			fmt.Fprintln(os.Stderr, "picket-cni: logging here instead:", err)
		} else {
			out = file
		}
	}
	return slog.New(slog.NewTextHandler(out, &slog.HandlerOptions{Level: conf.logLevel}))
}
