package explain

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"picket.dev/picket/pkg/insight/model"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/pkg/printable"
)

// kinds maps what kubectl accepts for a kind to the kind.
var kinds = func() map[string]string {
	kinds := map[string]string{}
	for kind, short := range map[string]string{
		"Pod": "po", "Service": "svc", "Deployment": "deploy", "StatefulSet": "sts", "DaemonSet": "ds",
		"ReplicaSet": "rs", "ReplicationController": "rc", "Job": "job", "CronJob": "cj",
	} {
		kinds[short], kinds[strings.ToLower(kind)], kinds[strings.ToLower(kind)+"s"] = kind, kind, kind
	}
	return kinds
}()

// target is what the user named as an end.
type target struct {
	name string
	// backends are its pods or addresses. As a destination they have ports.
	backends []model.Backend
	service  *corev1.Service
	// namesake is a Service with the name of the workload.
	namesake *corev1.Service
	// single means that it is one pod for good, not one of a workload's.
	single bool
	// only, if not nil, lists addresses whose families are the only ones in play.
	only []netip.Addr
}

func ofPods(name string, pods []*model.Pod) *target {
	t := &target{name: name}
	for _, pod := range pods {
		t.backends = append(t.backends, model.Backend{Pod: pod})
	}
	return t
}

// serviceHost matches the names that DNS has for a Service in another namespace.
var serviceHost = regexp.MustCompile(`^([^./]+)\.([^./]+)(\.svc(\..*)?)?$`)

// find reads an address, [NAMESPACE/][KIND/]NAME, or a Service's name in DNS.
func (e *explainer) find(text string) (*target, error) {
	if addr, ok := podinfo.ParseAddr(text); ok {
		t := &target{name: addr.String(), backends: []model.Backend{{Addr: addr}}, single: true, only: []netip.Addr{addr}}
		if pod := e.PodAt(addr); pod != nil {
			t.name = pod.String()
		}
		return t, nil
	}
	if _, err := netip.ParsePrefix(text); err == nil {
		return nil, fmt.Errorf("%s is a range: give one address", text)
	}
	namespace, kind, name := e.Namespace, "", text
	switch parts := strings.Split(text, "/"); {
	case len(parts) == 2 && kinds[strings.ToLower(parts[0])] != "" && e.NamespaceLabels(parts[0]) == nil:
		kind, name = parts[0], parts[1]
	case len(parts) == 2:
		namespace, name = parts[0], parts[1]
	case len(parts) >= 3:
		namespace, kind, name = parts[0], parts[1], strings.Join(parts[2:], "/")
	}
	kind, _, _ = strings.Cut(strings.ToLower(kind), ".")
	is := func(other string) bool { return kind == "" || kinds[kind] == other || strings.EqualFold(kind, other) }

	if pod := e.Pod(namespace, name); pod != nil && is("Pod") {
		return &target{name: pod.String(), backends: []model.Backend{{Pod: pod}}, single: true}, nil
	}
	var found []*target
	var names []string
	for _, w := range e.In(namespace) {
		if w.Name == name && is(w.Kind) {
			found, names = append(found, ofPods(w.String(), w.Active())), append(names, w.LongName())
		} else if at := slices.IndexFunc(w.Pods, func(pod *model.Pod) bool { return pod.Name == name }); at >= 0 && w.Name != name && is("Pod") {
			return &target{name: w.Pods[at].String(), backends: []model.Backend{{Pod: w.Pods[at]}}, single: true}, nil
		}
	}
	if len(found) > 1 {
		return nil, fmt.Errorf("%q could be %s", text, strings.Join(names, " or "))
	}
	service := e.Services[types.NamespacedName{Namespace: namespace, Name: name}]
	switch {
	case len(found) == 1:
		found[0].namesake = service
		return found[0], nil
	case service != nil && is("Service"):
		return e.ofService(service), nil
	}
	if host := serviceHost.FindStringSubmatch(text); host != nil && (host[3] != "" || e.Services[types.NamespacedName{Namespace: host[2], Name: host[1]}] != nil) {
		return e.find(host[2] + "/svc/" + host[1])
	}
	return nil, e.notFound(namespace, kind, name)
}

