// Package sctp makes the first two packets of an SCTP association, for raw
// sockets on kernels that have no SCTP of their own.
package sctp

import (
	"encoding/binary"
	"hash/crc32"
)

// Handshake is an SCTP packet with one INIT or INIT-ACK chunk (RFC 9260).
type Handshake struct {
	SrcPort, DstPort        uint16
	VerificationTag, OwnTag uint32
	Chunk                   byte
}

// The kinds of chunk.
const (
	Init    = 1
	InitAck = 2
)

// Answer returns the INIT-ACK for an INIT.
func (h Handshake) Answer() Handshake {
	return Handshake{SrcPort: h.DstPort, DstPort: h.SrcPort, VerificationTag: h.OwnTag, OwnTag: ^h.OwnTag, Chunk: InitAck}
}

// Encode returns the packet.
func (h Handshake) Encode() []byte {
	const headerSize, stateCookie = 12, 7
	data := make([]byte, 32, 40)
	binary.BigEndian.PutUint16(data, h.SrcPort)
	binary.BigEndian.PutUint16(data[2:], h.DstPort)
	binary.BigEndian.PutUint32(data[4:], h.VerificationTag)
	data[12] = h.Chunk
	binary.BigEndian.PutUint32(data[16:], h.OwnTag)
	binary.BigEndian.PutUint32(data[20:], 1<<16)    // Receive window.
	binary.BigEndian.PutUint32(data[24:], 1<<16|1)  // One stream each way.
	binary.BigEndian.PutUint32(data[28:], h.OwnTag) // First sequence number.
	if h.Chunk == InitAck {
		data = append(data, 0, stateCookie, 0, 8, 'l', 'a', 'b', 0)
	}
	binary.BigEndian.PutUint16(data[14:], uint16(len(data)-headerSize))
	binary.LittleEndian.PutUint32(data[8:], crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
	return data
}

// Decode returns the zero handshake for data that is too short.
func Decode(data []byte) Handshake {
	if len(data) < 32 {
		return Handshake{}
	}
	return Handshake{
		SrcPort:         binary.BigEndian.Uint16(data),
		DstPort:         binary.BigEndian.Uint16(data[2:]),
		VerificationTag: binary.BigEndian.Uint32(data[4:]),
		Chunk:           data[12],
		OwnTag:          binary.BigEndian.Uint32(data[16:]),
	}
}
