// Package dump says in words what the kernel holds for a pod. The running agent
// does the reading, since only it can name the pods and rules in the tables.
package dump

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/agent/compiler"
	"picket.dev/picket/pkg/cniapi"
	"picket.dev/picket/pkg/printable"
)

const timeout = time.Minute

// Serve answers on a socket that only root can use, until the context ends.
func Serve(ctx context.Context, socket string, inspect func(func(*compiler.Compiler))) error {
	listener, err := cniapi.Listen(socket)
	if err != nil {
		return err
	}
	server := &http.Server{ReadHeaderTimeout: timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		text, err := answer(r.FormValue("pod"), inspect)
		if err != nil {
			http.Error(w, err.Error(), http.StatusNotFound)
			return
		}
		_, _ = io.WriteString(w, text) // the client has gone
	})}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func answer(pod string, inspect func(func(*compiler.Compiler))) (string, error) {
	namespace, name, _ := strings.Cut(pod, "/")
	var pods []types.NamespacedName
	var holdings []compiler.Holding
	var current bool
	inspect(func(c *compiler.Compiler) {
		pods = c.LocalPods()
		holdings, current = c.Holdings(types.NamespacedName{Namespace: namespace, Name: name})
	})
	var text strings.Builder
	switch {
	case pod == "":
		for _, pod := range pods {
			text.WriteString(printable.Name(pod.Namespace, pod.Name) + "\n")
		}
		return strings.Join(slices.Sorted(strings.Lines(text.String())), ""), nil
	case !current:
		return "", errors.New("this agent's tables are not in force: see its log")
	case len(holdings) == 0:
		return "", fmt.Errorf("this node has no pod %q: give NAMESPACE/POD, or nothing for a list", pod)
	}
	for _, holding := range holdings {
		describe(&text, holding)
	}
	return text.String(), nil
}

// Ask copies the running agent's answer about a pod, or with "" its list of pods.
func Ask(ctx context.Context, socket, pod string, out io.Writer) error {
	client := http.Client{Timeout: timeout, Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://agent/?pod="+url.QueryEscape(pod), nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return fmt.Errorf("picket-agent does not answer on this node: %w", errors.Unwrap(err))
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		message, _ := io.ReadAll(response.Body) // what came is all there is to say
		return errors.New(strings.TrimSpace(string(message)))
	}
	_, err = io.Copy(out, response.Body)
	return err
}
