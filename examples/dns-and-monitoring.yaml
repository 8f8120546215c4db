# Keeps name resolution and metrics working under any NetworkPolicy. Each end
# of a connection is judged on its own, so each kind of traffic is accepted at
# both.
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: platform-traffic
spec:
  tier: Admin
  priority: 10
  subject:
    namespaces: {}
  egress:
    - name: dns
      action: Accept
      to:
        - pods:
            namespaceSelector:
              matchLabels: {kubernetes.io/metadata.name: kube-system}
            podSelector:
              matchLabels: {k8s-app: kube-dns}
        # The usual address of a node-local DNS cache.
        - networks: [169.254.20.10/32]
      protocols:
        - udp: {destinationPort: {number: 53}}
        - tcp: {destinationPort: {number: 53}}
  ingress:
    - name: scrapes
      action: Accept
      from:
        - namespaces:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      protocols:
        # Named ports need the experimental channel's CRD.
        - destinationNamedPort: metrics
---
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: platform-dns
spec:
  tier: Admin
  priority: 11
  subject:
    pods:
      namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: kube-system}
      podSelector:
        matchLabels: {k8s-app: kube-dns}
  ingress:
    - name: queries
      action: Accept
      from:
        - namespaces: {}
      protocols:
        - udp: {destinationPort: {number: 53}}
        - tcp: {destinationPort: {number: 53}}
---
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: platform-monitoring
spec:
  tier: Admin
  priority: 12
  subject:
    namespaces:
      matchLabels: {kubernetes.io/metadata.name: monitoring}
  egress:
    - name: scrapes
      action: Accept
      to:
        - namespaces: {}
      protocols:
        - destinationNamedPort: metrics
