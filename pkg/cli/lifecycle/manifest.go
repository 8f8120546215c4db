// Package lifecycle holds the commands that install Picket, report on it and remove it.
package lifecycle

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"picket.dev/picket/manifests"
	"picket.dev/picket/pkg/apply"
	"picket.dev/picket/pkg/cli"
)

// Names that the manifests use.
const (
	agentName      = "picket-agent"
	controllerName = "picket-controller"
	nameLabel      = "app.kubernetes.io/name"
	componentLabel = "app.kubernetes.io/component"
	confVolume     = "cni-conf"
	binVolume      = "cni-bin"
	masterFlag     = "--master="
	auditFlag      = "--audit"
	fieldManager   = "kubectl-picket"
)

// installation is Picket in one namespace of one cluster, present or not.
type installation struct {
	*cli.Clients
	namespace string
}

func open(env *cli.Env) (*installation, error) {
	clients, err := env.Clients()
	return &installation{clients, env.PicketNamespace()}, err
}

// agents returns the DaemonSet, or nil.
func (in *installation) agents(ctx context.Context) (*appsv1.DaemonSet, error) {
	return orNil(in.Kube.AppsV1().DaemonSets(in.namespace).Get(ctx, agentName, metav1.GetOptions{}))
}

// ownAgents is agents for a command that is about to change the installation.
func (in *installation) ownAgents(ctx context.Context) (*appsv1.DaemonSet, error) {
	// The cluster-scoped objects would be taken from under another installation.
	binding, err := orNil(in.Kube.RbacV1().ClusterRoleBindings().Get(ctx, agentName, metav1.GetOptions{}))
	if err != nil {
		return nil, err
	}
	if binding != nil && len(binding.Subjects) == 1 && binding.Subjects[0].Namespace != in.namespace {
		return nil, fmt.Errorf("this cluster's Picket is in the namespace %[1]s: add --namespace %[1]s", binding.Subjects[0].Namespace)
	}
	agents, err := in.agents(ctx)
	if agents != nil && agents.Labels["app.kubernetes.io/managed-by"] == "Helm" {
		return nil, fmt.Errorf("this Picket is the Helm release %s: use helm upgrade or helm uninstall", agents.Annotations["meta.helm.sh/release-name"])
	}
	return agents, err
}

func (in *installation) pods(ctx context.Context, component string) ([]corev1.Pod, error) {
	list, err := in.Kube.CoreV1().Pods(in.namespace).List(ctx, selecting(component))
	return list.Items, err
}

func selecting(component string) metav1.ListOptions {
	return metav1.ListOptions{LabelSelector: nameLabel + "=picket," + componentLabel + "=" + component}
}

func orNil[T any](object *T, err error) (*T, error) {
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return object, nil
}

// settings are what differs between clusters.
type settings struct {
	image, confDir, binDir, apiServer string
	audit                             bool
	agentArgs                         []string
}

func (s *settings) addNodeFlags(flags *pflag.FlagSet) {
	flags.StringVar(&s.image, "image", s.image, "The image that make image or make push built.")
	flags.StringVar(&s.confDir, "cni-conf-dir", s.confDir, "The folder of CNI configurations on each node.")
	flags.StringVar(&s.binDir, "cni-bin-dir", s.binDir, "The folder of CNI plugins on each node.")
}

// keep takes from an installation each setting for which no flag was given.
func (s *settings) keep(agents *appsv1.DaemonSet, flags *pflag.FlagSet) {
	if agents == nil {
		return
	}
	installed := settingsOf(agents)
	for name, take := range map[string]func(){
		"image":        func() { s.image = installed.image },
		"cni-conf-dir": func() { s.confDir = installed.confDir },
		"cni-bin-dir":  func() { s.binDir = installed.binDir },
		"api-server":   func() { s.apiServer = installed.apiServer },
		"audit":        func() { s.audit = installed.audit },
		"agent-arg":    func() { s.agentArgs = installed.agentArgs },
	} {
		if !flags.Changed(name) {
			take()
		}
	}
}

