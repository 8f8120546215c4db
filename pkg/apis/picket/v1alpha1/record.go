package v1alpha1

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// CheckpointName is the name of the only record of type Checkpoint.
const CheckpointName = "checkpoint"

// PolicyRecord is one fact that the controller publishes for the agents: a
// policy, a namespace's labels, a batch of pods, or the checkpoint that commits
// them. They share a resource so that one watch delivers them in commit order.
//
// +genclient
// +genclient:nonNamespaced
// +genclient:noStatus
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object
// +kubebuilder:resource:scope=Cluster,shortName=prec,categories=picket
// +kubebuilder:printcolumn:name="Type",type=string,JSONPath=".spec.type"
// +kubebuilder:printcolumn:name="Namespace",type=string,JSONPath=".spec.namespace"
// +kubebuilder:printcolumn:name="Resolved",type=string,JSONPath=".spec.summary"
// +kubebuilder:printcolumn:name="Fault",type=string,JSONPath=".spec.policy.fault",priority=1
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=".metadata.creationTimestamp"
// +kubebuilder:selectablefield:JSONPath=".spec.type"
// +kubebuilder:selectablefield:JSONPath=".spec.namespace"
type PolicyRecord struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// Spec is the published fact.
	Spec RecordSpec `json:"spec"`
}

// PolicyRecordList is a list of PolicyRecords.
//
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object
type PolicyRecordList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []PolicyRecord `json:"items"`
}

// RecordType says which variant of a record is set.
//
// +kubebuilder:validation:Enum=Policy;Namespace;Endpoints;Checkpoint
type RecordType string

// The variants of a PolicyRecord.
const (
	RecordPolicy     RecordType = "Policy"
	RecordNamespace  RecordType = "Namespace"
	RecordEndpoints  RecordType = "Endpoints"
	RecordCheckpoint RecordType = "Checkpoint"
)

// RecordSpec holds the variant that its type names.
//
// +kubebuilder:validation:XValidation:rule="has(self.policy) == (self.type == 'Policy') && has(self.checkpoint) == (self.type == 'Checkpoint') && (!has(self.endpoints) || self.type == 'Endpoints') && (!has(self.namespaceLabels) || self.type == 'Namespace')",message="a record holds exactly the variant that its type names"
type RecordSpec struct {
	// Type names the variant.
	Type RecordType `json:"type"`
	// Namespace is the namespace that the record is about. It is empty for the
	// checkpoint and for cluster-wide policies.
	// +optional
	// +kubebuilder:validation:MaxLength=63
	Namespace string `json:"namespace,omitempty"`
	// Summary describes the content for people. No program reads it.
	// +optional
	Summary string `json:"summary,omitempty"`

	// Term is the term of the leader that wrote the record. Each new leader
	// raises it, which tells a deposed one to stop and agents to distrust it.
	// +kubebuilder:validation:Minimum=0
	Term int64 `json:"term"`
	// Seq numbers checkpoints, across terms. On a policy it is the number of
	// the first checkpoint that includes this version.
	// +optional
	// +kubebuilder:validation:Minimum=0
	Seq int64 `json:"seq,omitempty"`
	// SubjectSeq, on a policy whose subject has changed, is the number of the
	// first checkpoint with the present one. A node that is short of it may
	// still apply the policy to pods that it no longer selects.
	// +optional
	// +kubebuilder:validation:Minimum=0
	SubjectSeq int64 `json:"subjectSeq,omitempty"`
	// Triggered is when the controller saw the oldest change in this write.
	// +optional
	Triggered *metav1.MicroTime `json:"triggered,omitempty"`
	// Observed maps a source resource to the resourceVersion that the writer
	// had reached. A new leader publishes nothing until it has caught up.
	// +optional
	Observed map[string]string `json:"observed,omitempty"`

	// Policy is a resolved policy. Agents switch to it at a checkpoint.
	// +optional
	Policy *Policy `json:"policy,omitempty"`
	// NamespaceLabels are the namespace's labels. Agents switch to them at a
	// checkpoint.
	// +optional
	NamespaceLabels map[string]string `json:"namespaceLabels,omitempty"`
	// Endpoints is a batch of the namespace's pods. Agents apply it on arrival.
	// +optional
	// +listType=atomic
	Endpoints []EndpointGroup `json:"endpoints,omitempty"`
	// Checkpoint commits the other records.
	// +optional
	Checkpoint *Checkpoint `json:"checkpoint,omitempty"`
}

// Checkpoint says which records belong together.
type Checkpoint struct {
	// Digest sums a hash of each other record's UID and, except for endpoint
	// batches, its generation. An agent whose records add up to it has them all.
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{16}$`
	Digest string `json:"digest"`
}

// EndpointGroup lists the pods of a batch that no policy can tell apart.
type EndpointGroup struct {
	// Sets are the peer sets that the pods are in, sorted.
	// +optional
	// +listType=atomic
	Sets []SetID `json:"sets,omitempty"`
	// Ports are the pods' named ports, sorted.
	// +optional
	// +listType=atomic
	Ports []NamedPort `json:"ports,omitempty"`
	// Pods are the members, sorted by name.
	// +listType=atomic
	Pods []Endpoint `json:"pods"`
}

// Endpoint is a pod that has addresses.
type Endpoint struct {
	// Name is the pod's name. It plays no part in a verdict.
	Name string `json:"name"`
	// ID is a short hash of the pod's UID.
	ID PodID `json:"id"`
	// IPs are the addresses that the pod owns.
	// +listType=atomic
	IPs []string `json:"ips"`
}

// PodID is a short hash of a pod's UID.
type PodID string

// SetID is a short hash of a normalised pod selection. Every policy that makes
// the same selection shares it.
type SetID string

// NamedPort is a container port that has a name.
type NamedPort struct {
	// Name is the port's name.
	Name string `json:"name"`
	// Protocol is the port's protocol.
	// +kubebuilder:validation:Enum=TCP;UDP;SCTP
	Protocol corev1.Protocol `json:"protocol"`
	// Port is the port's number.
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=65535
	Port int32 `json:"port"`
}
