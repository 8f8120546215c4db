apiVersion: apps/v1
kind: Deployment
{{ include "picket.namespacedMetadata" (list $ "controller") }}
spec:
  replicas: {{ .Values.controller.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "picket.labels" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "picket.labels" "controller" | nindent 8 }}
    spec:
      {{- include "picket.pod" (list $ "controller") | nindent 6 }}
      priorityClassName: system-cluster-critical
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "picket.labels" "controller" | nindent 20 }}
      containers:
        - {{ include "picket.container" (list $ "controller") | indent 10 | trim }}
            - "--leader-elect-resource-namespace=$(POD_NAMESPACE)"
            # So that both replicas can run on a single node.
            - "--permit-port-sharing"
            {{- range .Values.controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "picket.namespacedMetadata" (list $ "controller") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "picket.labels" "controller" | nindent 6 }}
---
# The leader would create it. It is listed so that deleting the manifests deletes it.
apiVersion: coordination.k8s.io/v1
kind: Lease
{{ include "picket.namespacedMetadata" (list $ "controller") }}
