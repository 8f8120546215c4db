package workload

import (
	"fmt"
	"maps"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

const (
	metricsPort = 9090
	podLabel    = "statefulset.kubernetes.io/pod-name"
)

// App is a Deployment's worth of pods, labelled app=Name.
type App struct {
	Namespace, Name string
	// Pods are those that the cluster started with.
	Pods []*corev1.Pod

	owner  metav1.OwnerReference
	labels map[string]string
	spec   corev1.PodSpec
	names  map[string]bool
}

// AddApp adds an app whose pods have some labels besides the usual ones.
func (c *Cluster) AddApp(namespace, name string, replicas int, labels map[string]string) *App {
	hash := c.suffix(10)
	app := &App{
		Namespace: namespace, Name: name, spec: podSpec(name), names: map[string]bool{},
		owner:  metav1.OwnerReference{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: name + "-" + hash, UID: c.uid(), Controller: new(true)},
		labels: map[string]string{"app": name, "app.kubernetes.io/version": "1.4.2", "pod-template-hash": hash},
	}
	maps.Copy(app.labels, labels)
	for range replicas {
		app.Pods = append(app.Pods, c.NewPod(app))
	}
	c.Pods = append(c.Pods, app.Pods...)
	return app
}

func (c *Cluster) suffix(length int) string {
	const alphabet = "bcdfghjklmnpqrstvwxz2456789"
	text := make([]byte, length)
	for i := range text {
		text[i] = alphabet[c.random.IntN(len(alphabet))]
	}
	return string(text)
}

// NewPod returns one more running pod of an app, at an address that no pod has
// had. It does not add it to the cluster.
func (c *Cluster) NewPod(app *App) *corev1.Pod {
	name := ""
	for name == "" || app.names[name] {
		name = app.owner.Name + "-" + c.suffix(5)
	}
	app.names[name] = true
	pod := &corev1.Pod{ObjectMeta: c.meta(app.Namespace, name), Spec: app.spec}
	pod.GenerateName, pod.OwnerReferences, pod.Labels = app.owner.Name+"-", []metav1.OwnerReference{app.owner}, maps.Clone(app.labels)
	pod.Annotations = scrapeAnnotations
	if c.shape == Unique {
		pod.Labels[podLabel], pod.Labels["instance-"+c.suffix(8)] = name, string(pod.UID)
	}
	node := c.Nodes[c.random.IntN(len(c.Nodes))]
	pod.Spec.NodeName = node.Name
	c.lastAddr = c.lastAddr.Next()
	addr, host, container := c.lastAddr.String(), node.Status.Addresses[0].Address, &app.spec.Containers[0]
	pod.Status = corev1.PodStatus{
		Phase: corev1.PodRunning, Conditions: readyConditions, StartTime: &created, QOSClass: corev1.PodQOSBurstable,
		HostIP: host, HostIPs: []corev1.HostIP{{IP: host}}, PodIP: addr, PodIPs: []corev1.PodIP{{IP: addr}},
		ContainerStatuses: []corev1.ContainerStatus{{
			Name: container.Name, Image: container.Image, Ready: true, Started: new(true),
			ImageID: container.Image + "@sha256:" + c.suffix(64), ContainerID: "containerd://" + c.suffix(64),
			State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: created}},
		}},
	}
	return pod
}

var scrapeAnnotations = map[string]string{"prometheus.io/scrape": "true", "prometheus.io/port": strconv.Itoa(metricsPort)}

var readyConditions = func() (conditions []corev1.PodCondition) {
	for _, kind := range []corev1.PodConditionType{
		corev1.PodReadyToStartContainers, corev1.PodInitialized, corev1.PodReady, corev1.ContainersReady, corev1.PodScheduled,
	} {
		conditions = append(conditions, corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: created})
	}
	return conditions
}()

// podSpec has what a typical server's has, since an engine must read past it all.
func podSpec(app string) corev1.PodSpec {
	probe := &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/healthz", Port: intstr.FromString("http")}}}
	container := corev1.Container{
		Name: app, Image: "registry.example/shop/" + app + ":1.4.2", Args: []string{"--config=/etc/app/config.yaml", "--log-format=json"},
		Ports: []corev1.ContainerPort{
			{Name: "http", ContainerPort: AppPort, Protocol: corev1.ProtocolTCP},
			{Name: "metrics", ContainerPort: metricsPort, Protocol: corev1.ProtocolTCP},
		},
		Resources: corev1.ResourceRequirements{
			Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m"), corev1.ResourceMemory: resource.MustParse("128Mi")},
			Limits:   corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("256Mi")},
		},
		LivenessProbe: probe, ReadinessProbe: probe,
		VolumeMounts: []corev1.VolumeMount{
			{Name: "config", MountPath: "/etc/app"},
			{Name: "api-access", MountPath: "/var/run/secrets/kubernetes.io/serviceaccount", ReadOnly: true},
		},
		SecurityContext: &corev1.SecurityContext{RunAsNonRoot: new(true), AllowPrivilegeEscalation: new(false)},
	}
	if app == "kube-dns" {
		container.Ports = append(container.Ports,
			corev1.ContainerPort{Name: "dns", ContainerPort: 53, Protocol: corev1.ProtocolUDP},
			corev1.ContainerPort{Name: "dns-tcp", ContainerPort: 53, Protocol: corev1.ProtocolTCP})
	}
	for i := range 6 {
		container.Env = append(container.Env, corev1.EnvVar{Name: fmt.Sprint("UPSTREAM_URL_", i), Value: fmt.Sprintf("http://app-%d:%d/api/v1", i, AppPort)})
	}
	return corev1.PodSpec{
		Containers: []corev1.Container{container},
		Volumes: []corev1.Volume{
			{Name: "config", VolumeSource: corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: app}}}},
			{Name: "api-access", VolumeSource: corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{
				{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{Path: "token"}},
				{ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: corev1.LocalObjectReference{Name: "kube-root-ca.crt"}}},
			}}}},
		},
		ServiceAccountName: "default",
		Tolerations: []corev1.Toleration{
			{Key: corev1.TaintNodeNotReady, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: new(int64(300))},
			{Key: corev1.TaintNodeUnreachable, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: new(int64(300))},
		},
	}
}
