package table

import corev1 "k8s.io/api/core/v1"

// Direction is a side of a pod's policy.
type Direction int

// The directions.
const (
	Ingress Direction = iota
	Egress
)

func (d Direction) String() string { return [...]string{"ingress", "egress"}[d] }

// Service puts every protocol and port on one line, so that a rule's ports are
// intervals. Zero stands for all protocols that have no ports.
type Service uint32

// ServiceEnd is above every Service.
const ServiceEnd Service = 4 << 16

// ServiceOf returns a port's Service.
func ServiceOf(protocol corev1.Protocol, port uint16) Service {
	switch protocol {
	case corev1.ProtocolTCP:
		return 1<<16 | Service(port)
	case corev1.ProtocolUDP:
		return 2<<16 | Service(port)
	case corev1.ProtocolSCTP:
		return 3<<16 | Service(port)
	}
	return 0
}

// Action is what a matching rule does.
type Action uint32

// The actions.
const (
	Accept Action = 1 + iota
	Deny
	Pass
)

// Match is a rule's ID and its action. IDs follow the order of evaluation, so
// the lowest match comes first. Zero means that no rule matched.
type Match uint32

// MatchOf returns a rule's Match. ID 0 is for a packet that cannot be read.
func MatchOf(rule int, action Action) Match { return Match(rule)<<2 | Match(action) }

// Rule returns the rule's ID.
func (m Match) Rule() int { return int(m >> 2) }

// Denies reports whether the match drops the connection.
func (m Match) Denies() bool { return Action(m&3) == Deny }

// Matches returns a port table's value.
func Matches(admin, lower Match) uint64 { return uint64(admin)<<32 | uint64(lower) }

// Profile numbers the rules that some local pods share in one direction. Zero
// has no rules.
type Profile uint16

// Pod is what the rules make of an identity.
type Pod struct {
	// Row holds the rules that select the pod as a peer.
	Row Offset
	// NamedBlocks holds the egress rules that select it by address and name a
	// port that it has.
	NamedBlocks Offset
	// Enforced and Audited are a local pod's profiles, by Direction. Audited is
	// zero where no audit policy applies.
	Enforced, Audited [2]Profile
}

// AddPod adds a Pod. One that no rule concerns takes no space.
func (im *Image) AddPod(pod Pod) Offset {
	if pod == (Pod{}) {
		return 0
	}
	var profiles uint64
	for direction := range pod.Enforced {
		profiles |= (uint64(pod.Audited[direction])<<16 | uint64(pod.Enforced[direction])) << (32 * direction)
	}
	return im.add(uint64(pod.NamedBlocks)<<32|uint64(pod.Row), profiles)
}

// MaxDeviceAddresses is the most addresses that one interface can send from.
const MaxDeviceAddresses = 32

// Device describes the node's end of a pod's veth.
type Device struct {
	Identity uint32
	// MAC is the pod end's. It is enforced on a bridge.
	MAC     [6]byte
	Bridged bool
	// Forwards lets the pod send from any address.
	Forwards  bool
	Addresses []Key
}

// AddDevice adds a Device.
func (im *Image) AddDevice(device Device) Offset {
	addresses := device.Addresses[:min(len(device.Addresses), MaxDeviceAddresses)]
	var link uint64
	for _, b := range device.MAC {
		link = link<<8 | uint64(b)
	}
	if device.Bridged {
		link |= 1 << 48
	}
	if device.Forwards {
		link |= 1 << 49
	}
	at := im.add(uint64(device.Identity), link|uint64(len(addresses))<<56)
	for _, address := range addresses {
		im.add(address.High, address.Low)
	}
	return at
}

// Root is where the programs start.
type Root struct {
	Addresses, Devices, Identities *Hash
	// AnyRow holds the rules that match every peer, and Blocks those that match
	// by address.
	AnyRow, Blocks Offset
	// Generation tells which list of rules the IDs refer to.
	Generation uint32
}

// AddRoot adds a Root, for Publish.
func (im *Image) AddRoot(root Root) Offset {
	return im.add(root.Addresses.reference(), root.Devices.reference(), root.Identities.reference(),
		uint64(root.Blocks)<<32|uint64(root.AnyRow), uint64(root.Generation))
}
