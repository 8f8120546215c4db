apiVersion: v2
name: picket
description: Enforces Kubernetes network policy with eBPF, on top of a cluster's CNI plugin.
type: application
version: 0.1.0
kubeVersion: ">= 1.31.0-0"
