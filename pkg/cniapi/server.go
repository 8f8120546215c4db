package cniapi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/types"
)

// transferTimeout bounds the reading of a request and the writing of a response.
const transferTimeout = 30 * time.Second

// Listen makes a socket that only its owner can use. It replaces a socket that
// a dead agent left, but not one that is being served.
func Listen(path string) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		if conn, err := net.Dial("unix", path); err == nil {
			conn.Close()
			return nil, fmt.Errorf("another agent is serving %s", path)
		}
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	// Linux gives the file the mode that the socket has when it is bound, so
	// there is no instant at which it is open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		var chmodErr error
		err := raw.Control(func(fd uintptr) { chmodErr = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(err, chmodErr)
	}}
	return config.Listen(context.Background(), "unix", path)
}

// Serve answers requests, concurrently, until ctx ends; then it returns nil. It
// closes l and waits for the calls in progress. A call's context also ends when
// its client hangs up or the client's deadline passes.
func Serve(ctx context.Context, l net.Listener, agent Agent) error {
	var calls sync.WaitGroup
	defer calls.Wait()
	defer l.Close()
	defer context.AfterFunc(ctx, func() { l.Close() })()
	for {
		conn, err := l.Accept()
		if err != nil {
			if ctx.Err() != nil {
				return nil
			}
			return fmt.Errorf("accepting a CNI request: %w", err)
		}
		calls.Go(func() {
			defer conn.Close()
			resp := responseFor(handle(ctx, conn, agent))
			// If these fail, the client has gone and there is nobody to tell.
			_ = conn.SetWriteDeadline(time.Now().Add(transferTimeout))
			_ = json.NewEncoder(conn).Encode(resp)
		})
	}
}

func handle(ctx context.Context, conn net.Conn, agent Agent) error {
	readCtx, cancelRead := context.WithTimeout(ctx, transferTimeout)
	defer cancelRead()
	stop := context.AfterFunc(readCtx, func() { _ = conn.SetReadDeadline(time.Now()) })
	req, err := readRequest(conn)
	if !stop() {
		return fmt.Errorf("reading the request: %w", readCtx.Err())
	}
	if err != nil {
		return err
	}

	ctx, cancel := context.WithTimeout(ctx, req.Timeout)
	defer cancel()
	go func() {
		_, _ = io.CopyN(io.Discard, conn, maxMessageBytes)
		cancel()
	}()
	return req.call(ctx, agent)
}

func responseFor(err error) response {
	if err == nil {
		return response{OK: true}
	}
	if coded, ok := errors.AsType[*types.Error](err); ok {
		return response{Error: coded}
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return response{Error: types.NewError(types.ErrTryAgainLater, "timed out waiting for picket-agent", err.Error())}
	}
	if errors.Is(err, context.Canceled) {
		return response{Error: types.NewError(types.ErrTryAgainLater, "picket-agent is stopping", err.Error())}
	}
	return response{Error: types.NewError(types.ErrInternal, err.Error(), "")}
}
