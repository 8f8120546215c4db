// Command agnhost stands in for Kubernetes' test image of that name, as far as
// the conformance suite uses it. TCP and UDP use ordinary sockets. SCTP is an
// INIT and its INIT-ACK over raw sockets, because not every kernel has SCTP.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"picket.dev/picket/test/lab/sctp"
)

var greeting = []byte("hello\n")

func main() {
	log.SetFlags(0)
	args := os.Args[1:]
	if len(args) == 2 && args[0] == "-c" { // It is the image's bash too.
		args = strings.Fields(args[1])[1:]
	}
	if len(args) == 0 {
		log.Fatal("give connect, serve-hostname, netexec or porter")
	}
	flags := flag.NewFlagSet(args[0], flag.ExitOnError)
	timeout, protocol := flags.Duration("timeout", 0, ""), flags.String("protocol", "tcp", "")
	port, udp := flags.String("port", "", ""), flags.Bool("udp", false, "")
	udpPort, udpAddress := flags.String("udp-port", "", ""), flags.String("udp-listen-addresses", "", "")
	flags.Bool("tcp", false, "")
	flags.Bool("http", false, "")
	flags.String("http-port", "", "")
	_ = flags.Parse(args[1:]) // It exits on an error.

	var err error
	switch {
	case args[0] == "connect":
		err = connect(*protocol, flags.Arg(0), *timeout)
	case args[0] == "serve-hostname" && *udp:
		err = serveUDP(":" + *port)
	case args[0] == "serve-hostname":
		err = serveTCP(":" + *port)
	case args[0] == "netexec":
		err = serveUDP(net.JoinHostPort(*udpAddress, *udpPort))
	case args[0] == "porter":
		err = serveSCTP()
	default:
		err = fmt.Errorf("no command %q", args[0])
	}
	// The suite takes this word alone for a denial, so a refusal fails its test.
	if timedOut, ok := errors.AsType[net.Error](err); ok && timedOut.Timeout() {
		log.Fatal("TIMEOUT")
	} else if err != nil {
		log.Fatal(err)
	}
}

func connect(protocol, address string, timeout time.Duration) error {
	if protocol == "sctp" {
		return connectSCTP(address, timeout)
	}
	conn, err := net.DialTimeout(protocol, address, timeout)
	if err != nil {
		return err
	}
	defer conn.Close()
	if protocol == "tcp" {
		return nil
	}
	if _, err := conn.Write(greeting); err != nil {
		return err
	}
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	_, err = conn.Read(make([]byte, 64))
	return err
}

func serveTCP(address string) error {
	listener, err := net.Listen("tcp", address)
	for err == nil {
		var conn net.Conn
		if conn, err = listener.Accept(); err == nil {
			conn.Close()
		}
	}
	return err
}

func serveUDP(address string) error {
	conn, err := net.ListenPacket("udp", address)
	for buffer := make([]byte, 64); err == nil; {
		var client net.Addr
		if _, client, err = conn.ReadFrom(buffer); err == nil {
			_, _ = conn.WriteTo(greeting, client) // A lost answer shows at the client.
		}
	}
	return err
}

// rawSCTP is IPv4, the family of the lab's first pod address, which the suite uses.
const rawSCTP = "ip4:132"

func receive(conn net.PacketConn, wanted func(sctp.Handshake) bool) (sctp.Handshake, net.Addr, error) {
	for buffer := make([]byte, 1500); ; {
		size, from, err := conn.ReadFrom(buffer)
		if packet := sctp.Decode(buffer[:size]); err != nil || wanted(packet) {
			return packet, from, err
		}
	}
}

func connectSCTP(address string, timeout time.Duration) error {
	server, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	conn, err := net.ListenPacket(rawSCTP, "")
	if err != nil {
		return err
	}
	defer conn.Close()
	init := sctp.Handshake{SrcPort: 32768 + rand.N[uint16](28000), DstPort: server.Port(), OwnTag: rand.Uint32()>>1 | 1, Chunk: sctp.Init}
	if _, err := conn.WriteTo(init.Encode(), &net.IPAddr{IP: server.Addr().AsSlice()}); err != nil {
		return err
	}
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	_, _, err = receive(conn, func(packet sctp.Handshake) bool { return packet == init.Answer() })
	return err
}

// serveSCTP answers on each port N for which SERVE_SCTP_PORT_N is set.
func serveSCTP() error {
	conn, err := net.ListenPacket(rawSCTP, "")
	if err != nil {
		return err
	}
	for {
		init, client, err := receive(conn, func(packet sctp.Handshake) bool {
			return packet.Chunk == sctp.Init && os.Getenv("SERVE_SCTP_PORT_"+strconv.Itoa(int(packet.DstPort))) != ""
		})
		if err != nil {
			return err
		}
		_, _ = conn.WriteTo(init.Answer().Encode(), client) // A lost answer shows at the client.
	}
}