func (e *explainer) ofService(service *corev1.Service) *target {
	t := ofPods(serviceName(service), e.Selected(service))
	t.service, t.only = service, model.ClusterIPs(service)
	return t
}

func serviceName(service *corev1.Service) string {
	return printable.Name(service.Namespace, "svc/"+service.Name)
}

func (e *explainer) notFound(namespace, kind, name string) error {
	if e.Pods[types.NamespacedName{Namespace: namespace, Name: name}] != nil && e.Pod(namespace, name) == nil {
		return fmt.Errorf("the pod %s has finished, so it has no address", printable.Name(namespace, name))
	}
	what := "pod, workload or Service"
	if kind != "" {
		what = printable.Text(kind)
	}
	message := fmt.Sprintf("there is no %s %q in the namespace %q", what, name, namespace)
	var elsewhere, beside []string
	for _, w := range e.Workloads {
		if w.Name == name && kind != "" {
			elsewhere = append(elsewhere, w.LongName())
		} else if w.Name == name {
			elsewhere = append(elsewhere, w.String())
		} else if w.Namespace == namespace {
			beside = append(beside, printable.Text(w.Name))
		}
	}
	switch {
	case len(elsewhere) > 0:
		message += "; there is " + printable.Some(elsewhere, 5)
	case strings.Contains(name, ".") && namespace == e.Namespace:
		message += "; for a host outside the cluster, give its address"
	case len(beside) > 0:
		message += ", which has " + printable.Some(beside, 10)
	}
	return errors.New(message)
}

// route follows a destination through a Service, and gives its backends their ports.
func (e *explainer) route(t *target) (_ *target, err error) {
	port := e.Port
	if addr := t.backends; t.service == nil && addr[0].Pod == nil && e.PodAt(addr[0].Addr) == nil {
		if service, number := e.ServiceAt(addr[0].Addr, e.Protocol, port); service != nil {
			e.note("%s is an address of %s.", t.name, serviceName(service))
			if !slices.Contains(model.ClusterIPs(service), addr[0].Addr) {
				e.note("A node that passes the connection on to another node may replace the source with its own address.")
			}
			only := t.only
			t, port = e.ofService(service), number
			t.only = only
		}
	}
	if t.service != nil {
		t.backends, err = e.Backends(t.service, e.Protocol, port)
		return t, err
	}
	for i := range t.backends {
		t.backends[i].Port = port
	}
	if t.namesake != nil {
		if backends, err := e.Backends(t.namesake, e.Protocol, port); err == nil && backends[0].Port != port {
			e.note("This is about port %d of the pods. %s sends that port to %d: name it to ask about that.", port, serviceName(t.namesake), backends[0].Port)
		}
	}
	return t, nil
}

// end is a model.End that has its port, if it is a destination.
type end struct {
	model.End
	name string
	port uint16
	// assumed means that the address is a stand-in.
	assumed bool
	// single means that the user named this very pod.
	single bool
}

// ends returns a target's ends in a family.
func (e *explainer) ends(t *target, family model.Family) (ends []end) {
	if t.only != nil && !slices.ContainsFunc(t.only, func(addr netip.Addr) bool { return model.FamilyOf(addr) == family }) {
		return nil
	}
	for _, backend := range t.backends {
		if backend.Pod != nil {
			if found, ok := e.End(backend.Pod, family); ok {
				ends = append(ends, end{found, backend.Pod.String(), backend.Port, len(backend.Pod.Addrs) == 0, t.single})
			}
		} else if addr := backend.Addr; model.FamilyOf(addr) != family {
			continue
		} else if pod := e.PodAt(addr); pod != nil {
			ends = append(ends, end{End: model.End{Pod: pod, Addr: addr}, name: pod.String(), port: backend.Port, single: t.single})
		} else {
			ends = append(ends, end{End: model.End{Addr: addr, Node: e.NodeAt(addr)}, name: addr.String(), port: backend.Port})
		}
	}
	return ends
}
