package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"

	"picket.dev/picket/pkg/apply"
	"picket.dev/picket/pkg/cli"
	"picket.dev/picket/pkg/printable"
)

const cleanupComponent = "cleanup"

// Uninstall returns the uninstall command.
func Uninstall(env *cli.Env) *cobra.Command {
	s := settingsOf(standardAgents())
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove Picket from the cluster and from every node",
		Long: `Remove Picket from the cluster and from every node. Network policies stay, and nothing enforces them.

Agents clean their nodes as they stop. A short-lived pod then cleans each node again, in case its agent was down.
The flags describe that pod when the agents' DaemonSet has already gone.`,
		Example: `  kubectl picket uninstall

  # Clean a node that was off when Picket was removed
  kubectl picket uninstall --image registry.example/picket:v1`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := s.validate(); err != nil {
				return err
			}
			in, err := open(env)
			if err != nil {
				return err
			}
			agents, err := in.ownAgents(cmd.Context())
			if err != nil {
				return err
			}
			s.keep(agents, cmd.Flags())
			if agents == nil {
				agents = standardAgents()
			}
			return in.uninstall(cmd.Context(), &s, agents, timeout, env.Out)
		},
	}
	s.addNodeFlags(cmd.Flags())
	cmd.Flags().DurationVar(&timeout, "timeout", 3*time.Minute, "How long to wait for the nodes.")
	return cmd
}

func (in *installation) uninstall(ctx context.Context, s *settings, agents *appsv1.DaemonSet, timeout time.Duration, out io.Writer) error {
	client, err := apply.New(in.Config, fieldManager)
	if err != nil {
		return err
	}
	dirty, reachable, err := in.nodesToClean(ctx, agents)
	if err != nil {
		return err
	}
	var workloads, others []*apply.Object
	for _, object := range s.objects(in.namespace) {
		if kind := object.GetKind(); kind == "DaemonSet" || kind == "Deployment" {
			workloads = append(workloads, object)
		} else {
			others = append(others, object)
		}
	}
	// These go first, so that nothing is left to create objects again.
	if err := client.Delete(ctx, workloads, out); err != nil {
		return err
	}
	nodesCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	cleanErr := in.cleanNodes(nodesCtx, s.cleanupPod(agents), reachable, dirty, out)

	// Even after an interrupt: a pod that waits for its node could clean a later installation.
	tidying, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	if err := errors.Join(in.deleteCleanupPods(tidying), client.Delete(tidying, others, out), client.WaitUntilGone(tidying, others)); err != nil {
		return err
	}
	if dirty.Len() == 0 {
		fmt.Fprintln(out, "Picket is removed. No network policy is enforced.")
		return nil
	}
	return &cli.ExitError{Status: cli.StatusNo, Err: errors.Join(cleanErr, fmt.Errorf(
		"the objects are deleted, but these nodes may not be clean: %s\nWhen they are Ready, run: kubectl picket uninstall --namespace %q --image %q --cni-conf-dir %q --cni-bin-dir %q",
		printable.Some(sets.List(dirty), 10), in.namespace, s.image, s.confDir, s.binDir))}
}

// nodesToClean returns the nodes on which an agent may have run, and those of them that are Ready.
func (in *installation) nodesToClean(ctx context.Context, agents *appsv1.DaemonSet) (all, ready sets.Set[string], err error) {
	pods, err := in.pods(ctx, "agent")
	if err != nil {
		return nil, nil, err
	}
	known := sets.New[string]()
	for _, pod := range pods {
		known.Insert(pod.Spec.NodeName)
	}
	reports, err := orNil(in.Picket.PicketV1alpha1().PolicyNodes().List(ctx, metav1.ListOptions{}))
	if err != nil {
		return nil, nil, err
	}
	if reports != nil {
		for _, report := range reports.Items {
			known.Insert(report.Name)
		}
	}
	nodes, err := in.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, nil, err
	}
	all, ready = sets.New[string](), sets.New[string]()
	eligible := labels.SelectorFromSet(agents.Spec.Template.Spec.NodeSelector)
	for _, node := range nodes.Items {
		// With the DaemonSet gone, there is no record of where it ran.
		if !known.Has(node.Name) && (agents.UID != "" || !eligible.Matches(labels.Set(node.Labels))) {
			continue
		}
		all.Insert(node.Name)
		// False is a kubelet that answers, and runs host-network pods even with no CNI.
		if slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status != corev1.ConditionUnknown
		}) {
			ready.Insert(node.Name)
		}
	}
	return all, ready, nil
}

