package lab

import (
	"encoding/binary"
	"hash/crc32"
)

// Every probe has an ID, carried where address translation leaves it alone: in
// the payload for UDP and ICMP, as the initial sequence number for TCP, and as
// the initiate tag for SCTP.

// message is the payload of probes and flows.
type message struct {
	magic, id, seq uint32
}

const (
	probeMagic  = 0x70726f62 // "prob"
	flowMagic   = 0x666c6f77 // "flow"
	messageSize = 12
)

// encode pads the message to size.
func (m message) encode(size int) []byte {
	data := make([]byte, max(size, messageSize))
	binary.BigEndian.PutUint32(data, m.magic)
	binary.BigEndian.PutUint32(data[4:], m.id)
	binary.BigEndian.PutUint32(data[8:], m.seq)
	return data
}

// decodeMessage returns the zero message for data that is too short.
func decodeMessage(data []byte) message {
	if len(data) < messageSize {
		return message{}
	}
	return message{binary.BigEndian.Uint32(data), binary.BigEndian.Uint32(data[4:]), binary.BigEndian.Uint32(data[8:])}
}

// handshake is an SCTP packet with one INIT or INIT-ACK chunk (RFC 9260).
type handshake struct {
	srcPort, dstPort        uint16
	verificationTag, ownTag uint32
	chunk                   byte
}

const (
	sctpInit    = 1
	sctpInitAck = 2
)

func (h handshake) encode() []byte {
	const headerSize, stateCookie = 12, 7
	data := make([]byte, 32, 40)
	binary.BigEndian.PutUint16(data, h.srcPort)
	binary.BigEndian.PutUint16(data[2:], h.dstPort)
	binary.BigEndian.PutUint32(data[4:], h.verificationTag)
	data[12] = h.chunk
	binary.BigEndian.PutUint32(data[16:], h.ownTag)
	binary.BigEndian.PutUint32(data[20:], 1<<16)    // Receive window.
	binary.BigEndian.PutUint32(data[24:], 1<<16|1)  // One stream each way.
	binary.BigEndian.PutUint32(data[28:], h.ownTag) // First sequence number.
	if h.chunk == sctpInitAck {
		data = append(data, 0, stateCookie, 0, 8, 'l', 'a', 'b', 0)
	}
	binary.BigEndian.PutUint16(data[14:], uint16(len(data)-headerSize))
	binary.LittleEndian.PutUint32(data[8:], crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
	return data
}

// decodeHandshake returns the zero handshake for data that is too short.
func decodeHandshake(data []byte) handshake {
	if len(data) < 32 {
		return handshake{}
	}
	return handshake{
		srcPort:         binary.BigEndian.Uint16(data),
		dstPort:         binary.BigEndian.Uint16(data[2:]),
		verificationTag: binary.BigEndian.Uint32(data[4:]),
		chunk:           data[12],
		ownTag:          binary.BigEndian.Uint32(data[16:]),
	}
}
