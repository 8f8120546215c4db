package datapath

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/cilium/ebpf"

	"picket.dev/picket/pkg/agent/table"
)

// Connection is what a verdict depends on.
type Connection struct {
	Client, Server netip.Addr
	// ClientDevice and ServerDevice are the interfaces that a packet showed the
	// two ends to be behind, or 0.
	ClientDevice, ServerDevice int
	Service                    table.Service
}

// Verdict holds the match that decided each table.Direction.
type Verdict struct {
	Enforced [2]table.Match
	// Audited is the verdict as if audit policies were enforced.
	Audited [2]table.Match
}

// Allowed reports whether the connection passes.
func (v Verdict) Allowed() bool { return allowed(v.Enforced) }

// AllowedInAudit reports whether it would, if audit policies were enforced.
func (v Verdict) AllowedInAudit() bool { return allowed(v.Audited) }

func allowed(matches [2]table.Match) bool {
	return !matches[table.Ingress].Denies() && !matches[table.Egress].Denies()
}

// wireConnection is the programs' struct connection, and wireQuery their struct
// query.
type wireConnection struct {
	Client, Server             table.Key
	ClientDevice, ServerDevice uint32
	Service                    table.Service
	Flooded                    uint32
}

type wireQuery struct {
	Connection wireConnection
	Verdict    Verdict
}

// Judge asks the kernel what the tables say of a connection, through the same
// code that judges packets.
func (d *Datapath) Judge(c Connection) (Verdict, error) {
	query := wireQuery{Connection: wireConnection{
		Client: table.AddressKey(c.Client), Server: table.AddressKey(c.Server),
		ClientDevice: uint32(c.ClientDevice), ServerDevice: uint32(c.ServerDevice), Service: c.Service,
	}}
	// The kernel takes the first bytes for an Ethernet header, so the query
	// follows a blank one.
	const ethernetHeader = 16
	data, err := binary.Append(make([]byte, ethernetHeader), binary.NativeEndian, &query)
	if err != nil {
		return Verdict{}, err
	}
	status, err := d.objects.PicketJudge.Run(&ebpf.RunOptions{Data: data, DataOut: data})
	if err != nil {
		return Verdict{}, err
	}
	if status != 0 {
		return Verdict{}, fmt.Errorf("no tables are loaded (status %d)", int32(status))
	}
	_, err = binary.Decode(data[ethernetHeader:], binary.NativeEndian, &query)
	return query.Verdict, err
}
