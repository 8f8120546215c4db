# Lets the group flow-readers run kubectl picket flows. They see every namespace's
# flows, and the logs of every pod in Picket's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: picket-flow-reader, namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Only --allowed needs this.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [picket-allowed-flows]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: picket-flow-reader, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: picket-flow-reader}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: flow-readers}
