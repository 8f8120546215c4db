package plan_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/controller/aws/plan"
	"picket.dev/picket/pkg/controller/publish"
	"picket.dev/picket/pkg/translate"
)

type portMap = map[int32]int32

const (
	peers     = "[{podSelector: {matchLabels: {peer: x}}}]"
	fromPeers = "ingress: [{from: " + peers + "}]"
	httpPort  = "ports: [{port: http}]"
)

var keyOfP = plan.Key{Kind: translate.KindNetworkPolicy, Namespace: "ns", Name: "p"}

func serving(name string, port int) string {
	return fmt.Sprintf("containers: [{ports: [{name: %s, containerPort: %d}]}]", name, port)
}

func toPeers(ports string) string { return "egress: [{to: " + peers + ", " + ports + "}]" }

// Each case starts with the pod "me" at 10.0.0.1.
func run(t *testing.T, cases map[string]func(*rig)) {
	for name, test := range cases {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, plan.Options{BatchPeriod: time.Second})
			r.pod("me", "10.0.0.1", "", "")
			test(r)
			r.restart()
			r.expectWrites()
		})
	}
}

func TestPods(t *testing.T) {
	run(t, map[string]func(*rig){
		"the address annotation needs trust, and one free address": func(r *rig) {
			for i, text := range []string{"10.9.9.9", "0.0.0.0/0", "not-an-ip", "0.0.0.0", "10.9.9.7,10.9.9.8", "10.0.0.1"} {
				r.pod(fmt.Sprint("p", i), "", "peer: x", "", func(pod *corev1.Pod) {
					pod.Annotations, pod.CreationTimestamp = map[string]string{awsv1alpha1.PodAddressAnnotation: text}, metav1.Now()
				})
			}
			r.policy("p", fromPeers)
			r.expect("me")
			r.trust = true
			r.restart()
			r.expect("me <10.9.9.9")
		},
		"finished pods are left out, and terminating ones kept": func(r *rig) {
			r.pod("done", "10.0.0.2", "peer: x", "", func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodSucceeded })
			r.pod("heir", "10.0.0.2", "", "")
			r.pod("failed", "10.0.0.3", "peer: x", "", func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodFailed })
			r.pod("going", "10.0.0.4", "peer: x", "", func(pod *corev1.Pod) { pod.DeletionTimestamp = new(metav1.Now()) })
			r.policy("p", fromPeers)
			r.expect("me <10.0.0.4")
		},
		"both families are written": func(r *rig) {
			r.pod("me", "10.0.0.1", "peer: x", "", func(pod *corev1.Pod) {
				pod.Status.PodIPs, pod.Status.HostIPs = []corev1.PodIP{{IP: "fd00::1"}}, []corev1.HostIP{{IP: "192.0.2.1"}, {IP: "fd01::1"}}
			})
			r.service("s", `10.96.0.1, "fd96::1"`, portMap{80: 80}, "10.0.0.1", "fd00::1")
			r.policy("p", toPeers(""))
			r.expect("me me >10.0.0.1 >10.96.0.1 >fd00::1 >fd96::1")
			if targets := r.objects()[0].Spec.PodSelectorEndpoints; targets[0].HostIP != "192.0.2.1" || targets[1].HostIP != "fd01::1" {
				r.Errorf("the targets are %v", targets)
			}
		},
		"selecting some of those that AWS's agent cannot tell apart is reported": func(r *rig) {
			r.pod("db-0", "10.0.0.2", "app: x", "")
			r.pod("db-1", "10.0.0.3", "app: x", "")
			r.pod("db-2", "", "", "")
			r.policy("p", "podSelector: {matchLabels: {app: x}}")
			if r.expect("db-0 db-1"); len(r.lost) > 0 {
				r.Errorf("the losses are %q", r.lost)
			}
			r.pod("db-2", "10.0.0.4", "", "")
			r.expectWrites()
			r.expectLost("only some of the pods named db-*")
		},
		"a change waits only if it follows a write closely": func(r *rig) {
			r.policy("p", fromPeers)
			r.sync()
			for i, test := range []struct{ after, wait time.Duration }{{time.Minute, 0}, {time.Second / 4, 3 * time.Second / 4}} {
				r.now = r.now.Add(test.after)
				r.pod(fmt.Sprint("p", i), fmt.Sprint("10.0.1.", i), "peer: x", "")
				if turn, due := r.planner.Due(r.now)[keyOfP]; !due || turn != (plan.Turn{Wait: test.wait, Paced: true}) {
					r.Errorf("%v after a write, its turn is %+v", test.after, turn)
				}
				r.policy("p", fmt.Sprintf("ingress: [{from: %s, ports: [{port: %d}]}]", peers, 80+i))
				r.sync()
			}
		},
	})
}

