package v1alpha1

import (
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// TriggerAnnotation holds the time of the change behind a write, in RFC 3339.
	TriggerAnnotation = "networking.k8s.aws/last-change-trigger-time"
	// Finalizer is what AWS's controller puts on every NetworkPolicy.
	Finalizer = "networking.k8s.aws/resources"
	// PodAddressAnnotation is where the VPC CNI notes a pod's address before kubelet does.
	PodAddressAnnotation = "vpc.amazonaws.com/pod-ips"
)

// PolicyEndpoint is one chunk of a policy that has been resolved to addresses.
// The chunks of a namespace that share policyRef.name belong together: the
// targets of any of them get the rules of all.
//
// +genclient
// +genclient:noStatus
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object
// +kubebuilder:subresource:status
type PolicyEndpoint struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// Spec is the chunk.
	// +optional
	Spec Spec `json:"spec,omitzero"`
	// Status is never written.
	// +optional
	Status *Status `json:"status,omitempty"`
}

// PolicyEndpointList is a list of PolicyEndpoints.
//
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object
type PolicyEndpointList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []PolicyEndpoint `json:"items"`
}

// Status is empty.
type Status struct{}

// Spec is a chunk's content.
type Spec struct {
	// PolicyRef names the policy.
	PolicyRef PolicyRef `json:"policyRef"`
	// PodSelector is the policy's selector. Agents ignore it.
	// +optional
	PodSelector *metav1.LabelSelector `json:"podSelector,omitempty"`
	// PodIsolation lists the directions that the policy closes.
	// +optional
	PodIsolation []networkingv1.PolicyType `json:"podIsolation,omitempty"`
	// PodSelectorEndpoints are the targets: the pods that the policy selects.
	// +optional
	PodSelectorEndpoints []Target `json:"podSelectorEndpoints,omitempty"`
	// Ingress lists who may connect to the targets.
	// +optional
	Ingress []Entry `json:"ingress,omitempty"`
	// Egress lists what the targets may connect to.
	// +optional
	Egress []Entry `json:"egress,omitempty"`
}

// PolicyRef names a policy, of whatever kind.
type PolicyRef struct {
	// Name is the policy's name.
	Name string `json:"name"`
	// Namespace is the policy's namespace.
	Namespace string `json:"namespace"`
}

// Target is one address of a selected pod.
type Target struct {
	// HostIP is the address of the pod's node, or empty.
	HostIP string `json:"hostIP"`
	// PodIP is the pod's address.
	PodIP string `json:"podIP"`
	// Name is the pod's name.
	Name string `json:"name"`
	// Namespace is the pod's namespace.
	Namespace string `json:"namespace"`
}

// Entry allows some addresses on some ports.
type Entry struct {
	// CIDR is a range, or with no mask one address.
	// +optional
	CIDR string `json:"cidr,omitempty"`
	// Except lists ranges that are left out.
	// +optional
	Except []string `json:"except,omitempty"`
	// DomainName takes the place of the range. Picket allows nothing by it.
	// +optional
	DomainName string `json:"domainName,omitempty"`
	// Ports are the destination ports. None means all traffic.
	// +optional
	Ports []Port `json:"ports,omitempty"`
}

// Port is a port, a range of ports, or a whole protocol.
type Port struct {
	// Protocol is the transport.
	// +optional
	// +kubebuilder:default=TCP
	Protocol corev1.Protocol `json:"protocol,omitempty"`
	// Port is the number, or the start of the range. None means every port.
	// +optional
	Port int32 `json:"port,omitempty"`
	// EndPort is the inclusive end of the range.
	// +optional
	EndPort int32 `json:"endPort,omitempty"`
}
