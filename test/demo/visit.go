package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"picket.dev/picket/test/lab"
)

const controlPlane = "control-plane"

// handlesPath is the file through which other runs of this program find the
// cluster that is up.
func handlesPath() (string, error) {
	self, err := os.Executable()
	return self + ".json", err
}

// stayUp keeps the cluster open to visits until ctx ends.
func (s *shop) stayUp(ctx context.Context) error {
	handles := map[string]lab.Handle{controlPlane: s.lab.Control.Handle()}
	for _, node := range s.lab.Nodes {
		handles[node.Name] = node.Handle()
	}
	for _, pod := range s.pods {
		handles[pod.Name] = pod.Handle()
	}
	data, err := json.Marshal(handles)
	if err != nil {
		return err
	}
	path, err := handlesPath()
	if err != nil {
		return err
	}
	if err := os.WriteFile(path, data, 0o644); err != nil {
		return err
	}
	defer os.Remove(path)

	api := fmt.Sprintf("%s:%d", s.pods[1].Addr(lab.IPv4), port)
	fmt.Printf(`
The cluster is up until you press Ctrl-C. In another terminal, try:

  sudo bin/picket-demo kubectl -n shop get pods,networkpolicies
  sudo bin/picket-demo exec web curl -sSm2 %[1]s       # answered
  sudo bin/picket-demo exec reports curl -sSm2 %[1]s   # dropped
  sudo bin/picket-demo exec node-1 curl -s 127.0.0.1:9641/metrics

Logs are in %[2]s.
`, api, s.lab.Dir)
	<-ctx.Done()
	return nil
}

// visit runs a command in a pod or on a host of the cluster that is up.
func visit(name string, command []string) error {
	if os.Geteuid() != 0 {
		return errors.New("entering the cluster needs root: use sudo")
	}
	path, err := handlesPath()
	if err != nil {
		return err
	}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return errors.New("no cluster is up: start one with make demo KEEP=1")
	}
	if err != nil {
		return err
	}
	var handles map[string]lab.Handle
	if err := json.Unmarshal(data, &handles); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	handle, ok := handles[strings.TrimPrefix(name, namespace+"/")]
	if !ok {
		return fmt.Errorf("%q is not one of %s", name, strings.Join(slices.Sorted(maps.Keys(handles)), ", "))
	}
	if command[0] == "--" && len(command) > 1 {
		command = command[1:]
	}
	return handle.Run(command[0], command[1:]...)
}
