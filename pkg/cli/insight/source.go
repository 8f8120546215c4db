// Package insight holds the commands that say what policies do: explain,
// matrix, diff, lint, flows and suggest.
package insight

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/insight/inventory"
	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/pkg/printable"
)

// source is where a command gets its objects: files, or else the cluster.
type source struct {
	*cli.Env
	paths     []string
	recursive bool
	standIns  []string
	// stdinUsed guards against reading it twice, and finding it empty.
	stdinUsed bool
}

const insteadOfCluster = "Files or folders of manifests and dumps, in place of a cluster; - is standard input."

func newSource(env *cli.Env, cmd *cobra.Command, usage string) *source {
	s := &source{Env: env}
	flags := cmd.Flags()
	flags.StringSliceVarP(&s.paths, "filename", "f", nil, usage)
	flags.BoolVarP(&s.recursive, "recursive", "R", false, "Also read the folders inside a folder.")
	flags.StringSliceVar(&s.standIns, "assume-pod-ip", nil,
		fmt.Sprintf("The address that ipBlocks see for a pod that has none yet, one for each IP family (default %s,%s).", model.DefaultStandIns[0], model.DefaultStandIns[1]))
	cobra.CheckErr(cmd.MarkFlagFilename("filename", "yaml", "yml", "json"))
	return s
}

// addAllNamespaces adds -A, which is the default, for the hands that type it.
func addAllNamespaces(env *cli.Env, cmd *cobra.Command) (scope func() string) {
	all := cmd.Flags().BoolP("all-namespaces", "A", false, "Cover all namespaces, as without -n.")
	return func() string {
		if *all {
			return ""
		}
		return *env.Flags.Namespace
	}
}

// home returns the namespace of names and objects that have none. Without a
// cluster it does not depend on a kubeconfig, so CI and a laptop agree.
func (s *source) home(offline bool) (string, error) {
	if offline {
		return cmp.Or(*s.Flags.Namespace, metav1.NamespaceDefault), nil
	}
	return s.Namespace()
}

func (s *source) claimStdin(paths []string) error {
	for _, path := range paths {
		if path == "-" && s.stdinUsed {
			return errors.New("standard input (-) can be read only once")
		}
		s.stdinUsed = s.stdinUsed || path == "-"
	}
	return nil
}

func (s *source) read(paths []string, namespace string) (*inventory.Inventory, error) {
	if err := s.claimStdin(paths); err != nil {
		return nil, err
	}
	inv, err := inventory.Files{Paths: paths, Recursive: s.recursive, Stdin: s.In, Namespace: namespace}.Read()
	if err != nil {
		return nil, err
	}
	if len(inv.Foreign) > 0 {
		s.warn("Picket does not enforce these, so they play no part: %s", printable.Some(inv.Foreign, 3))
	}
	// An empty pipe is a failed command before it, and must not pass for a clean result.
	if inv.Len() == 0 {
		return nil, fmt.Errorf("no policy, pod or workload in %s", inventory.Title(strings.Join(paths, ", ")))
	}
	return inv, nil
}

// load reads files, or with none the cluster.
func (s *source) load(ctx context.Context, paths []string) (*inventory.Inventory, error) {
	if len(paths) > 0 {
		namespace, _ := s.home(true) // cannot fail
		return s.read(paths, namespace)
	}
	clients, err := s.Clients()
	if err != nil {
		return nil, err
	}
	return inventory.FromCluster(ctx, clients.Kube.Discovery().RESTClient())
}

func (s *source) resolve(inv *inventory.Inventory) (*model.Model, error) {
	var options model.Options
	for _, text := range s.standIns {
		addr, ok := podinfo.ParseAddr(text)
		if !ok {
			return nil, fmt.Errorf("--assume-pod-ip: %q is not an address", text)
		}
		options.StandIns[model.FamilyOf(addr)] = addr
	}
	return model.New(inv, options)
}

func (s *source) model(ctx context.Context) (*model.Model, error) {
	inv, err := s.load(ctx, s.paths)
	if err != nil {
		return nil, err
	}
	m, err := s.resolve(inv)
	if err == nil {
		s.warnOfUndefined(m)
	}
	return m, err
}

func (s *source) warnOfUndefined(m *model.Model) {
	if names := m.UndefinedNamespaces(); len(names) > 0 {
		s.warn("the files do not define the namespace %s, so selectors find no label on it but its name", printable.Text(printable.Some(names, 3)))
	}
}

// checkScope keeps a mistyped namespace from giving an empty, and so clean, answer.
func checkScope(namespace string, m *model.Model) error {
	if namespace == "" || m.NamespaceLabels(namespace) != nil ||
		slices.ContainsFunc(m.Resolved, func(policy *v1alpha1.Policy) bool { return policy.Source.Namespace == namespace }) {
		return nil
	}
	return fmt.Errorf("there is no namespace %q", namespace)
}

func (s *source) warn(format string, args ...any) { warn(s.Env, format, args...) }

func warn(env *cli.Env, format string, args ...any) {
	fmt.Fprintf(env.ErrOut, "Warning: "+format+"\n", args...)
}

// choice is a flag that takes one of a few words.
type choice struct {
	value   string
	options []string
}

// addChoice adds a flag whose default is the first option.
func addChoice(cmd *cobra.Command, name, shorthand, usage string, options ...string) *string {
	c := &choice{options[0], options}
	cmd.Flags().VarP(c, name, shorthand, usage+": "+strings.Join(options, ", ")+".")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(options, cobra.ShellCompDirectiveNoFileComp)))
	return &c.value
}

func (c *choice) String() string { return c.value }

func (c *choice) Type() string { return "string" }

func (c *choice) Set(text string) (err error) {
	c.value, err = oneOf(text, c.options)
	return err
}

func oneOf[T ~string](text string, options []T) (T, error) {
	var names []string
	for _, option := range options {
		if names = append(names, string(option)); strings.EqualFold(string(option), text) {
			return option, nil
		}
	}
	return "", fmt.Errorf("%q is not one of %s", text, strings.Join(names, ", "))
}

func addEnforceAudit(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("enforce-audit", false, "Count the policies in audit mode as enforced.")
}

// writeData writes a value as json or yaml.
func writeData(w io.Writer, format string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if text = append(text, '\n'); err == nil && format == "yaml" {
		text, err = yaml.JSONToYAML(text)
	}
	if err == nil {
		_, err = w.Write(text)
	}
	return err
}

// answer turns a command's result into its exit status.
func answer(yes bool, err error) error {
	if err == nil && !yes {
		return cli.ErrNo
	}
	return err
}
