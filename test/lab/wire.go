package lab

import "encoding/binary"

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
