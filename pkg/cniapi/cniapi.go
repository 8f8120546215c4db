// Package cniapi is the protocol between picket-cni and the agent: one JSON
// request and one JSON response on each connection to a Unix socket.
package cniapi

import (
	"context"
	"net/netip"
)

// DefaultSocket is where the agent listens.
const DefaultSocket = "/run/picket/agent.sock"

// Interface identifies one attachment as CNI does. Names and UIDs repeat across
// a pod's sandboxes; this does not.
type Interface struct {
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifName"`
}

// Attachment is a pod's interface, as the plugin found or made it.
type Attachment struct {
	Interface
	// Network is the name of the CNI network.
	Network string `json:"network"`

	PodNamespace string `json:"podNamespace"`
	PodName      string `json:"podName"`
	// PodUID is what the runtime passed: for a static pod, not its mirror's
	// UID. Some runtimes pass none.
	PodUID string `json:"podUID,omitempty"`

	// HostIndex is the index of the veth's end on the node, or 0 if the
	// interface is not one end of such a veth.
	HostIndex int `json:"hostIndex,omitempty"`
	// IPs are the addresses that IPAM assigned.
	IPs []netip.Addr `json:"ips"`
}

// Agent is what the plugin asks of the agent. An error that is a *types.Error
// of the CNI library keeps its code on the way.
type Agent interface {
	// Add returns once the pod is enforced.
	Add(ctx context.Context, attachment Attachment) error
	// Delete releases an attachment. An unknown one is no error.
	Delete(ctx context.Context, id Interface) error
	// Check fails unless the attachment is enforced as given.
	Check(ctx context.Context, attachment Attachment) error
	// Collect releases every attachment of a network except those of the
	// containers in valid. IfName must not be compared: the runtime does not
	// list the further interfaces that a plugin gave a container.
	Collect(ctx context.Context, network string, valid []Interface) error
	// Status fails unless Add can be served.
	Status(ctx context.Context) error
}
