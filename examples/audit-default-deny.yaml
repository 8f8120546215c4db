# Denies connections from pods to those tenant pods that no NetworkPolicy
# selects. With the annotation it only reports what it would drop. To enforce:
#
#   kubectl annotate clusternetworkpolicy default-deny picket.dev/mode-
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: default-deny
  annotations:
    picket.dev/mode: audit
spec:
  tier: Baseline
  priority: 1000
  subject:
    namespaces:
      matchExpressions:
        - {key: tenant, operator: Exists}
  ingress:
    - name: all-pods
      action: Deny
      from:
        - namespaces: {}
