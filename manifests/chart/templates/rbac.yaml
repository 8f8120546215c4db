apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "picket.metadata" "controller" }}
rules:
  - apiGroups: [""]
    resources: [pods, namespaces, nodes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies/status]
    verbs: [patch]
  - apiGroups: [picket.dev]
    resources: [policyrecords]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [picket.dev]
    resources: [policynodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "picket.namespacedMetadata" (list $ "controller") }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [picket-controller]
    verbs: [get, list, watch, update]
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "picket.metadata" "agent" }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [picket.dev]
    resources: [policyrecords]
    verbs: [list, watch]
  # For --format=aws, and for the rollout that leaves it.
  - apiGroups: [networking.k8s.aws]
    resources: [policyendpoints]
    verbs: [list, watch]
  # The admission policy picket-agent limits the writes to the agent's own node.
  - apiGroups: [picket.dev]
    resources: [policynodes]
    verbs: [get, list, watch, create, update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
# An agent that sees its DaemonSet deleted cleans its node as it stops.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "picket.namespacedMetadata" (list $ "agent") }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [picket-agent]
    verbs: [list, watch]
  # While this Lease is current, agents also report allowed connections.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [picket-allowed-flows]
    verbs: [list, watch]
{{- range $component := list "controller" "agent" }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "picket.namespacedMetadata" (list $ $component) }}
{{- range $role := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
{{- if eq $role "Role" }}
{{ include "picket.namespacedMetadata" (list $ $component) }}
{{- else }}
{{ include "picket.metadata" $component }}
{{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: picket-{{ $component }}}
subjects:
  - {kind: ServiceAccount, name: picket-{{ $component }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
