package cniapi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/utils"
)

// MaxTimeout is the longest that the agent works on one request.
const MaxTimeout = 10 * time.Minute

const (
	// maxMessageBytes leaves room for a Collect that lists 10,000 sandboxes.
	maxMessageBytes = 2 << 20
	maxNameBytes    = 253
)

type verb string

const (
	verbAdd     verb = "add"
	verbDelete  verb = "delete"
	verbCheck   verb = "check"
	verbCollect verb = "collect"
	verbStatus  verb = "status"
)

// request is one call. Unknown fields are ignored, because plugin and agent
// differ in version during an upgrade.
type request struct {
	Verb verb `json:"verb"`
	// Timeout is how long the client will wait, in nanoseconds.
	Timeout time.Duration `json:"timeout,omitempty"`
	// Attachment holds only the Interface for a delete, and only the Network
	// for a collect.
	Attachment Attachment  `json:"attachment,omitzero"`
	Valid      []Interface `json:"valid,omitempty"`
}

// response states success, so that no stray JSON object can pass for it.
type response struct {
	OK    bool         `json:"ok"`
	Error *types.Error `json:"error,omitempty"`
}

// decode reads one JSON value without waiting for the end of the stream.
func decode(r io.Reader, into any) error {
	limited := &io.LimitedReader{R: r, N: maxMessageBytes}
	err := json.NewDecoder(limited).Decode(into)
	if err != nil && limited.N == 0 {
		return fmt.Errorf("message is larger than %d bytes", maxMessageBytes)
	}
	return err
}

func readRequest(r io.Reader) (request, error) {
	var req request
	if err := decode(r, &req); err != nil {
		return req, types.NewError(types.ErrDecodingFailure, "malformed request to picket-agent", err.Error())
	}
	if err := req.validate(); err != nil {
		return req, types.NewError(types.ErrInvalidEnvironmentVariables, "invalid request to picket-agent", err.Error())
	}
	if req.Timeout <= 0 || req.Timeout > MaxTimeout {
		req.Timeout = MaxTimeout
	}
	return req, nil
}

func (r request) validate() error {
	switch r.Verb {
	case verbAdd, verbCheck:
		return r.Attachment.validate()
	case verbDelete:
		return r.Attachment.Interface.validate()
	case verbCollect:
		return validateName("network", r.Attachment.Network)
	case verbStatus:
		return nil
	}
	return fmt.Errorf("unknown verb %.40q", r.Verb)
}

// call runs a valid request.
func (r request) call(ctx context.Context, agent Agent) error {
	switch r.Verb {
	case verbAdd:
		return agent.Add(ctx, r.Attachment)
	case verbCheck:
		return agent.Check(ctx, r.Attachment)
	case verbDelete:
		return agent.Delete(ctx, r.Attachment.Interface)
	case verbCollect:
		return agent.Collect(ctx, r.Attachment.Network, r.Valid)
	default:
		return agent.Status(ctx)
	}
}

// validate applies CNI's rules, which also make both fields safe in a file name.
func (i Interface) validate() error {
	if err := validateName("containerID", i.ContainerID); err != nil {
		return err
	}
	if err := utils.ValidateContainerID(i.ContainerID); err != nil {
		return err
	}
	if err := utils.ValidateInterfaceName(i.IfName); err != nil {
		return err
	}
	return nil
}

func (a Attachment) validate() error {
	err := errors.Join(
		a.Interface.validate(),
		validateName("network", a.Network),
		validateName("podNamespace", a.PodNamespace),
		validateName("podName", a.PodName),
	)
	switch {
	case err != nil:
		return err
	case len(a.PodUID) > maxNameBytes:
		return validateName("podUID", a.PodUID)
	case a.HostIndex < 0 || a.HostIndex != int(int32(a.HostIndex)):
		return fmt.Errorf("hostIndex %d is no interface index", a.HostIndex)
	case len(a.IPs) == 0:
		return errors.New("ips is empty")
	}
	for _, ip := range a.IPs {
		if !isUnicast(ip) {
			return fmt.Errorf("%.60q is not a plain unicast address", ip)
		}
	}
	return nil
}

func isUnicast(ip netip.Addr) bool {
	return (ip.IsGlobalUnicast() || ip.IsLinkLocalUnicast()) && !ip.Is4In6() && ip.Zone() == ""
}

func validateName(field, value string) error {
	if value == "" || len(value) > maxNameBytes {
		return fmt.Errorf("%s must have 1 to %d bytes", field, maxNameBytes)
	}
	return nil
}
