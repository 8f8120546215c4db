package lab

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/yaml"
)

var immediately = metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// InstallCRDs applies manifests/crds, and returns when the kinds are served.
func (l *Lab) InstallCRDs(ctx context.Context) error {
	files, _ := filepath.Glob(l.Path("manifests/crds/*.yaml"))
	if len(files) == 0 {
		return errors.New("manifests/crds holds no CRD")
	}
	for _, file := range files {
		if err := l.InstallCRD(ctx, file); err != nil {
			return err
		}
	}
	return nil
}

// InstallClusterPolicyCRD installs the experimental ClusterNetworkPolicy CRD of
// the module version that Picket is built with.
func (l *Lab) InstallClusterPolicyCRD(ctx context.Context) error {
	module, err := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/network-policy-api").Output()
	if err != nil {
		return fmt.Errorf("find the ClusterNetworkPolicy CRD: %w", err)
	}
	return l.InstallCRD(ctx, filepath.Join(strings.TrimSpace(string(module)),
		"config/crd/experimental/policy.networking.k8s.io_clusternetworkpolicies.yaml"))
}

// InstallAWSCRD installs the PolicyEndpoint CRD.
func (l *Lab) InstallAWSCRD(ctx context.Context) error {
	return l.InstallCRD(ctx, l.Path("manifests/aws/crds/networking.k8s.aws_policyendpoints.yaml"))
}

// InstallCRD applies the one CRD in a file, and returns when its kind is served.
func (l *Lab) InstallCRD(ctx context.Context, file string) error {
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	var crd unstructured.Unstructured
	if err := yaml.Unmarshal(data, &crd); err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	crds := l.Dynamic.Resource(crd.GroupVersionKind().GroupVersion().WithResource("customresourcedefinitions"))
	applied, err := crds.Apply(ctx, crd.GetName(), &crd, metav1.ApplyOptions{FieldManager: "lab", Force: true})
	if err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	versions, _, _ := unstructured.NestedStringSlice(applied.Object, "status", "storedVersions")
	name := schema.ParseGroupResource(applied.GetName())
	return Eventually(ctx, func(ctx context.Context) error {
		_, err := l.Dynamic.Resource(name.WithVersion(versions[len(versions)-1])).List(ctx, metav1.ListOptions{Limit: 1})
		return err
	})
}

// SetNamespace creates a namespace, or replaces its labels.
func (l *Lab) SetNamespace(ctx context.Context, name string, labels map[string]string) error {
	namespaces := l.Client.CoreV1().Namespaces()
	// With no resource version, the update is unconditional.
	ns := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}}
	_, err := namespaces.Create(ctx, ns, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		_, err = namespaces.Update(ctx, ns, metav1.UpdateOptions{})
	}
	return err
}

// DeleteNamespace removes a namespace with its pods and all else in it, with
// no need for kube-controller-manager.
func (l *Lab) DeleteNamespace(ctx context.Context, name string) error {
	for _, pod := range l.livePods() {
		if pod.Namespace == name {
			if err := pod.Remove(ctx); err != nil {
				return err
			}
		}
	}
	namespaces := l.Client.CoreV1().Namespaces()
	if err := namespaces.Delete(ctx, name, metav1.DeleteOptions{}); err != nil {
		return ignoreNotFound(err)
	}
	if err := l.emptyNamespace(ctx, name); err != nil {
		return err
	}
	return ignoreNotFound(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		ns, err := namespaces.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		ns.Spec.Finalizers = nil
		_, err = namespaces.Finalize(ctx, ns, metav1.UpdateOptions{})
		return err
	}))
}

func (l *Lab) emptyNamespace(ctx context.Context, name string) error {
	lists, err := l.Client.Discovery().ServerPreferredNamespacedResources()
	if err != nil {
		return err
	}
	resources, err := discovery.GroupVersionResources(
		discovery.FilteredBy(discovery.SupportsAllVerbs{Verbs: []string{"deletecollection"}}, lists))
	if err != nil {
		return err
	}
	for resource := range resources {
		if err := l.Dynamic.Resource(resource).Namespace(name).DeleteCollection(ctx, immediately, metav1.ListOptions{}); err != nil {
			return fmt.Errorf("delete %s in %s: %w", resource.Resource, name, err)
		}
	}
	return nil
}

func (l *Lab) livePods() []*Pod {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.pods))
}

// WaitEvent returns once an object of some name has an Event with a reason and some text.
func (l *Lab) WaitEvent(ctx context.Context, name, reason, text string) error {
	return Eventually(ctx, func(ctx context.Context) error {
		events, err := l.Client.CoreV1().Events("").List(ctx, metav1.ListOptions{FieldSelector: "reason=" + reason + ",involvedObject.name=" + name})
		if err == nil && !slices.ContainsFunc(events.Items, func(event corev1.Event) bool { return strings.Contains(event.Message, text) }) {
			err = fmt.Errorf("no Event about %s says %q: %v", name, text, events.Items)
		}
		return err
	})
}
