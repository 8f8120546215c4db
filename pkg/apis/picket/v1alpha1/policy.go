package v1alpha1

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Policy is a source policy of any kind, in the one form that agents compile.
// Nothing in it is implied by absence: an empty list matches nothing.
type Policy struct {
	// Source names the object that this was resolved from.
	Source Source `json:"source"`
	// Tier says when the rules are consulted.
	Tier Tier `json:"tier"`
	// Priority orders the policies of a tier, lowest first. Ties go by name.
	// +optional
	Priority int32 `json:"priority,omitempty"`
	// Audit takes the policy out of enforcement. Agents report the flows whose
	// verdict it would change.
	// +optional
	Audit bool `json:"audit,omitempty"`
	// Subject selects the pods that the policy applies to.
	Subject PodSelection `json:"subject"`
	// Ingress governs connections to the subjects. In the Namespace tier its
	// presence isolates them, even with no rules.
	// +optional
	Ingress *RuleList `json:"ingress,omitempty"`
	// Egress governs connections from the subjects, in the same way.
	// +optional
	Egress *RuleList `json:"egress,omitempty"`
	// Fault says why the rules are not the source's own. Such a policy allows
	// no more than its source would.
	// +optional
	Fault string `json:"fault,omitempty"`
}

// Source identifies one version of a user's object.
type Source struct {
	// Kind is the object's kind.
	Kind string `json:"kind"`
	// Namespace is the object's namespace, if it has one.
	// +optional
	Namespace string `json:"namespace,omitempty"`
	// Name is the object's name.
	Name string `json:"name"`
	// UID is the object's UID.
	// +optional
	UID types.UID `json:"uid,omitempty"`
	// Generation is the generation that was resolved.
	// +optional
	Generation int64 `json:"generation,omitempty"`
}

// String names the object as kubectl would, after its kind.
func (s Source) String() string {
	if s.Namespace == "" {
		return s.Kind + " " + s.Name
	}
	return s.Kind + " " + s.Namespace + "/" + s.Name
}

// Tier is a stage of the verdict.
//
// +kubebuilder:validation:Enum=Admin;Namespace;Baseline
type Tier string

// The tiers, in the order in which they are consulted.
const (
	TierAdmin     Tier = "Admin"
	TierNamespace Tier = "Namespace"
	TierBaseline  Tier = "Baseline"
)

// RuleList holds a policy's rules for one direction.
type RuleList struct {
	// Rules are in the source's order, one for each of its rules.
	// +optional
	// +listType=atomic
	Rules []Rule `json:"rules,omitempty"`
}

// Action is what a matching rule does.
//
// +kubebuilder:validation:Enum=Accept;Deny;Pass
type Action string

// The actions. Pass skips the rest of its tier.
const (
	ActionAccept Action = "Accept"
	ActionDeny   Action = "Deny"
	ActionPass   Action = "Pass"
)

// Rule matches a connection when one of its peers and one of its ports do.
type Rule struct {
	// Name is the source rule's name, if it has one.
	// +optional
	Name string `json:"name,omitempty"`
	// Action is what happens to a matching connection.
	Action Action `json:"action"`
	// AllPeers matches every address.
	// +optional
	AllPeers bool `json:"allPeers,omitempty"`
	// Pods are peers chosen by labels.
	// +optional
	// +listType=atomic
	Pods []PodPeer `json:"pods,omitempty"`
	// Blocks are peers chosen by address.
	// +optional
	// +listType=atomic
	Blocks []Block `json:"blocks,omitempty"`
	// AllPorts matches every protocol and port.
	// +optional
	AllPorts bool `json:"allPorts,omitempty"`
	// Ports are the destination ports that match.
	// +optional
	// +listType=atomic
	Ports []Port `json:"ports,omitempty"`
}

// PodSelection selects the pods that meet all of the fields that are set. With
// none set, that is every pod in the cluster.
type PodSelection struct {
	// Namespace is the one namespace to look in.
	// +optional
	Namespace string `json:"namespace,omitempty"`
	// NamespaceSelector selects namespaces by their labels.
	// +optional
	NamespaceSelector *metav1.LabelSelector `json:"namespaceSelector,omitempty"`
	// PodSelector selects pods by their labels.
	// +optional
	PodSelector *metav1.LabelSelector `json:"podSelector,omitempty"`
}

// PodPeer is a selection of pods as agents see it. Agents match the namespace
// fields themselves. They do not know other nodes' pod labels, so the
// controller matches podSelector and marks the pods with the set.
type PodPeer struct {
	PodSelection `json:",inline"`
	// Set is the peer set that a pod must be in. It is present exactly when
	// podSelector is.
	// +optional
	Set SetID `json:"set,omitempty"`
}

// Block is an address range with holes.
type Block struct {
	// CIDR is the range, with its host bits masked.
	// +kubebuilder:validation:MaxLength=43
	CIDR string `json:"cidr"`
	// Except lists the ranges left out of this block alone.
	// +optional
	// +listType=atomic
	// +kubebuilder:validation:items:MaxLength=43
	Except []string `json:"except,omitempty"`
}

// Port is a named port, or an inclusive range of numbers.
type Port struct {
	// Protocol is the transport. Only a named port may leave it out, and then
	// takes the one that the destination pod declares.
	// +optional
	// +kubebuilder:validation:Enum=TCP;UDP;SCTP
	Protocol corev1.Protocol `json:"protocol,omitempty"`
	// Name is resolved on the destination pod. With it, the range is unused.
	// +optional
	Name string `json:"name,omitempty"`
	// First is the lowest port of the range.
	// +optional
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=65535
	First int32 `json:"first,omitempty"`
	// Last is the highest port of the range.
	// +optional
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=65535
	Last int32 `json:"last,omitempty"`
}

// Stub returns a policy with the same subjects that allows nothing, to stand in
// for one that cannot be published or loaded.
func (p *Policy) Stub(fault string) *Policy {
	closed := func(list *RuleList) *RuleList {
		if list == nil {
			return nil
		}
		// Outside the Namespace tier an absent rule opens: what a Deny would
		// have dropped, or a Pass have left to a later tier's denial.
		for _, rule := range list.Rules {
			if rule.Action != ActionAccept {
				return &RuleList{Rules: []Rule{{Action: ActionDeny, AllPeers: true, AllPorts: true}}}
			}
		}
		return &RuleList{}
	}
	stub := *p
	stub.Ingress, stub.Egress, stub.Fault = closed(p.Ingress), closed(p.Egress), fault
	return &stub
}
