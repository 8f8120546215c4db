{{/* The labels of a component, which also select its pods. */}}
{{- define "picket.labels" -}}
app.kubernetes.io/name: picket
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* The metadata of a cluster-scoped object of a component. */}}
{{- define "picket.metadata" -}}
metadata:
  name: picket-{{ . }}
  labels:
    {{- include "picket.labels" . | nindent 4 }}
{{- end }}

{{/* The same for a namespaced object. Takes (list $ component). */}}
{{- define "picket.namespacedMetadata" -}}
{{ include "picket.metadata" (last .) }}
  namespace: {{ (first .).Release.Namespace }}
{{- end }}

{{/* What the pods of both daemons share. Takes (list $ component). */}}
{{- define "picket.pod" -}}
{{- $values := (first .).Values }}
{{- $own := get $values (last .) -}}
serviceAccountName: picket-{{ last . }}
# So that no policy can lock it out, and it needs no CNI.
hostNetwork: true
enableServiceLinks: false
{{- with $values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
nodeSelector:
  {{- toYaml $own.nodeSelector | nindent 2 }}
tolerations:
  {{- toYaml $own.tolerations | nindent 2 }}
{{- end }}

{{/* What their containers share. It ends inside args. Takes (list $ component). */}}
{{- define "picket.container" -}}
{{- $values := (first .).Values }}
{{- $own := get $values (last .) -}}
name: {{ last . }}
image: {{ $values.image | quote }}
imagePullPolicy: {{ $values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources:
  {{- toYaml $own.resources | nindent 2 }}
{{- range $probe, $path := dict "startupProbe" "/livez" "livenessProbe" "/livez" "readinessProbe" "/readyz" }}
{{ $probe }}:
  httpGet: { {{- if not $values.monitoring.enabled }}host: 127.0.0.1, {{ end }}port: {{ $own.port }}, path: {{ $path }}}
  timeoutSeconds: 5
  {{- if eq $probe "startupProbe" }}
  periodSeconds: 1
  failureThreshold: 120
  {{- else if eq $probe "readinessProbe" }}
  periodSeconds: 3
  {{- end }}
{{- end }}
{{- if $values.monitoring.enabled }}
ports:
  - {name: metrics, containerPort: {{ $own.port }}}
{{- end }}
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  - name: POD_NAMESPACE
    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
  {{- if $values.monitoring.enabled }}
  - name: NODE_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- end }}
command: [/picket-{{ last . }}]
args:
  # With no kube-proxy, give the API server's URL here.
  - {{ print "--master=" $values.apiServer | quote }}
  - "--bind-address={{ ternary "[$(NODE_IP)]" "127.0.0.1" $values.monitoring.enabled }}:{{ $own.port }}"
  - "--v={{ $values.logLevel }}"
{{- end }}
