{{- define "picket.monitoringMetadata" -}}
metadata:
  name: picket
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "picket.labels" "monitoring" | nindent 4 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "picket.monitoringMetadata" . }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: picket
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {sourceLabels: [__meta_kubernetes_pod_container_name], targetLabel: job, replacement: picket-$1}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "picket.monitoringMetadata" . }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
{{ include "picket.monitoringMetadata" . }}
    grafana_dashboard: "1"
data:
  picket.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
