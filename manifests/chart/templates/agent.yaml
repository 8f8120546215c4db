apiVersion: apps/v1
kind: DaemonSet
{{ include "picket.namespacedMetadata" (list $ "agent") }}
spec:
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.agent.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "picket.labels" "agent" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "picket.labels" "agent" | nindent 8 }}
    spec:
      {{- include "picket.pod" (list $ "agent") | nindent 6 }}
      priorityClassName: system-node-critical
      {{- with .Values.agent.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - {{ include "picket.container" (list $ "agent") | indent 10 | trim }}
            - "--node-name=$(NODE_NAME)"
            - "--daemonset=$(POD_NAMESPACE)/picket-agent"
            # Where this container sees the node's folders. Set those under volumes.
            - "--cni-conf-dir=/host/cni-conf"
            - "--cni-bin-dir=/host/cni-bin"
            {{- if .Values.audit }}
            - "--audit"
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [BPF, NET_ADMIN, PERFMON]}
            seccompProfile: {type: RuntimeDefault}
            # The runtimes' default profiles forbid writing to /sys/fs/bpf and the node's folders.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: run, mountPath: /run/picket}
            - {name: cni-conf, mountPath: /host/cni-conf}
            - {name: cni-bin, mountPath: /host/cni-bin}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: run
          hostPath: {path: /run/picket, type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: {{ .Values.cni.confDir | quote }}, type: DirectoryOrCreate}
        - name: cni-bin
          hostPath: {path: {{ .Values.cni.binDir | quote }}, type: DirectoryOrCreate}
---
# kubectl picket flows would create it. It is listed so that deleting the manifests deletes it.
apiVersion: coordination.k8s.io/v1
kind: Lease
{{ include "picket.namespacedMetadata" (list $ "allowed-flows") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "picket.metadata" "agent" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [picket.dev]
        apiVersions: ["*"]
        resources: [policynodes]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-agent
      # In any namespace, so that moving the manifests to another cannot lift the rule.
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:picket-agent$')
  validations:
    - expression: >-
        (object != null ? object : oldObject).metadata.name in
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: an agent may write only the PolicyNode of the node that it runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "picket.metadata" "agent" }}
spec:
  policyName: picket-agent
  validationActions: [Deny]
