# picket-controller in the place of AWS's network policy controller. See docs/aws.md.
apiVersion: v1
kind: ServiceAccount
metadata: {name: picket-aws-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: picket-aws-controller}
rules:
  - apiGroups: [""]
    resources: [pods, namespaces, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # It patches a policy only to release AWS's finalizer.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch, patch]
  # Some clusters ask this of whoever sets blockOwnerDeletion.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies/finalizers]
    verbs: [update]
  # Only to warn that this format cannot carry them.
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.aws]
    resources: [policyendpoints]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: picket-aws-controller, namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [amazon-vpc-cni]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [amazon-network-policy-controller-k8s]
    verbs: [get, list, watch, update]
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: picket-aws-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: picket-aws-controller}
subjects:
  - {kind: ServiceAccount, name: picket-aws-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: picket-aws-controller, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: picket-aws-controller}
subjects:
  - {kind: ServiceAccount, name: picket-aws-controller, namespace: kube-system}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: picket-aws-controller, namespace: kube-system}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: picket-aws-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: picket-aws-controller}
    spec:
      serviceAccountName: picket-aws-controller
      # So that no policy can lock it out.
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {key: CriticalAddonsOnly, operator: Exists}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: picket-aws-controller}
      containers:
        - name: controller
          image: "picket:dev"
          imagePullPolicy: IfNotPresent
          command: [/picket-controller]
          args:
            - --format=aws
            # On EKS that switch is how AWS's managed controller is turned off, so
            # this one must not obey it. The shared Lease keeps the two apart.
            - --enable-configmap-check=false
            - --bind-address=127.0.0.1:9642
            - --permit-port-sharing
            - --v=2
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9642, path: /livez}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9642, path: /readyz}
            timeoutSeconds: 5
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