// cleanupPod is the agent's pod, running `picket-agent cleanup` with no account.
func (s *settings) cleanupPod(agents *appsv1.DaemonSet) *corev1.Pod {
	spec := standardAgents().Spec.Template.Spec
	s.configure(&spec, true)
	spec.ImagePullSecrets = agents.Spec.Template.Spec.ImagePullSecrets
	spec.ServiceAccountName, spec.AutomountServiceAccountToken = "", new(false)
	spec.RestartPolicy, spec.NodeSelector = corev1.RestartPolicyNever, nil
	c := &spec.Containers[0]
	c.ImagePullPolicy = agents.Spec.Template.Spec.Containers[0].ImagePullPolicy
	c.Args = append([]string{"cleanup"}, slices.DeleteFunc(c.Args, func(arg string) bool { return !strings.HasPrefix(arg, "--cni-") })...)
	c.StartupProbe, c.LivenessProbe, c.ReadinessProbe, c.Resources = nil, nil, nil, corev1.ResourceRequirements{}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "picket-cleanup-", Labels: map[string]string{nameLabel: "picket", componentLabel: cleanupComponent}},
		Spec:       spec,
	}
}

// cleanNodes runs the pod on each node whose agent has stopped, and takes the
// nodes on which it succeeds out of dirty.
func (in *installation) cleanNodes(ctx context.Context, pod *corev1.Pod, nodes, dirty sets.Set[string], out io.Writer) error {
	if err := in.deleteCleanupPods(ctx); err != nil { // of a run that was killed
		return err
	}
	unstarted := nodes.Clone()
	var failures []error
	err := cli.Poll(ctx, out, func(ctx context.Context) (string, error) {
		agents, agentsErr := in.pods(ctx, "agent")
		controllers, controllersErr := in.pods(ctx, "controller")
		cleaners, cleanersErr := in.pods(ctx, cleanupComponent)
		if err := errors.Join(agentsErr, controllersErr, cleanersErr); err != nil {
			return "", err
		}
		failures = nil
		ended := sets.New[string]()
		for i, cleaner := range cleaners {
			switch _, detail := podState(&cleaners[i]); {
			case cleaner.Status.Phase == corev1.PodSucceeded:
				dirty.Delete(cleaner.Spec.NodeName)
				ended.Insert(cleaner.Spec.NodeName)
			case cleaner.Status.Phase == corev1.PodFailed || strings.HasPrefix(detail, "ImagePull"):
				failures = append(failures, fmt.Errorf("%s: %s", cleaner.Spec.NodeName, printable.Text(detail)))
				ended.Insert(cleaner.Spec.NodeName)
			}
		}
		free := unstarted.Clone()
		for _, running := range append(agents, controllers...) {
			free.Delete(running.Spec.NodeName)
		}
		unstarted = unstarted.Difference(free)
		if err := in.startOn(ctx, pod, free); err != nil || ended.IsSuperset(nodes) {
			return "", err
		}
		return fmt.Sprintf("%d of %s cleaned", nodes.Difference(dirty).Len(), printable.Count(nodes.Len(), "node", "nodes")), nil
	})
	return errors.Join(append(failures, err)...)
}

func (in *installation) startOn(ctx context.Context, template *corev1.Pod, nodes sets.Set[string]) error {
	var group errgroup.Group
	group.SetLimit(16)
	for node := range nodes {
		group.Go(func() error {
			pod := template.DeepCopy()
			pod.Spec.NodeName = node
			_, err := in.Kube.CoreV1().Pods(in.namespace).Create(ctx, pod, metav1.CreateOptions{})
			return err
		})
	}
	return group.Wait()
}

func (in *installation) deleteCleanupPods(ctx context.Context) error {
	return in.Kube.CoreV1().Pods(in.namespace).DeleteCollection(ctx, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}, selecting(cleanupComponent))
}
