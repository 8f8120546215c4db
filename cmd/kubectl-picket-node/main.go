// Command kubectl-picket-node adds and retires the nodes of a kubeadm cluster.
// It is a program of its own so that no other links etcd's and OpenStack's clients.
package main

import "picket.dev/picket/pkg/cli/node"

func main() { node.Plugin.Main() }
