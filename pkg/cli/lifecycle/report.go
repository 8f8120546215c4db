package lifecycle

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/printable"
)

// lagLimit is well above the time for which an agent may put off reporting a
// checkpoint that changed nothing for its pods.
const lagLimit = 5 * time.Minute

// report is the output of status.
type report struct {
	// Leader is the node of the leading controller.
	Leader           string                  `json:"leader,omitempty"`
	ReadyControllers int                     `json:"readyControllers"`
	Checkpoint       *v1alpha1.CheckpointRef `json:"checkpoint,omitempty"`
	Policies         int                     `json:"policies"`
	// Audit means that the agents enforce no policy.
	Audit    bool         `json:"audit,omitempty"`
	Nodes    []nodeReport `json:"nodes"`
	Problems []*problem   `json:"problems"`

	enforcing int
	// pending is what an installation still waits for, if anything.
	pending string
	// byCause finds a problem that another subject has too.
	byCause map[[2]string]*problem
}

type nodeReport struct {
	Name string `json:"name"`
	// Agent is Ready, None, or why the agent's pod is not ready.
	Agent      string                  `json:"agent"`
	Version    string                  `json:"version,omitempty"`
	Conditions []metav1.Condition      `json:"conditions,omitempty"`
	Checkpoint *v1alpha1.CheckpointRef `json:"checkpoint,omitempty"`
	// LagSeconds is the age of the oldest policy change that the node has not reported.
	LagSeconds int64 `json:"lagSeconds"`
}

type problem struct {
	Subjects []string `json:"subjects"`
	Cause    string   `json:"cause"`
	Advice   string   `json:"advice"`
}

func (r *report) add(subject, cause, advice string) {
	key := [2]string{cause, advice}
	if r.byCause[key] == nil {
		r.byCause[key] = &problem{Cause: cause, Advice: advice}
		r.Problems = append(r.Problems, r.byCause[key])
	}
	r.byCause[key].Subjects = append(r.byCause[key].Subjects, subject)
}

func (s *state) report() *report {
	r := &report{Policies: len(s.policies), Nodes: []nodeReport{}, Problems: []*problem{}, byCause: map[[2]string]*problem{}}
	if s.agents == nil {
		r.pending = "Waiting for the agents' DaemonSet"
		r.add("Picket", "not installed in "+s.namespace, "Run kubectl picket install, or name its namespace with --namespace.")
		return r
	}
	r.Audit = settingsOf(s.agents).audit
	s.reportControllers(r)
	s.reportNodes(r)
	for _, record := range s.policies {
		if policy := record.Spec.Policy; policy.Fault != "" {
			r.add(policy.Source.String(), policy.Fault, "Correct the policy. Until then it may allow less than it says, and never more.")
		}
	}
	r.pending = s.pending(r)
	return r
}

func (s *state) reportControllers(r *report) {
	if s.checkpoint != nil {
		r.Checkpoint = &v1alpha1.CheckpointRef{Term: s.checkpoint.Spec.Term, Seq: s.checkpoint.Spec.Seq}
	}
	for i := range s.controllerPods {
		pod := &s.controllerPods[i]
		if state, detail := podState(pod); state == podReady {
			r.ReadyControllers++
		} else if pod.DeletionTimestamp == nil {
			r.add(pod.Name, "the controller is not ready: "+detail, s.adviceOnPod(state, "controller"))
		}
	}
	// The lease's own times are by another clock, so the holder's pod vouches for it.
	if s.lease != nil && r.ReadyControllers > 0 {
		r.Leader, _, _ = strings.Cut(ptr.Deref(s.lease.Spec.HolderIdentity, ""), "_")
	}
	if r.Leader == "" {
		r.add(controllerName, "no controller leads, so policy changes and new pods are not published",
			fmt.Sprintf("The last verdicts hold. See kubectl -n %s describe deployment %s, and its logs.", s.namespace, controllerName))
	}
}

var conditionAdvice = map[string]string{
	v1alpha1.ConditionEnforcing:      "The node keeps its last verdicts, if it has any. Check that a controller leads, and read the agent's log.",
	v1alpha1.ConditionTrafficCovered: "Some traffic passes policies by. Change the node's network as the message says: see docs/troubleshooting.md.",
	v1alpha1.ConditionPoliciesLoaded: "Correct or split the policy. Until then it only isolates its pods.",
}

