package main

import (
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// namespace is a pod or a host.
type namespace interface{ Do(func() error) error }

// sockets are bare UDP sockets. Go's poller would wake a thread for each packet.
type sockets []int

// openSockets opens sockets on consecutive ports, or with 0, on any.
func openSockets(in namespace, firstPort, count int) (opened sockets, err error) {
	err = in.Do(func() error {
		for i := range count {
			fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return os.NewSyscallError("socket", err)
			}
			opened = append(opened, fd)
			// Otherwise the sender's search for an IP ID would grow with the number of peers.
			if err := unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO); err != nil {
				return os.NewSyscallError("setsockopt", err)
			}
			var address unix.SockaddrInet4
			if firstPort != 0 {
				address.Port = firstPort + i
			}
			if err := unix.Bind(fd, &address); err != nil {
				return os.NewSyscallError("bind", err)
			}
		}
		return nil
	})
	if err != nil {
		opened.close()
		return nil, err
	}
	return opened, nil
}

func (s sockets) close() {
	for _, fd := range s {
		unix.Close(fd)
	}
}

func socketAddress(addr netip.Addr, port int) *unix.SockaddrInet4 {
	return &unix.SockaddrInet4{Addr: addr.As4(), Port: port}
}
