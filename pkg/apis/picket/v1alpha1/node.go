package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// PolicyNode is an agent's report on its node, and has the node's name. Only
// the controller and people read it.
//
// +genclient
// +genclient:nonNamespaced
// +genclient:noStatus
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object
// +kubebuilder:resource:scope=Cluster,shortName=pnode,categories=picket
// +kubebuilder:printcolumn:name="Enforcing",type=string,JSONPath=".status.conditions[?(@.type=='Enforcing')].status"
// +kubebuilder:printcolumn:name="Covered",type=string,JSONPath=".status.conditions[?(@.type=='TrafficCovered')].status"
// +kubebuilder:printcolumn:name="Loaded",type=string,JSONPath=".status.conditions[?(@.type=='PoliciesLoaded')].status"
// +kubebuilder:printcolumn:name="Checkpoint",type=integer,JSONPath=".status.checkpoint.seq"
// +kubebuilder:printcolumn:name="Version",type=string,JSONPath=".status.version"
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
type PolicyNode struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// Status is the report.
	// +optional
	Status NodeStatus `json:"status,omitzero"`
}

// PolicyNodeList is a list of PolicyNodes.
//
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object
type PolicyNodeList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []PolicyNode `json:"items"`
}

// NodeStatus is what an agent reports.
type NodeStatus struct {
	// Version is the agent's version.
	// +optional
	Version string `json:"version,omitempty"`
	// Claims are addresses that CNI gave to pods and that kubelet may not have
	// reported yet. A claim overrides the pod's status, and counts only for a
	// pod that is bound to this node.
	// +optional
	// +listType=atomic
	Claims []AddressClaim `json:"claims,omitempty"`
	// Checkpoint is a checkpoint that the node has put in force. It is reported
	// promptly when it changed a policy of the node's pods, and lazily otherwise.
	// +optional
	Checkpoint *CheckpointRef `json:"checkpoint,omitempty"`
	// Conditions say whether the node keeps Picket's guarantees. True is good.
	// +optional
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// AddressClaim gives a pod's addresses.
type AddressClaim struct {
	// UID is the Pod object's UID; for a static pod, its mirror's.
	UID types.UID `json:"uid"`
	// IPs are the addresses.
	// +listType=atomic
	// +kubebuilder:validation:items:MaxLength=45
	IPs []string `json:"ips"`
}

// CheckpointRef identifies a checkpoint.
type CheckpointRef struct {
	// Term is the term of the leader that wrote it.
	Term int64 `json:"term"`
	// Seq is its number.
	Seq int64 `json:"seq"`
}

// The conditions of a PolicyNode.
const (
	// ConditionEnforcing is true while the agent's programs are attached and
	// its tables follow the controller's records.
	ConditionEnforcing = "Enforcing"
	// ConditionTrafficCovered is false when some pod traffic on the node can
	// pass the programs by.
	ConditionTrafficCovered = "TrafficCovered"
	// ConditionPoliciesLoaded is false when a policy of the node's pods only
	// isolates, because it is malformed or too large.
	ConditionPoliciesLoaded = "PoliciesLoaded"
)

// ReasonAuditOnly is ConditionEnforcing's reason where the agent audits every
// policy, and so drops nothing by any.
const ReasonAuditOnly = "AuditOnly"