func (s *state) reportNodes(r *report) {
	pods := map[string]*corev1.Pod{}
	for i := range s.agentPods {
		if pod := &s.agentPods[i]; pods[nodeOf(pod)] == nil || pod.DeletionTimestamp == nil {
			pods[nodeOf(pod)] = pod
		}
	}
	statuses := map[string]v1alpha1.NodeStatus{}
	for _, node := range s.policyNodes {
		statuses[node.Name] = node.Status
	}
	slices.SortFunc(s.policies, func(a, b v1alpha1.PolicyRecord) int { return cmp.Compare(a.Spec.Seq, b.Spec.Seq) })

	for _, name := range s.nodes {
		status := statuses[name]
		node := nodeReport{Name: name, Agent: "None", Version: status.Version, Conditions: status.Conditions,
			Checkpoint: status.Checkpoint, LagSeconds: int64(s.lag(status.Checkpoint).Seconds())}
		var detail string
		if pods[name] != nil {
			node.Agent, detail = podState(pods[name])
		}
		r.Nodes = append(r.Nodes, node)
		switch {
		case pods[name] == nil:
			r.add(name, "no agent runs, so policies are not enforced or not kept current",
				fmt.Sprintf("See the node selector and the events in kubectl -n %s describe daemonset %s.", s.namespace, agentName))
			continue
		case node.Agent != podReady:
			r.add(name, "the agent is not ready: "+detail, s.adviceOnPod(node.Agent, "agent"))
		case len(status.Conditions) == 0:
			r.add(name, "the agent has not reported", s.adviceOnPod(node.Agent, "agent"))
		case meta.IsStatusConditionTrue(status.Conditions, v1alpha1.ConditionEnforcing):
			r.enforcing++
		}
		for _, condition := range status.Conditions {
			if condition.Status != metav1.ConditionTrue {
				r.add(name, fmt.Sprintf("%s is %s: %s", condition.Type, condition.Status, condition.Message),
					cmp.Or(conditionAdvice[condition.Type], "Read the agent's log."))
			}
		}
		if node.LagSeconds > int64(lagLimit.Seconds()) {
			r.add(name, "policy changes are not in force", "Check that the agent reaches the API server, and read its log.")
		}
	}
}

// lag needs the policies in the order of their checkpoints.
func (s *state) lag(reached *v1alpha1.CheckpointRef) time.Duration {
	if reached == nil {
		return 0
	}
	i, _ := slices.BinarySearchFunc(s.policies, reached.Seq+1, func(r v1alpha1.PolicyRecord, seq int64) int { return cmp.Compare(r.Spec.Seq, seq) })
	if i == len(s.policies) || s.policies[i].Spec.Triggered == nil {
		return 0
	}
	return max(0, s.now.Sub(s.policies[i].Spec.Triggered.Time))
}

func (s *state) pending(r *report) string {
	agents := s.agents.Status
	desired := int(agents.DesiredNumberScheduled)
	switch c := s.controllers; {
	case c == nil || c.Status.ObservedGeneration < c.Generation || c.Status.UpdatedReplicas != ptr.Deref(c.Spec.Replicas, 1) ||
		c.Status.Replicas != c.Status.UpdatedReplicas || c.Status.ReadyReplicas == 0 || r.Leader == "":
		return "Waiting for a controller to lead" + r.firstCause()
	case agents.ObservedGeneration < s.agents.Generation || desired == 0:
		return "Waiting for the agents to be scheduled"
	case int(min(agents.UpdatedNumberScheduled, agents.NumberReady)) < desired || r.enforcing < desired:
		return fmt.Sprintf("%d of %s enforce", min(r.enforcing, int(agents.UpdatedNumberScheduled), desired-1), printable.Count(desired, "node", "nodes")) + r.firstCause()
	}
	return ""
}

// firstCause shows, during a wait, what waiting will not mend.
func (r *report) firstCause() string {
	for _, p := range r.Problems {
		if strings.Contains(p.Cause, "BackOff") {
			return fmt.Sprintf(" (%s: %s)", printable.Some(p.Subjects, 10), printable.Text(p.Cause))
		}
	}
	return ""
}

// nodeOf also knows the node of a DaemonSet's pod that is not scheduled yet.
func nodeOf(pod *corev1.Pod) string {
	if pod.Spec.NodeName != "" || pod.Spec.Affinity == nil || pod.Spec.Affinity.NodeAffinity == nil {
		return pod.Spec.NodeName
	}
	for _, term := range ptr.Deref(pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution, corev1.NodeSelector{}).NodeSelectorTerms {
		for _, field := range term.MatchFields {
			return strings.Join(field.Values, ",")
		}
	}
	return ""
}

const podReady = "Ready"

// podState returns a word, as kubectl get shows it, and that word with its cause.
func podState(pod *corev1.Pod) (state, detail string) {
	explained := func(state, cause string) (string, string) {
		if cause = strings.TrimSpace(cause); cause == "" {
			return state, state
		}
		return state, state + ": " + cause[strings.LastIndexByte(cause, '\n')+1:]
	}
	if pod.DeletionTimestamp != nil {
		return explained("Terminating", "")
	}
	for _, condition := range pod.Status.Conditions {
		switch {
		case condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue:
			return explained(podReady, "")
		case condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse:
			return explained(condition.Reason, condition.Message)
		}
	}
	for _, container := range pod.Status.ContainerStatuses {
		if ended := cmp.Or(container.State.Terminated, container.LastTerminationState.Terminated); ended != nil && ended.ExitCode != 0 && container.State.Running == nil {
			if pod.Spec.RestartPolicy == corev1.RestartPolicyNever {
				return explained("Error", ended.Message)
			}
			return explained("CrashLoopBackOff", ended.Message)
		}
		if waiting := container.State.Waiting; waiting != nil {
			if strings.Contains(waiting.Reason, "Image") {
				return explained("ImagePullBackOff", container.Image)
			}
			return explained(waiting.Reason, waiting.Message)
		}
	}
	return explained("NotReady", pod.Status.Message)
}

func (s *state) adviceOnPod(state, component string) string {
	if state == "ImagePullBackOff" {
		return "Push the image where nodes can pull it, or load it on each, and run kubectl picket install --image IMAGE."
	}
	return fmt.Sprintf("Check that its node is Ready, and read kubectl -n %s logs --prefix -l %s", s.namespace, selecting(component).LabelSelector)
}