func TestServices(t *testing.T) {
	run(t, map[string]func(*rig){
		"one whose backend a negation leaves out stays closed": func(r *rig) {
			r.pod("db", "10.0.0.2", "app: db, tier: secret", "")
			r.service("s", "10.96.0.1", portMap{80: 80}, "10.0.0.2")
			r.policy("p", "egress: [{to: [{podSelector: {matchExpressions: [{key: tier, operator: NotIn, values: [secret]}]}}]}]")
			r.expect("me >10.0.0.1")
		},
		"a range is translated port by port": func(r *rig) {
			r.pod("b", "10.0.0.2", "peer: x", "")
			r.service("s1", "10.96.0.1", portMap{80: 8000, 5432: 5432}, "10.0.0.2")
			r.service("s2", "10.96.0.2", portMap{9000: 8000}, "10.0.0.2")
			r.service("s3", "10.96.0.3", portMap{8050: 8050}, "10.0.0.2")
			r.policy("p", toPeers("ports: [{port: 8000, endPort: 8100}]"))
			r.expect("me >10.0.0.2,TCP/8000-8100 >10.96.0.1,TCP/80 >10.96.0.2,TCP/9000 >10.96.0.3,TCP/8050")
		},
		"one with no selector follows its endpoints": func(r *rig) {
			r.service("s", "10.96.0.1", portMap{80: 80}, "198.51.100.1")
			r.policy("p", "egress: [{to: [{podSelector: {}}]}]")
			r.expect("me >10.0.0.1")
			r.policy("p", "egress: [{to: [{ipBlock: {cidr: 198.51.100.0/24}}]}]")
			r.expect("me >10.96.0.1 >198.51.100.0/24")
		},
		"its backends count, whatever labels it selects them by": func(r *rig) {
			r.policy("p", toPeers(""))
			r.pod("b", "10.0.0.2", "peer: x, app: web", "")
			r.expect("me >10.0.0.2")
			r.service("s", "10.96.0.1", portMap{80: 80}, "10.0.0.2")
			r.expect("me >10.0.0.2 >10.96.0.1")
		},
		"all of its ports that lead to an allowed one are open": func(r *rig) {
			r.pod("b", "10.0.0.2", "peer: x", "")
			r.service("s", "10.96.0.1", portMap{80: 8080, 81: 8080}, "10.0.0.2")
			r.policy("p", toPeers("ports: [{port: 8080}]"))
			r.expect("me >10.0.0.2,TCP/8080 >10.96.0.1,TCP/80-81")
		},
		"one with mixed backends stays closed, and that is reported": func(r *rig) {
			r.pod("a", "10.0.0.2", "peer: x", "")
			r.pod("b", "10.0.0.3", "peer: x", "")
			r.service("s", "10.96.0.1", portMap{80: 80}, "10.0.0.2", "10.0.0.3")
			r.policy("p", toPeers(""))
			r.expect("me >10.0.0.2 >10.0.0.3 >10.96.0.1")
			r.pod("b", "10.0.0.3", "", "")
			r.expect("me >10.0.0.2")
			r.expectLost("Service ns/s")
		},
		"a forbidden backend closes it without waiting for a batch": func(r *rig) {
			r.pod("a", "10.0.0.2", "peer: x", "")
			r.pod("b", "10.0.0.3", "", "")
			r.service("s", "10.96.0.1", portMap{80: 80}, "10.0.0.2")
			r.policy("p", toPeers(""))
			r.expect("me >10.0.0.2 >10.96.0.1")
			r.service("s", "10.96.0.1", portMap{80: 80}, "10.0.0.2", "10.0.0.3")
			if turn := r.planner.Due(r.now)[keyOfP]; turn != (plan.Turn{}) {
				r.Errorf("its turn is %+v", turn)
			}
			r.restart()
			r.expect("me >10.0.0.2")
		},
		"it is open on all ports only if all of its backends are": func(r *rig) {
			r.pod("a", "10.0.0.2", "peer: x", "")
			r.pod("b", "10.0.0.3", "", "")
			r.service("s", "10.96.0.1", portMap{80: 80, 81: 81}, "10.0.0.2", "10.0.0.3")
			r.policy("p", "egress: [{to: "+peers+"}, {to: [{podSelector: {matchLabels: {name: b}}}], ports: [{port: 80}]}]")
			r.expect("me >10.0.0.2 >10.0.0.3,TCP/80 >10.96.0.1,TCP/80")
		},
		"a rollout does not close it, in whatever order the watches report": func(r *rig) {
			r.pod("a", "10.0.0.2", "peer: x", "")
			old := r.pod("b", "10.0.0.3", "peer: x", "")
			r.service("s", "10.96.0.1", portMap{80: 80}, "10.0.0.2", "10.0.0.3")
			r.policy("p", toPeers(""))
			r.sync()
			r.remove(old)
			r.service("s", "10.96.0.1", portMap{80: 80}, "10.0.0.2", "10.0.0.3", "10.0.0.4")
			r.expect("me >10.0.0.2 >10.96.0.1")
			r.now = r.planner.Wake() // no pod has turned up
			r.expect("me >10.0.0.2")
		},
	})
}

