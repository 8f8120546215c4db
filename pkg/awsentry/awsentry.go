// Package awsentry reads the addresses and ports of a PolicyEndpoint's entries,
// whoever wrote them, as AWS's agent does.
package awsentry

import (
	"fmt"
	"math"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"

	awsv1alpha1 "picket.dev/picket/pkg/apis/aws/v1alpha1"
	"picket.dev/picket/pkg/apis/picket/v1alpha1"
	"picket.dev/picket/pkg/podinfo"
	"picket.dev/picket/pkg/translate"
)

// Prefix reads a range, or with no mask one address.
func Prefix(text string) (netip.Prefix, error) {
	if strings.Contains(text, "/") {
		return translate.ParsePrefix(text)
	}
	addr, ok := podinfo.ParseAddr(text)
	if !ok {
		return netip.Prefix{}, fmt.Errorf("%.60q is not an address", text)
	}
	return netip.PrefixFrom(addr, addr.BitLen()), nil
}

// Ports returns an entry's ports as ranges, or all for one that allows every
// protocol. A port that makes no sense is left out, and named in the error.
func Ports(ports []awsv1alpha1.Port) (ranges []v1alpha1.Port, all bool, err error) {
	for _, port := range ports {
		first, last := port.Port, max(port.Port, port.EndPort)
		if first == 0 {
			last = math.MaxUint16
		}
		known := false
		for _, protocol := range [...]corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP} {
			if (port.Protocol == protocol || port.Protocol == "") && first >= 0 && last <= math.MaxUint16 {
				known, ranges = true, append(ranges, v1alpha1.Port{Protocol: protocol, First: first, Last: last})
			}
		}
		if !known {
			err = fmt.Errorf("%.20q %d-%d is not a range of ports", port.Protocol, first, last)
		}
	}
	return ranges, len(ports) == 0, err
}
