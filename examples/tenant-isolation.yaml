# Keeps each tenant's pods away from other tenants' pods, whatever
# NetworkPolicies the tenants write. A tenant is the set of namespaces that
# share a value of the "tenant" label. Add a policy like "tenant-red" for each.
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: tenant-red
spec:
  tier: Admin
  priority: 100
  subject:
    namespaces:
      matchLabels: {tenant: red}
  ingress:
    # Pass, not Accept: within the tenant, its own NetworkPolicies decide.
    - name: own-tenant
      action: Pass
      from:
        - namespaces:
            matchLabels: {tenant: red}
---
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: tenant-blue
spec:
  tier: Admin
  priority: 101
  subject:
    namespaces:
      matchLabels: {tenant: blue}
  ingress:
    - name: own-tenant
      action: Pass
      from:
        - namespaces:
            matchLabels: {tenant: blue}
---
# Comes after the tenants' own policies, so a tenant that has none yet is closed.
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: separate-tenants
spec:
  tier: Admin
  priority: 900
  subject:
    namespaces:
      matchExpressions:
        - {key: tenant, operator: Exists}
  ingress:
    - name: other-tenants
      action: Deny
      from:
        - namespaces:
            matchExpressions:
              - {key: tenant, operator: Exists}