func TestWhatClosesDoesNotWaitForTheWriteBudget(t *testing.T) {
	r := newRig(t, plan.Options{})
	r.policy("p", "podSelector: {matchLabels: {app: x}}, ingress: [{from: [{podSelector: {matchLabels: {peer: x}}}]}]")
	for _, change := range []struct {
		what, name, ip, labels string
		paced                  bool
	}{
		{"a new target", "a", "10.0.0.2", "app: x", false},
		{"a new peer", "b", "10.0.0.3", "peer: x", true},
		{"a peer that loses its label", "b", "10.0.0.3", "", false},
	} {
		r.sync()
		r.pod(change.name, change.ip, change.labels, "")
		if turn, due := r.planner.Due(r.now)[keyOfP]; !due || turn.Paced != change.paced {
			t.Errorf("%s: due is %t, and its turn is %+v", change.what, due, turn)
		}
		r.restart()
	}
}

func TestNamedPorts(t *testing.T) {
	run(t, map[string]func(*rig){
		"on ingress each target gets its own number": func(r *rig) {
			r.pod("a", "10.0.0.2", "app: x", serving("http", 80))
			r.policy("p", "podSelector: {matchLabels: {app: x}}, ingress: [{from: [{ipBlock: {cidr: 10.1.0.0/16}}], "+httpPort+"}]")
			r.expect("a <10.1.0.0/16,TCP/80")
			b := r.pod("b", "10.0.0.3", "app: x", "containers: [{ports: [{name: http, containerPort: 8080}, {name: admin, containerPort: 80}]}]")
			r.expect("a b", "a <10.1.0.0/16,TCP/80", "b <10.1.0.0/16,TCP/8080")
			r.remove(b)
			r.expect("a <10.1.0.0/16,TCP/80")
		},
		"pods that share rules in AWS's agent get what they agree on": func(r *rig) {
			r.pod("db-0", "10.0.0.2", "app: x", serving("http", 80))
			r.pod("db-1", "10.0.0.3", "app: x", serving("http", 8080))
			r.policy("p", "podSelector: {matchLabels: {app: x}}, ingress: [{"+httpPort+"}]")
			r.expect("db-0 db-1")
			r.expectLost("db-*")
		},
		"a sidecar's count": func(r *rig) {
			r.pod("me", "10.0.0.1", "", "initContainers: [{restartPolicy: Always, ports: [{name: http, containerPort: 15000}]}]")
			r.policy("p", "ingress: [{"+httpPort+"}]")
			r.expect("me <0.0.0.0/0,TCP/15000 <::/0,TCP/15000")
		},
		"on egress each destination gets its own number": func(r *rig) {
			r.pod("a", "10.0.0.2", "peer: x", serving("http", 80))
			r.pod("b", "10.0.0.3", "peer: x", serving("http", 8080))
			r.policy("p", toPeers(httpPort))
			r.expect("me >10.0.0.2,TCP/80 >10.0.0.3,TCP/8080")
		},
		"on egress they cover the pods of a block, or all": func(r *rig) {
			r.pod("a", "10.0.0.2", "", serving("http", 80))
			r.pod("b", "10.0.1.2", "", serving("http", 8080))
			r.policy("p", "egress: [{to: [{ipBlock: {cidr: 10.0.0.0/24}}], "+httpPort+"}]")
			r.expect("me >10.0.0.2,TCP/80")
			r.policy("p", "egress: [{"+httpPort+"}]")
			r.expect("me >10.0.0.2,TCP/80 >10.0.1.2,TCP/8080")
		},
	})
}

