package cni

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"picket.dev/picket/pkg/bridgefilter"
	"picket.dev/picket/pkg/cniapi"
	"picket.dev/picket/pkg/cniconf"
)

// undoTimeout bounds each step of undoing a failed ADD, whose own time may be up.
const undoTimeout = 2 * time.Second

func (c *call) add(ctx context.Context) error {
	if c.conf.previous == nil && c.conf.Bridge == "" {
		return invalidConfig(`there is no previous result: put picket-cni after the plugin that makes the interface, or set "bridge"`)
	}
	box, err := openSandbox(c.args)
	if err != nil {
		return err
	}
	defer box.close()

	result := c.conf.previous
	if result == nil {
		result, err = c.bind(ctx, box)
	} else {
		err = c.enforce(ctx, box, result)
	}
	if err != nil {
		return err
	}
	return types.PrintResult(result, c.conf.CNIVersion)
}

// enforce hands each of the pod's interfaces to the agent: all, or none.
func (c *call) enforce(ctx context.Context, box *sandbox, result *current.Result) error {
	attachments, err := c.attachments(box, result)
	if err != nil {
		return err
	}
	for i, attachment := range attachments {
		if err := filterBridgeOf(box.node, attachment.HostIndex); err != nil {
			c.undoEnforce(attachments[:i])
			return err
		}
		c.log.Debug("Asking the agent to enforce", "attachment", attachment)
		if err := c.unlessUninstalled(c.agent.Add(ctx, attachment)); err != nil {
			c.undoEnforce(attachments[:i+1])
			return err
		}
	}
	return nil
}

func (c *call) undoEnforce(attachments []cniapi.Attachment) {
	for _, attachment := range attachments {
		c.undo(func(ctx context.Context) error { return c.release(ctx, attachment.IfName) })
	}
}

// undo only logs a failure: the runtime follows a failed ADD with a DEL.
func (c *call) undo(step func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.Background(), undoTimeout)
	defer cancel()
	if err := step(ctx); err != nil {
		c.log.Error("Could not undo a step of the failed ADD", "err", err)
	}
}

// del goes by container ID alone, never by the pod's name or namespace path,
// which a successor may have by now.
func (c *call) del(ctx context.Context) error {
	bound := c.conf.Bridge != ""
	if bound {
		// First, so that the interface is never up and unenforced.
		if err := deleteVeth(hostVethName(c.args.ContainerID, c.args.IfName)); err != nil {
			return err
		}
	}
	names := []string{c.args.IfName}
	if c.conf.previous != nil {
		// A result that ADD refused has no further interfaces to release.
		interfaces, _ := podInterfaces(c.conf.previous, c.args.IfName)
		for _, iface := range interfaces {
			if iface.name != c.args.IfName {
				names = append(names, iface.name)
			}
		}
	}
	// A hung agent must leave time for IPAM.
	agentCtx, cancel := context.WithTimeout(ctx, c.conf.timeout/2)
	defer cancel()
	var errs []error
	for _, name := range names {
		errs = append(errs, c.release(agentCtx, name))
	}
	return errors.Join(append(errs, c.tellIPAM(ctx, "DEL"))...)
}

// release succeeds without the agent, which sweeps vanished interfaces itself.
func (c *call) release(ctx context.Context, ifName string) error {
	err := c.agent.Delete(ctx, cniapi.Interface{ContainerID: c.args.ContainerID, IfName: ifName})
	if isUnavailable(err) {
		c.log.Debug("Leaving the release to the agent's sweep", "err", err)
		return nil
	}
	return err
}

// unlessUninstalled drops the error of an absent agent if Picket has left the
// node, so that a leftover entry cannot block pods for ever.
func (c *call) unlessUninstalled(err error) error {
	if !isUnavailable(err) {
		return err
	}
	if binary, _ := os.Executable(); !cniconf.Uninstalled(binary, c.conf.Socket) {
		return err
	}
	c.log.Warn("Picket is not installed on this node any more: no policy is enforced for new pods")
	return nil
}

func isUnavailable(err error) bool {
	coded, ok := errors.AsType[*types.Error](err)
	return ok && coded.Code == types.ErrTryAgainLater
}

func (c *call) check(ctx context.Context) error {
	if c.conf.previous == nil {
		return invalidConfig("CHECK needs prevResult")
	}
	box, err := openSandbox(c.args)
	if err != nil {
		return err
	}
	defer box.close()

	veth := hostVethName(c.args.ContainerID, c.args.IfName)
	if slices.ContainsFunc(c.conf.previous.Interfaces, func(i *current.Interface) bool { return i.Name == veth }) {
		if err := c.checkBinding(box, veth); err != nil {
			return fmt.Errorf("the pod is not wired as ADD left it: %w", err)
		}
		if err := c.tellIPAM(ctx, "CHECK"); err != nil {
			return err
		}
	}
	attachments, err := c.attachments(box, c.conf.previous)
	if err != nil {
		return err
	}
	for _, attachment := range attachments {
		if err := c.unlessUninstalled(c.agent.Check(ctx, attachment)); err != nil {
			return err
		}
	}
	return nil
}

func (c *call) gc(ctx context.Context) error {
	if c.conf.ValidAttachments == nil && c.conf.Attachments != nil {
		// IPAM plugins know only the later name.
		c.conf.ValidAttachments = c.conf.Attachments
		var keys map[string]json.RawMessage
		err := json.Unmarshal(c.args.StdinData, &keys)
		if err != nil {
			return err
		}
		keys["cni.dev/valid-attachments"] = keys["cni.dev/attachments"]
		if c.args.StdinData, err = json.Marshal(keys); err != nil {
			return err
		}
	}
	var valid []cniapi.Interface
	for _, a := range c.conf.ValidAttachments {
		valid = append(valid, cniapi.Interface{ContainerID: a.ContainerID, IfName: a.IfName})
	}
	if c.conf.Bridge != "" {
		if err := deleteStaleVeths(c.conf.Name, valid); err != nil {
			return err
		}
	}
	return errors.Join(c.tellIPAM(ctx, "GC"), c.unlessUninstalled(c.agent.Collect(ctx, c.conf.Name, valid)))
}

// status never reports limited connectivity: running pods keep their verdicts
// without the agent.
func (c *call) status(ctx context.Context) error {
	err := c.unlessUninstalled(c.agent.Status(ctx))
	if err == nil && c.conf.Bridge != "" {
		err = errors.Join(bridgefilter.Require(), c.tellIPAM(ctx, "STATUS"))
	}
	if err == nil {
		return nil
	}
	if coded, ok := errors.AsType[*types.Error](err); ok && coded.Code == types.ErrLimitedConnectivity {
		return coded
	}
	return types.NewError(types.ErrPluginNotAvailable, "picket-cni cannot start pods", err.Error())
}
