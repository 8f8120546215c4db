// Command picket-cni is the CNI plugin that holds a pod's start until the pod's
// policies are in force.
package main

import (
	"os"

	"picket.dev/picket/pkg/cni"
)

func main() {
	os.Exit(cni.Main())
}