func TestPolicies(t *testing.T) {
	run(t, map[string]func(*rig){
		"an edit between a range and a port of the same digits": func(r *rig) {
			for _, step := range [][2]string{{"port: 1, endPort: 1024", "1-1024"}, {"port: 11024", "11024"}, {"port: 1, endPort: 1024", "1-1024"}} {
				r.policy("p", "ingress: [{from: [{ipBlock: {cidr: 10.1.0.0/16}}], ports: [{"+step[0]+"}]}]")
				r.expect("me <10.1.0.0/16,TCP/" + step[1])
			}
		},
		"rules of a direction that it does not govern are left out": func(r *rig) {
			r.policy("p", "policyTypes: [Ingress], egress: [{}]")
			if r.expect("me"); fmt.Sprint(r.objects()[0].Spec.PodIsolation) != "[Ingress]" {
				r.Errorf("it isolates %v", r.objects()[0].Spec.PodIsolation)
			}
		},
		"exceptions are subtracted": func(r *rig) {
			r.policy("p", "ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.0.0/10]}}], ports: [{protocol: UDP}]}]")
			r.expect("me <10.64.0.0/10,UDP/0 <10.128.0.0/9,UDP/0")
		},
		"an edit of its selector is written": func(r *rig) {
			r.policy("p", "")
			r.sync()
			r.policy("p", "podSelector: {matchLabels: {app: other}}")
			if r.expect(""); r.objects()[0].Spec.PodSelector.MatchLabels["app"] != "other" {
				r.Errorf("the selector is %v", r.objects()[0].Spec.PodSelector)
			}
		},
		"its deletion needs no garbage collector": func(r *rig) {
			policy := r.policy("p", "")
			r.expectWrites("create p-0")
			r.remove(policy)
			r.expectWrites("delete p-0")
		},
		"any name gives objects whose names lead back to it": func(r *rig) {
			for _, name := range []string{strings.Repeat("a", 58), strings.Repeat("a", 247), strings.Repeat("a.", 126) + "a", strings.Repeat("a.", 126) + "b"} {
				r.policy(name, "")
			}
			r.expect("me", "me", "me", "me")
			for _, object := range r.objects() {
				if object.Name != object.Spec.PolicyRef.Name+"-0" || len(validation.IsDNS1123Subdomain(object.Name)) > 0 {
					r.Errorf("%s has the parent %s", object.Name, object.Spec.PolicyRef.Name)
				}
			}
		},
		"too many ports for AWS's agent are reported": func(r *rig) {
			ports := ""
			for i := range 25 {
				ports += fmt.Sprintf("{port: %d},", 100+2*i)
			}
			r.policy("p", "ingress: [{ports: ["+ports+"]}]")
			r.sync()
			r.expectLost("24 ports")
		},
		"one in audit mode is reported, not written": func(r *rig) {
			policy := r.policy("p", "").DeepCopy()
			r.sync()
			policy.Annotations = map[string]string{translate.ModeAnnotation: translate.ModeAudit}
			r.apply(policy)
			r.expectWrites("delete p-0")
			r.expectLost("audit")
		},
		"a namespace's annotation isolates": func(r *rig) {
			r.apply(parse[corev1.Namespace](r, `metadata: {name: ns, uid: ns, annotations: {%s: "yes"}}`, translate.IsolationAnnotation))
			r.expect("me")
		},
	})
}

