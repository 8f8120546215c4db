# The image that `make image` builds. Nodes must have it, or be able to pull it.
image: picket:dev
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The API server's URL, such as https://10.0.0.1:6443, for a cluster with no
# kube-proxy. Empty means the kubernetes Service.
apiServer: ""

# The folders in which each node's container runtime looks for CNI.
cni:
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin

# Enforce no policy, and report the flows that policies would deny.
audit: false

# klog's level: 0 errors, 2 changes of state, 4 each sync and write, 5 trace.
logLevel: 2

controller:
  replicas: 2
  # A port of the node, for probes and metrics.
  port: 9640
  extraArgs: []
  nodeSelector:
    kubernetes.io/os: linux
  # It must run before nodes are Ready, or a new cluster could not start.
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
    - {key: node.kubernetes.io/network-unavailable, operator: Exists, effect: NoSchedule}
    - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 20m, memory: 64Mi}

agent:
  # A port of the node, for probes and metrics.
  port: 9641
  extraArgs: []
  # Pods on a node that these leave out are under no policy.
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations:
    - operator: Exists
  # A node starts no new pod while its agent restarts.
  maxUnavailable: 10%
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# Serves metrics on each node's address in place of loopback, and adds a
# PodMonitor, alerts and a Grafana dashboard. It needs the Prometheus operator,
# and a node for each controller replica.
monitoring:
  enabled: false
  # Labels by which your Prometheus selects monitors and rules.
  labels: {}
