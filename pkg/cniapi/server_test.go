package cniapi

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
)

const validAdd = `{"verb":"add","attachment":{"containerID":"c1","ifName":"eth0","network":"n","podNamespace":"shop","podName":"web","ips":["10.0.0.2"]}}`

// addFunc is an Agent that serves only Add.
type addFunc func(context.Context, Attachment) error

func (f addFunc) Add(ctx context.Context, a Attachment) error      { return f(ctx, a) }
func (addFunc) Delete(context.Context, Interface) error            { return nil }
func (addFunc) Check(context.Context, Attachment) error            { return nil }
func (addFunc) Collect(context.Context, string, []Interface) error { return nil }
func (addFunc) Status(context.Context) error                       { return nil }

var web = Attachment{
	Interface: Interface{ContainerID: "c1", IfName: "eth0"},
	Network:   "n", PodNamespace: "shop", PodName: "web", PodUID: "u", HostIndex: 7,
	IPs: []netip.Addr{netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("fd00::2")},
}

func serve(t *testing.T, agent Agent) Client {
	t.Helper()
	path := filepath.Join(t.TempDir(), "s")
	l, err := Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	done := make(chan error)
	go func() { done <- Serve(t.Context(), l, agent) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Errorf("Serve: %v", err)
		}
	})
	return Client{Socket: path}
}

func code(err error) uint {
	if coded, ok := errors.AsType[*types.Error](err); ok {
		return coded.Code
	}
	return 0
}

func TestErrorsKeepTheirCodes(t *testing.T) {
	for sent, want := range map[error]uint{
		nil:                  0,
		errors.New("broken"): types.ErrInternal,
		context.Canceled:     types.ErrTryAgainLater,
		fmt.Errorf("wrapped: %w", types.NewError(types.ErrUnknownContainer, "who", "")): types.ErrUnknownContainer,
	} {
		client := serve(t, addFunc(func(_ context.Context, got Attachment) error {
			if !reflect.DeepEqual(got, web) {
				t.Errorf("the agent got %+v, want %+v", got, web)
			}
			return sent
		}))
		if err := client.Add(t.Context(), web); code(err) != want || (err == nil) != (sent == nil) {
			t.Errorf("%v arrived as %v with code %d, want %d", sent, err, code(err), want)
		}
	}
}

func TestCallEndsWithItsClient(t *testing.T) {
	ctx, hangUp := context.WithTimeout(t.Context(), time.Minute)
	defer hangUp()
	ended := make(chan error)
	client := serve(t, addFunc(func(ctx context.Context, _ Attachment) error {
		if deadline, _ := ctx.Deadline(); time.Until(deadline) > time.Minute {
			t.Errorf("the deadline %v is not the client's", deadline)
		}
		hangUp()
		<-ctx.Done()
		ended <- ctx.Err()
		return ctx.Err()
	}))
	if err := client.Add(ctx, web); code(err) != types.ErrTryAgainLater {
		t.Errorf("Add: %v", err)
	}
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Errorf("the call ended with %v", err)
	}
}

func TestMalformedRequests(t *testing.T) {
	client := serve(t, addFunc(func(_ context.Context, a Attachment) error {
		t.Errorf("the agent was given %+v", a)
		return nil
	}))
	for _, test := range []struct{ request, want string }{
		{"", "EOF"},
		{"GET / HTTP/1.1\r\n", "invalid character"},
		{validAdd[:40], "unexpected EOF"},
		{"null", "unknown verb"},
		{`{"verb":"delete"}`, "containerID"},
		{`{"verb":"collect"}`, "network"},
		{strings.Replace(validAdd, "c1", "../c1", 1), "containerID"},
		{strings.Replace(validAdd, "eth0", "a/b", 1), "interface name"},
		{strings.Replace(validAdd, "web", "", 1), "podName"},
		{strings.Replace(validAdd, "10.0.0.2", "", 1), "unicast"},
		{strings.Replace(validAdd, "10.0.0.2", "224.0.0.1", 1), "unicast"},
		{strings.Replace(validAdd, `"ips"`, `"hostIndex":-1,"ips"`, 1), "hostIndex"},
		{`{"verb":"` + strings.Repeat("x", maxMessageBytes), "larger than"},
	} {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: client.Socket})
		if err != nil {
			t.Fatal(err)
		}
		// The server may answer before it has read everything.
		_, _ = conn.Write([]byte(test.request))
		_ = conn.CloseWrite()
		var resp response
		if err := decode(conn, &resp); err != nil || resp.OK || !strings.Contains(resp.Error.Error(), test.want) {
			t.Errorf("%.60q: got %+v, %v; want an error about %q", test.request, resp, err, test.want)
		}
		conn.Close()
	}
	if err := client.Status(t.Context()); err != nil {
		t.Errorf("Status afterwards: %v", err)
	}
}

func TestListen(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "s")
	first, err := Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket is %v, %v; want mode 0600", info, err)
	}
	if _, err := Listen(path); err == nil {
		t.Error("Listen took over a socket that is being served")
	}
	first.(*net.UnixListener).SetUnlinkOnClose(false)
	first.Close()
	if err := (Client{Socket: path}).Status(t.Context()); code(err) != types.ErrTryAgainLater {
		t.Errorf("Status on a stale socket: %v", err)
	}
	second, err := Listen(path)
	if err != nil {
		t.Fatalf("Listen on a stale socket: %v", err)
	}
	second.Close()
}

func FuzzRequest(f *testing.F) {
	f.Add([]byte(validAdd))
	f.Add([]byte(`{"verb":"collect","timeout":5,"attachment":{"network":"n"},"valid":[{"containerID":"a","ifName":"b"}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		req, err := readRequest(bytes.NewReader(data))
		if err != nil {
			if code(err) == 0 {
				t.Fatalf("%v has no CNI code", err)
			}
			return
		}
		encoded, err := json.Marshal(req)
		if err != nil {
			t.Fatal(err)
		}
		again, err := readRequest(bytes.NewReader(encoded))
		if err != nil || fmt.Sprint(again) != fmt.Sprint(req) {
			t.Fatalf("%+v came back as %+v, %v", req, again, err)
		}
	})
}