func TestObjects(t *testing.T) {
	theirs := func(r *rig, name, ownerKind, parent, spec string) {
		r.store(publish.Create, parse[awsv1alpha1.PolicyEndpoint](r,
			`metadata: {namespace: ns, name: %s, ownerReferences: [{kind: %s, name: %s, uid: policy, controller: true}]}, `+
				`spec: {policyRef: {namespace: ns, name: %[3]s}, podSelector: {matchLabels: {name: me}}, podIsolation: [Ingress], %s}`,
			name, ownerKind, parent, spec))
	}
	const me = "podSelectorEndpoints: [{hostIP: 192.0.2.1, podIP: 10.0.0.1, name: me, namespace: ns}]"
	run(t, map[string]func(*rig){
		"one that is deleted or edited is repaired": func(r *rig) {
			r.policy("p", "")
			r.sync()
			r.store(publish.Delete, r.objects()[0])
			r.expectWrites("create p-0")
			edited := r.objects()[0].DeepCopy()
			edited.OwnerReferences, edited.Spec.Ingress = nil, []awsv1alpha1.Entry{{CIDR: "0.0.0.0/0"}, {CIDR: "junk"}}
			r.store(publish.Update, edited)
			r.expect("me")
		},
		"only a version that is no echo is fetched": func(r *rig) {
			r.policy("p", "")
			write, name, fetches := r.planner.Plan(r.now, keyOfP).Writes[0], types.NamespacedName{Namespace: "ns", Name: "p-0"}, 0
			see := func(version string) { r.planner.ObserveVersion(name, version, func() { fetches++ }) }
			r.planner.Begin(write)
			r.store(publish.Create, write.Object())
			see("1")
			r.planner.Done(write, "1", nil)
			if see("1"); fetches != 0 {
				r.Errorf("an echo was fetched")
			}
			if see("2"); fetches != 1 {
				r.Errorf("an edit was fetched %d times", fetches)
			}
		},
		"one that a new list lacks is made again": func(r *rig) {
			r.policy("p", "")
			r.sync()
			r.planner.Relist(nil, "0") // older than the write
			r.expectWrites()
			clear(r.stored)
			r.planner.Relist(nil, "1000")
			r.expectWrites("create p-0")
		},
		"another kind's with the same name are neither touched nor joined": func(r *rig) {
			r.policy("p", "")
			r.sync()
			theirs(r, "p-abcde", "ApplicationNetworkPolicy", "p", "ingress: [{cidr: 0.0.0.0/0}]")
			r.expect("<0.0.0.0/0", "me")
			if objects := r.objects(); objects[0].Spec.PolicyRef == objects[1].Spec.PolicyRef {
				r.Errorf("both have the parent %v", objects[0].Spec.PolicyRef)
			}
		},
		"AWS's are adopted as they are": func(r *rig) {
			theirs(r, "p-abcde", "NetworkPolicy", "p", me+", ingress: [{cidr: 10.1.0.0/16, ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 81}, {protocol: TCP, port: 80}]}]")
			r.policy("p", "ingress: [{from: [{ipBlock: {cidr: 10.1.0.0/16}}], ports: [{port: 80}, {port: 81}, {protocol: UDP, port: 53}]}]")
			r.expectWrites()
		},
		"one whose deletion would crash AWS's agent is only emptied": func(r *rig) {
			long := strings.Repeat("a", 253)
			theirs(r, long[:63], "NetworkPolicy", long, me)
			r.policy(long, "")
			r.expect("", "me")
		},
		"entries stay in their chunks": func(r *rig) {
			pods := make([]*corev1.Pod, 450)
			for i := range pods {
				pods[i] = r.pod(fmt.Sprint("p", i), fmt.Sprintf("10.1.%d.%d", i/256, i%256), "peer: x", "")
			}
			r.policy("p", "ingress: [{from: "+peers+", ports: [{port: 80}]}, {from: "+peers+", ports: [{port: 443}]}]")
			r.expectWrites("create p-0", "create p-1", "create p-2")
			noted := pods[7].DeepCopy()
			noted.Annotations = map[string]string{"note": "x"}
			r.apply(noted)
			r.expectWrites()
			r.remove(pods[300])
			r.expectWrites("update p-1")
			r.pod("new", "10.2.0.1", "peer: x", "")
			r.expectWrites("update p-1")
			for _, pod := range pods[400:] {
				r.remove(pod)
			}
			r.expectWrites("delete p-2")
		},
	})
}
