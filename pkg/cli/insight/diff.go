package insight

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/spf13/cobra"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	policyv1beta1 "sigs.k8s.io/network-policy-api/apis/v1beta1"

	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/insight/inventory"
	"picket.dev/picket/pkg/insight/reach"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/pkg/printable"
)

// Diff returns the diff command.
func Diff(env *cli.Env) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff -f FILES [--base FILES]",
		Short: "Show which connections a change opens and closes",
		Long: `Show which connections would open and close if files were applied to the cluster, or to --base.
Files that restate all of the workloads of --base, or most of its workloads and policies, count as its next revision,
and what they lack as deleted. --prune=false says that they are not, and --prune that they hold all policies.
The exit status is 0 if no connection changes, 1 if one does, and 2 on an error.`,
		Example: `  kubectl picket diff -f policy.yaml
  kubectl picket diff --base main/manifests -f manifests --prune --fail-on closed
  kubectl picket diff --enforce-audit`,
		Args: cobra.NoArgs,
	}
	s := newSource(env, cmd, "Files or folders with the change; - is standard input.")
	flags := cmd.Flags()
	basePaths := flags.StringSlice("base", nil, "Files or folders to compare with, in place of the cluster.")
	prune := flags.Bool("prune", false, "Count the policies that the files lack as deleted: all of --base, or a cluster's in the namespaces that the files have policies or workloads in.")
	audit := flags.Bool("enforce-audit", false, "Count the policies in audit mode as enforced after the change.")
	by := addBy(cmd)
	failOn := addChoice(cmd, "fail-on", "", "The changes that give exit status 1", "any", "opened", "closed", "none")
	format := addChoice(cmd, "output", "o", "The format", "table", "json")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if len(s.paths) == 0 && (!*audit || *prune) {
			return errors.New("give the change with -f")
		}
		offline := len(*basePaths) > 0
		namespace, err := s.home(offline)
		if err != nil {
			return err
		}
		change := inventory.New()
		if len(s.paths) > 0 {
			if change, err = s.read(s.paths, namespace); err != nil {
				return err
			}
		}
		base, err := s.load(cmd.Context(), *basePaths)
		if err != nil {
			return err
		}
		next := base.With(change)
		revision := offline && (*prune || !flags.Changed("prune")) && isRevision(base, change)
		if revision && isDump(base) == isDump(change) {
			next.Pods, next.Templates = change.Pods, change.Templates
		}
		if *prune || revision {
			if deleted := pruneMissing(next, change, offline); len(deleted) > 0 {
				fmt.Fprintf(env.ErrOut, "Counted as deleted: %s\n", printable.Some(deleted, 10))
			}
		}

		before, err := s.resolve(base)
		if err != nil {
			return err
		}
		after, err := s.resolve(next)
		if err != nil {
			return err
		}
		if s.warnOfUndefined(after); len(after.Workloads) == 0 {
			return errors.New("there is no pod or workload, so there are no connections to compare: add them to --base")
		}
		diff, err := reach.NewDiff(reach.State{Model: before}, reach.State{Model: after, Audit: *audit}, reach.Options{ByNamespace: *by == "namespace"})
		switch {
		case err != nil:
			return err
		case *format == "json":
			err = diff.WriteJSON(env.Out)
		default:
			err = diff.WriteList(env.Out)
		}
		opened, closed := diff.Opened.Count() > 0, diff.Closed.Count() > 0
		return answer(!map[string]bool{"any": opened || closed, "opened": opened, "closed": closed}[*failOn], err)
	}
	return cmd
}

// isRevision reports whether a change restates the base as a whole. A revision
// can drop a workload, but manifests that lack one of a dump's say nothing of it.
func isRevision(base, change *inventory.Inventory) bool {
	workloads := sets.New(slices.Collect(base.WorkloadKeys())...)
	restated := workloads.Intersection(sets.New(slices.Collect(change.WorkloadKeys())...)).Len()
	if restated == workloads.Len() {
		return restated > 0
	}
	policies := sets.KeySet(base.Policies).Intersection(sets.KeySet(change.Policies)).Len()
	return 2*restated > workloads.Len() && 2*policies >= len(base.Policies) && isDump(base) == isDump(change)
}

// isDump reports whether some objects include a running pod.
func isDump(inv *inventory.Inventory) bool {
	for _, pod := range inv.Pods {
		if len(podinfo.Addresses(pod)) > 0 {
			return true
		}
	}
	return false
}

// pruneMissing deletes the policies that a change lacks, and names them.
func pruneMissing(next, change *inventory.Inventory, everywhere bool) (deleted []string) {
	covered := map[string]bool{}
	for key := range change.WorkloadKeys() {
		covered[key.Namespace] = true
	}
	for key := range change.Policies {
		covered[key.Namespace] = true
	}
	drop := func(missing bool, name string) bool {
		if missing {
			deleted = append(deleted, name)
		}
		return missing
	}
	maps.DeleteFunc(next.Policies, func(key types.NamespacedName, _ *networkingv1.NetworkPolicy) bool {
		return drop(change.Policies[key] == nil && (everywhere || covered[key.Namespace]), "NetworkPolicy "+printable.Name(key.Namespace, key.Name))
	})
	maps.DeleteFunc(next.ClusterPolicies, func(name string, _ *policyv1beta1.ClusterNetworkPolicy) bool {
		return drop(change.ClusterPolicies[name] == nil && (everywhere || len(change.ClusterPolicies) > 0), "ClusterNetworkPolicy "+printable.Text(name))
	})
	slices.Sort(deleted)
	return deleted
}
