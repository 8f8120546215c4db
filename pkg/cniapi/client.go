package cniapi

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"time"

	"github.com/containernetworking/cni/pkg/types"
)

// Client is the Agent behind a socket. Its errors are *types.Error, with the
// code "try again later" if the agent is absent, hangs up or is too slow.
type Client struct {
	Socket string
}

var _ Agent = Client{}

// Add implements Agent.
func (c Client) Add(ctx context.Context, attachment Attachment) error {
	return c.call(ctx, request{Verb: verbAdd, Attachment: attachment})
}

// Delete implements Agent.
func (c Client) Delete(ctx context.Context, id Interface) error {
	return c.call(ctx, request{Verb: verbDelete, Attachment: Attachment{Interface: id}})
}

// Check implements Agent.
func (c Client) Check(ctx context.Context, attachment Attachment) error {
	return c.call(ctx, request{Verb: verbCheck, Attachment: attachment})
}

// Collect implements Agent.
func (c Client) Collect(ctx context.Context, network string, valid []Interface) error {
	return c.call(ctx, request{Verb: verbCollect, Attachment: Attachment{Network: network}, Valid: valid})
}

// Status implements Agent.
func (c Client) Status(ctx context.Context) error {
	return c.call(ctx, request{Verb: verbStatus})
}

func (c Client) call(ctx context.Context, req request) error {
	resp, err := c.exchange(ctx, req)
	switch {
	case err != nil && ctx.Err() != nil:
		return types.NewError(types.ErrTryAgainLater, "timed out waiting for picket-agent", c.Socket)
	case err != nil:
		return types.NewError(types.ErrTryAgainLater, "picket-agent does not answer on this node", err.Error())
	case resp.Error != nil:
		return resp.Error
	}
	return nil
}

func (c Client) exchange(ctx context.Context, req request) (resp response, err error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.Socket)
	if err != nil {
		return resp, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	if deadline, ok := ctx.Deadline(); ok {
		req.Timeout = max(time.Until(deadline), 1)
	}
	if err := json.NewEncoder(conn).Encode(req); err != nil {
		return resp, err
	}
	if err := decode(conn, &resp); err != nil {
		return resp, err
	}
	if !resp.OK && resp.Error == nil {
		return resp, errors.New("the response states neither success nor an error")
	}
	return resp, nil
}
