// Package resident keeps picket-cni installed on the agent's node, and cleans
// the node when Picket is uninstalled.
package resident

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"
	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"picket.dev/picket/pkg/cniconf"
	"picket.dev/picket/pkg/daemon"
)

// resyncPeriod catches what the watch on the folder cannot see, such as an edit
// to the target of a link.
const resyncPeriod = 10 * time.Second

// Options say where the agent lives. The zero value touches no CNI folder.
type Options struct {
	Dirs cniconf.Dirs
	// DaemonSet is NAMESPACE/NAME, or empty for an agent that none runs.
	DaemonSet string
}

// AddDirFlags adds the flags that name the CNI folders.
func (o *Options) AddDirFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.Dirs.Conf, "cni-conf-dir", "", "The runtime's folder of CNI configurations. Empty leaves CNI alone.")
	flags.StringVar(&o.Dirs.Bin, "cni-bin-dir", "", "The runtime's folder of CNI plugins. It goes with --cni-conf-dir.")
}

// AddFlags adds the running agent's flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	o.AddDirFlags(flags)
	flags.StringVar(&o.DaemonSet, "daemonset", "", "NAMESPACE/NAME of the agent's DaemonSet. An agent that has seen it deleted cleans the node as it stops.")
}

func (o *Options) managesCNI() (bool, error) {
	if (o.Dirs.Conf == "") != (o.Dirs.Bin == "") {
		return false, errors.New("give both --cni-conf-dir and --cni-bin-dir, or neither")
	}
	return o.Dirs.Conf != "", nil
}

// Clean removes the CNI plugin, so that pods start without it, and then calls
// removeDatapath.
func (o *Options) Clean(removeDatapath func() error) error {
	managed, err := o.managesCNI()
	if err != nil {
		return err
	}
	if managed {
		err = o.Dirs.Remove()
	}
	return errors.Join(err, removeDatapath())
}

// Agent is the service that picket-cni talks to.
type Agent interface {
	daemon.Service
	// WaitReady reports whether it became ready before the context ended.
	WaitReady(context.Context) bool
}

// Service runs an agent, and does the node's housekeeping around it.
type Service struct {
	options        Options
	agent          Agent
	removeDatapath func() error

	// owner is nil without a DaemonSet.
	owner   *owner
	receipt cniconf.Receipt
	// plugin is the binary to install, or empty to leave CNI alone.
	plugin string
	// cni is the outcome of the last attempt to install.
	cni atomic.Pointer[error]
}

// New wraps an agent. The plugin that it installs lies beside this program.
func New(config *rest.Config, options Options, agent Agent, removeDatapath func() error) (*Service, error) {
	s := &Service{options: options, agent: agent, removeDatapath: removeDatapath}
	managed, err := options.managesCNI()
	if err != nil {
		return nil, err
	}
	if managed {
		self, err := os.Executable()
		if err != nil {
			return nil, err
		}
		s.plugin = filepath.Join(filepath.Dir(self), cniconf.PluginName)
		s.cni.Store(new(errors.New("picket-cni is not installed yet")))
	}
	if options.DaemonSet != "" {
		namespace, name, _ := strings.Cut(options.DaemonSet, "/")
		if namespace == "" || name == "" {
			return nil, fmt.Errorf("--daemonset=%q is not NAMESPACE/NAME", options.DaemonSet)
		}
		s.receipt.AgentPods = cniconf.AgentPods(namespace, name)
		s.owner, err = newOwner(config, namespace, name)
	}
	return s, err
}

// Ready returns nil once the agent serves and new pods are sent to it.
func (s *Service) Ready() error {
	switch err := s.agent.Ready(); {
	case err != nil:
		return err
	case s.owner != nil && !s.owner.wasSeen():
		return fmt.Errorf("waiting to see the agent's DaemonSet, %s", s.options.DaemonSet)
	case s.plugin != "":
		return *s.cni.Load()
	}
	return nil
}

// Run runs the agent. A plain stop leaves the node as it is, so that the
// verdicts hold and new pods wait for the next agent.
func (s *Service) Run(ctx context.Context) error {
	running, stop := context.WithCancel(ctx)
	defer stop()
	var installer sync.WaitGroup
	if s.plugin != "" {
		changes, err := fsnotify.NewWatcher()
		if err != nil {
			return fmt.Errorf("watching --cni-conf-dir: %w", err)
		}
		defer changes.Close()
		if err := changes.Add(s.options.Dirs.Conf); err != nil {
			return fmt.Errorf("watching --cni-conf-dir %s: %w", s.options.Dirs.Conf, err)
		}
		installer.Go(func() { s.keepInstalled(running, changes) })
	}
	if s.owner != nil {
		// It outlasts the signal, which may overtake the news of the deletion.
		watching, stopWatching := context.WithCancel(context.WithoutCancel(ctx))
		defer stopWatching()
		go s.owner.informer.RunWithContext(watching)
	}

	err := s.agent.Run(running)
	stop()
	installer.Wait()
	if ctx.Err() == nil || s.owner == nil || !s.owner.deleted() {
		return err
	}
	klog.InfoS("Cleaning the node, because the agent's DaemonSet was deleted")
	return errors.Join(err, s.options.Clean(s.removeDatapath))
}

// keepInstalled keeps the entry out until it cannot hold pods up, and until its
// removal is assured.
func (s *Service) keepInstalled(ctx context.Context, changes *fsnotify.Watcher) {
	if !s.agent.WaitReady(ctx) || s.owner != nil && !s.owner.waitUntilSeen(ctx) {
		return
	}
	for copied := false; ; {
		err := s.install(&copied)
		if previous := s.cni.Swap(&err); err != nil && fmt.Sprint(*previous) != err.Error() {
			klog.ErrorS(err, "New pods start without waiting for their policies")
		}
		select {
		case <-ctx.Done():
			return
		case <-changes.Events:
		case <-changes.Errors: // Events were lost, and the next pass needs none.
		case <-time.After(resyncPeriod):
		}
	}
}

// install copies the binary once, and again if it goes missing.
func (s *Service) install(copied *bool) error {
	dirs := s.options.Dirs
	if !*copied || !dirs.HasBinary() {
		if err := dirs.InstallBinary(s.plugin, s.receipt); err != nil {
			return fmt.Errorf("installing picket-cni: %w", err)
		}
		*copied = true
	}
	written, err := dirs.EnsureEntry()
	if err != nil {
		return fmt.Errorf("adding picket-cni to the CNI configuration: %w", err)
	}
	if written != "" {
		klog.V(2).InfoS("Added picket-cni to the CNI configuration", "file", written)
	}
	return nil
}