func (s *settings) validate() error {
	switch {
	case s.image == "":
		return errors.New("--image is empty")
	case !strings.HasPrefix(s.confDir, "/") || !strings.HasPrefix(s.binDir, "/"):
		return fmt.Errorf("--cni-conf-dir %q and --cni-bin-dir %q must be absolute paths on the nodes", s.confDir, s.binDir)
	case s.apiServer != "" && !strings.HasPrefix(s.apiServer, "https://"):
		return fmt.Errorf("--api-server %q is not an https:// URL", s.apiServer)
	}
	return nil
}

func settingsOf(agents *appsv1.DaemonSet) settings {
	pod := agents.Spec.Template.Spec
	s := settings{image: pod.Containers[0].Image}
	for _, volume := range pod.Volumes {
		switch {
		case volume.HostPath == nil:
		case volume.Name == confVolume:
			s.confDir = volume.HostPath.Path
		case volume.Name == binVolume:
			s.binDir = volume.HostPath.Path
		}
	}
	standard := standardAgents().Spec.Template.Spec.Containers[0].Args
	for _, arg := range pod.Containers[0].Args {
		switch {
		case strings.HasPrefix(arg, masterFlag):
			s.apiServer = strings.TrimPrefix(arg, masterFlag)
		case arg == auditFlag:
			s.audit = true
		case !slices.Contains(standard, arg):
			s.agentArgs = append(s.agentArgs, arg)
		}
	}
	return s
}

func (s *settings) configure(pod *corev1.PodSpec, isAgent bool) {
	container := &pod.Containers[0]
	container.Image = s.image
	container.Args[slices.Index(container.Args, masterFlag)] += s.apiServer
	if !isAgent {
		return
	}
	if s.audit {
		container.Args = append(container.Args, auditFlag)
	}
	container.Args = append(container.Args, slices.DeleteFunc(slices.Clone(s.agentArgs), func(arg string) bool { return arg == "" })...)
	for _, volume := range pod.Volumes {
		if path, ok := map[string]string{confVolume: s.confDir, binVolume: s.binDir}[volume.Name]; ok {
			volume.HostPath.Path = path
		}
	}
}

// objects returns the manifest with the settings, in a namespace.
func (s *settings) objects(namespace string) []*apply.Object {
	objects := standardObjects()
	for _, object := range objects {
		if object.GetNamespace() != "" {
			object.SetNamespace(namespace)
		}
		switch kind := object.GetKind(); kind {
		case "DaemonSet", "Deployment":
			edit(object, func(pod *corev1.PodSpec) { s.configure(pod, kind == "DaemonSet") }, "spec", "template", "spec")
		case "ClusterRoleBinding", "RoleBinding":
			edit(object, func(binding *rbacv1.RoleBinding) { binding.Subjects[0].Namespace = namespace })
		}
	}
	return objects
}

// What follows works on the embedded manifest alone, so an error is a bug.

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func standardObjects() []*apply.Object { return must(apply.Decode(manifests.Install)) }

// standardAgents decodes one document, because every command's start pays for it.
func standardAgents() *appsv1.DaemonSet {
	documents := bytes.Split(manifests.Install, []byte("\n---"))
	i := slices.IndexFunc(documents, func(document []byte) bool { return bytes.Contains(document, []byte("\nkind: DaemonSet")) })
	return typed[appsv1.DaemonSet](must(apply.Decode(documents[i]))[0].Object)
}

func typed[T any](content map[string]any) *T {
	value := new(T)
	return must(value, runtime.DefaultUnstructuredConverter.FromUnstructured(content, value))
}

// edit changes the part of an object at a path, as its Go type.
func edit[T any](object *apply.Object, change func(*T), path ...string) {
	field, _, err := unstructured.NestedFieldNoCopy(object.Object, path...)
	content := must(field, err).(map[string]any)
	value := typed[T](content)
	change(value)
	maps.Copy(content, must(runtime.DefaultUnstructuredConverter.ToUnstructured(value)))
}
