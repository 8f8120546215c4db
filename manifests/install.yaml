# Generated from manifests/chart by make generate. See docs/install.md.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: picket-controller
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: controller
  namespace: kube-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: picket
      app.kubernetes.io/component: controller
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: picket-controller
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: controller
  namespace: kube-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: picket-agent
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: agent
  namespace: kube-system
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.22.0
  name: policynodes.picket.dev
spec:
  group: picket.dev
  names:
    categories:
    - picket
    kind: PolicyNode
    listKind: PolicyNodeList
    plural: policynodes
    shortNames:
    - pnode
    singular: policynode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=='Enforcing')].status
      name: Enforcing
      type: string
    - jsonPath: .status.conditions[?(@.type=='TrafficCovered')].status
      name: Covered
      type: string
    - jsonPath: .status.conditions[?(@.type=='PoliciesLoaded')].status
      name: Loaded
      type: string
    - jsonPath: .status.checkpoint.seq
      name: Checkpoint
      type: integer
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          PolicyNode is an agent's report on its node, and has the node's name. Only
          the controller and people read it.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          status:
            description: Status is the report.
            properties:
              checkpoint:
                description: |-
                  Checkpoint is a checkpoint that the node has put in force. It is reported
                  promptly when it changed a policy of the node's pods, and lazily otherwise.
                properties:
                  seq:
                    description: Seq is its number.
                    format: int64
                    type: integer
                  term:
                    description: Term is the term of the leader that wrote it.
                    format: int64
                    type: integer
                required:
                - seq
                - term
                type: object
              claims:
                description: |-
                  Claims are addresses that CNI gave to pods and that kubelet may not have
                  reported yet. A claim overrides the pod's status, and counts only for a
                  pod that is bound to this node.
                items:
                  description: AddressClaim gives a pod's addresses.
                  properties:
                    ips:
                      description: IPs are the addresses.
                      items:
                        maxLength: 45
                        type: string
                      type: array
                      x-kubernetes-list-type: atomic
                    uid:
                      description: UID is the Pod object's UID; for a static pod,
                        its mirror's.
                      type: string
                  required:
                  - ips
                  - uid
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              conditions:
                description: Conditions say whether the node keeps Picket's guarantees.
                  True is good.
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              version:
                description: Version is the agent's version.
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.22.0
  name: policyrecords.picket.dev
spec:
  group: picket.dev
  names:
    categories:
    - picket
    kind: PolicyRecord
    listKind: PolicyRecordList
    plural: policyrecords
    shortNames:
    - prec
    singular: policyrecord
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .spec.namespace
      name: Namespace
      type: string
    - jsonPath: .spec.summary
      name: Resolved
      type: string
    - jsonPath: .spec.policy.fault
      name: Fault
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          PolicyRecord is one fact that the controller publishes for the agents: a
          policy, a namespace's labels, a batch of pods, or the checkpoint that commits
          them. They share a resource so that one watch delivers them in commit order.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: Spec is the published fact.
            properties:
              checkpoint:
                description: Checkpoint commits the other records.
                properties:
                  digest:
                    description: |-
                      Digest sums a hash of each other record's UID and, except for endpoint
                      batches, its generation. An agent whose records add up to it has them all.
                    pattern: ^[0-9a-f]{16}$
                    type: string
                required:
                - digest
                type: object
              endpoints:
                description: Endpoints is a batch of the namespace's pods. Agents
                  apply it on arrival.
                items:
                  description: EndpointGroup lists the pods of a batch that no policy
                    can tell apart.
                  properties:
                    pods:
                      description: Pods are the members, sorted by name.
                      items:
                        description: Endpoint is a pod that has addresses.
                        properties:
                          id:
                            description: ID is a short hash of the pod's UID.
                            type: string
                          ips:
                            description: IPs are the addresses that the pod owns.
                            items:
                              type: string
                            type: array
                            x-kubernetes-list-type: atomic
                          name:
                            description: Name is the pod's name. It plays no part
                              in a verdict.
                            type: string
                        required:
                        - id
                        - ips
                        - name
                        type: object
                      type: array
                      x-kubernetes-list-type: atomic
                    ports:
                      description: Ports are the pods' named ports, sorted.
                      items:
                        description: NamedPort is a container port that has a name.
                        properties:
                          name:
                            description: Name is the port's name.
                            type: string
                          port:
                            description: Port is the port's number.
                            format: int32
                            maximum: 65535
                            minimum: 1
                            type: integer
                          protocol:
                            description: Protocol is the port's protocol.
                            enum:
                            - TCP
                            - UDP
                            - SCTP
                            type: string
                        required:
                        - name
                        - port
                        - protocol
                        type: object
                      type: array
                      x-kubernetes-list-type: atomic
                    sets:
                      description: Sets are the peer sets that the pods are in, sorted.
                      items:
                        description: |-
                          SetID is a short hash of a normalised pod selection. Every policy that makes
                          the same selection shares it.
                        type: string
                      type: array
                      x-kubernetes-list-type: atomic
                  required:
                  - pods
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              namespace:
                description: |-
                  Namespace is the namespace that the record is about. It is empty for the
                  checkpoint and for cluster-wide policies.
                maxLength: 63
                type: string
              namespaceLabels:
                additionalProperties:
                  type: string
                description: |-
                  NamespaceLabels are the namespace's labels. Agents switch to them at a
                  checkpoint.
                type: object
              observed:
                additionalProperties:
                  type: string
                description: |-
                  Observed maps a source resource to the resourceVersion that the writer
                  had reached. A new leader publishes nothing until it has caught up.
                type: object
              policy:
                description: Policy is a resolved policy. Agents switch to it at a
                  checkpoint.
                properties:
                  audit:
                    description: |-
                      Audit takes the policy out of enforcement. Agents report the flows whose
                      verdict it would change.
                    type: boolean
                  egress:
                    description: Egress governs connections from the subjects, in
                      the same way.
                    properties:
                      rules:
                        description: Rules are in the source's order, one for each
                          of its rules.
                        items:
                          description: Rule matches a connection when one of its peers
                            and one of its ports do.
                          properties:
                            action:
                              description: Action is what happens to a matching connection.
                              enum:
                              - Accept
                              - Deny
                              - Pass
                              type: string
                            allPeers:
                              description: AllPeers matches every address.
                              type: boolean
                            allPorts:
                              description: AllPorts matches every protocol and port.
                              type: boolean
                            blocks:
                              description: Blocks are peers chosen by address.
                              items:
                                description: Block is an address range with holes.
                                properties:
                                  cidr:
                                    description: CIDR is the range, with its host
                                      bits masked.
                                    maxLength: 43
                                    type: string
                                  except:
                                    description: Except lists the ranges left out
                                      of this block alone.
                                    items:
                                      maxLength: 43
                                      type: string
                                    type: array
                                    x-kubernetes-list-type: atomic
                                required:
                                - cidr
                                type: object
                              type: array
                              x-kubernetes-list-type: atomic
                            name:
                              description: Name is the source rule's name, if it has
                                one.
                              type: string
                            pods:
                              description: Pods are peers chosen by labels.
                              items:
                                description: |-
                                  PodPeer is a selection of pods as agents see it. Agents match the namespace
                                  fields themselves. They do not know other nodes' pod labels, so the
                                  controller matches podSelector and marks the pods with the set.
                                properties:
                                  namespace:
                                    description: Namespace is the one namespace to
                                      look in.
                                    type: string
                                  namespaceSelector:
                                    description: NamespaceSelector selects namespaces
                                      by their labels.
                                    properties:
                                      matchExpressions:
                                        description: matchExpressions is a list of
                                          label selector requirements. The requirements
                                          are ANDed.
                                        items:
                                          description: |-
                                            A label selector requirement is a selector that contains values, a key, and an operator that
                                            relates the key and values.
                                          properties:
                                            key:
                                              description: key is the label key that
                                                the selector applies to.
                                              type: string
                                            operator:
                                              description: |-
                                                operator represents a key's relationship to a set of values.
                                                Valid operators are In, NotIn, Exists and DoesNotExist.
                                              type: string
                                            values:
                                              description: |-
                                                values is an array of string values. If the operator is In or NotIn,
                                                the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                                the values array must be empty. This array is replaced during a strategic
                                                merge patch.
                                              items:
                                                type: string
                                              type: array
                                              x-kubernetes-list-type: atomic
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                        x-kubernetes-list-type: atomic
                                      matchLabels:
                                        additionalProperties:
                                          type: string
                                        description: |-
                                          matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                                          map is equivalent to an element of matchExpressions, whose key field is "key", the
                                          operator is "In", and the values array contains only "value". The requirements are ANDed.
                                        type: object
                                    type: object
                                    x-kubernetes-map-type: atomic
                                  podSelector:
                                    description: PodSelector selects pods by their
                                      labels.
                                    properties:
                                      matchExpressions:
                                        description: matchExpressions is a list of
                                          label selector requirements. The requirements
                                          are ANDed.
                                        items:
                                          description: |-
                                            A label selector requirement is a selector that contains values, a key, and an operator that
                                            relates the key and values.
                                          properties:
                                            key:
                                              description: key is the label key that
                                                the selector applies to.
                                              type: string
                                            operator:
                                              description: |-
                                                operator represents a key's relationship to a set of values.
                                                Valid operators are In, NotIn, Exists and DoesNotExist.
                                              type: string
                                            values:
                                              description: |-
                                                values is an array of string values. If the operator is In or NotIn,
                                                the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                                the values array must be empty. This array is replaced during a strategic
                                                merge patch.
                                              items:
                                                type: string
                                              type: array
                                              x-kubernetes-list-type: atomic
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                        x-kubernetes-list-type: atomic
                                      matchLabels:
                                        additionalProperties:
                                          type: string
                                        description: |-
                                          matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                                          map is equivalent to an element of matchExpressions, whose key field is "key", the
                                          operator is "In", and the values array contains only "value". The requirements are ANDed.
                                        type: object
                                    type: object
                                    x-kubernetes-map-type: atomic
                                  set:
                                    description: |-
                                      Set is the peer set that a pod must be in. It is present exactly when
                                      podSelector is.
                                    type: string
                                type: object
                              type: array
                              x-kubernetes-list-type: atomic
                            ports:
                              description: Ports are the destination ports that match.
                              items:
                                description: Port is a named port, or an inclusive
                                  range of numbers.
                                properties:
                                  first:
                                    description: First is the lowest port of the range.
                                    format: int32
                                    maximum: 65535
                                    minimum: 0
                                    type: integer
                                  last:
                                    description: Last is the highest port of the range.
                                    format: int32
                                    maximum: 65535
                                    minimum: 0
                                    type: integer
                                  name:
                                    description: Name is resolved on the destination
                                      pod. With it, the range is unused.
                                    type: string
                                  protocol:
                                    description: |-
                                      Protocol is the transport. Only a named port may leave it out, and then
                                      takes the one that the destination pod declares.
                                    enum:
                                    - TCP
                                    - UDP
                                    - SCTP
                                    type: string
                                type: object
                              type: array
                              x-kubernetes-list-type: atomic
                          required:
                          - action
                          type: object
                        type: array
                        x-kubernetes-list-type: atomic
                    type: object
                  fault:
                    description: |-
                      Fault says why the rules are not the source's own. Such a policy allows
                      no more than its source would.
                    type: string
                  ingress:
                    description: |-
                      Ingress governs connections to the subjects. In the Namespace tier its
                      presence isolates them, even with no rules.
                    properties:
                      rules:
                        description: Rules are in the source's order, one for each
                          of its rules.
                        items:
                          description: Rule matches a connection when one of its peers
                            and one of its ports do.
                          properties:
                            action:
                              description: Action is what happens to a matching connection.
                              enum:
                              - Accept
                              - Deny
                              - Pass
                              type: string
                            allPeers:
                              description: AllPeers matches every address.
                              type: boolean
                            allPorts:
                              description: AllPorts matches every protocol and port.
                              type: boolean
                            blocks:
                              description: Blocks are peers chosen by address.
                              items:
                                description: Block is an address range with holes.
                                properties:
                                  cidr:
                                    description: CIDR is the range, with its host
                                      bits masked.
                                    maxLength: 43
                                    type: string
                                  except:
                                    description: Except lists the ranges left out
                                      of this block alone.
                                    items:
                                      maxLength: 43
                                      type: string
                                    type: array
                                    x-kubernetes-list-type: atomic
                                required:
                                - cidr
                                type: object
                              type: array
                              x-kubernetes-list-type: atomic
                            name:
                              description: Name is the source rule's name, if it has
                                one.
                              type: string
                            pods:
                              description: Pods are peers chosen by labels.
                              items:
                                description: |-
                                  PodPeer is a selection of pods as agents see it. Agents match the namespace
                                  fields themselves. They do not know other nodes' pod labels, so the
                                  controller matches podSelector and marks the pods with the set.
                                properties:
                                  namespace:
                                    description: Namespace is the one namespace to
                                      look in.
                                    type: string
                                  namespaceSelector:
                                    description: NamespaceSelector selects namespaces
                                      by their labels.
                                    properties:
                                      matchExpressions:
                                        description: matchExpressions is a list of
                                          label selector requirements. The requirements
                                          are ANDed.
                                        items:
                                          description: |-
                                            A label selector requirement is a selector that contains values, a key, and an operator that
                                            relates the key and values.
                                          properties:
                                            key:
                                              description: key is the label key that
                                                the selector applies to.
                                              type: string
                                            operator:
                                              description: |-
                                                operator represents a key's relationship to a set of values.
                                                Valid operators are In, NotIn, Exists and DoesNotExist.
                                              type: string
                                            values:
                                              description: |-
                                                values is an array of string values. If the operator is In or NotIn,
                                                the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                                the values array must be empty. This array is replaced during a strategic
                                                merge patch.
                                              items:
                                                type: string
                                              type: array
                                              x-kubernetes-list-type: atomic
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                        x-kubernetes-list-type: atomic
                                      matchLabels:
                                        additionalProperties:
                                          type: string
                                        description: |-
                                          matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                                          map is equivalent to an element of matchExpressions, whose key field is "key", the
                                          operator is "In", and the values array contains only "value". The requirements are ANDed.
                                        type: object
                                    type: object
                                    x-kubernetes-map-type: atomic
                                  podSelector:
                                    description: PodSelector selects pods by their
                                      labels.
                                    properties:
                                      matchExpressions:
                                        description: matchExpressions is a list of
                                          label selector requirements. The requirements
                                          are ANDed.
                                        items:
                                          description: |-
                                            A label selector requirement is a selector that contains values, a key, and an operator that
                                            relates the key and values.
                                          properties:
                                            key:
                                              description: key is the label key that
                                                the selector applies to.
                                              type: string
                                            operator:
                                              description: |-
                                                operator represents a key's relationship to a set of values.
                                                Valid operators are In, NotIn, Exists and DoesNotExist.
                                              type: string
                                            values:
                                              description: |-
                                                values is an array of string values. If the operator is In or NotIn,
                                                the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                                the values array must be empty. This array is replaced during a strategic
                                                merge patch.
                                              items:
                                                type: string
                                              type: array
                                              x-kubernetes-list-type: atomic
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                        x-kubernetes-list-type: atomic
                                      matchLabels:
                                        additionalProperties:
                                          type: string
                                        description: |-
                                          matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                                          map is equivalent to an element of matchExpressions, whose key field is "key", the
                                          operator is "In", and the values array contains only "value". The requirements are ANDed.
                                        type: object
                                    type: object
                                    x-kubernetes-map-type: atomic
                                  set:
                                    description: |-
                                      Set is the peer set that a pod must be in. It is present exactly when
                                      podSelector is.
                                    type: string
                                type: object
                              type: array
                              x-kubernetes-list-type: atomic
                            ports:
                              description: Ports are the destination ports that match.
                              items:
                                description: Port is a named port, or an inclusive
                                  range of numbers.
                                properties:
                                  first:
                                    description: First is the lowest port of the range.
                                    format: int32
                                    maximum: 65535
                                    minimum: 0
                                    type: integer
                                  last:
                                    description: Last is the highest port of the range.
                                    format: int32
                                    maximum: 65535
                                    minimum: 0
                                    type: integer
                                  name:
                                    description: Name is resolved on the destination
                                      pod. With it, the range is unused.
                                    type: string
                                  protocol:
                                    description: |-
                                      Protocol is the transport. Only a named port may leave it out, and then
                                      takes the one that the destination pod declares.
                                    enum:
                                    - TCP
                                    - UDP
                                    - SCTP
                                    type: string
                                type: object
                              type: array
                              x-kubernetes-list-type: atomic
                          required:
                          - action
                          type: object
                        type: array
                        x-kubernetes-list-type: atomic
                    type: object
                  priority:
                    description: Priority orders the policies of a tier, lowest first.
                      Ties go by name.
                    format: int32
                    type: integer
                  source:
                    description: Source names the object that this was resolved from.
                    properties:
                      generation:
                        description: Generation is the generation that was resolved.
                        format: int64
                        type: integer
                      kind:
                        description: Kind is the object's kind.
                        type: string
                      name:
                        description: Name is the object's name.
                        type: string
                      namespace:
                        description: Namespace is the object's namespace, if it has
                          one.
                        type: string
                      uid:
                        description: UID is the object's UID.
                        type: string
                    required:
                    - kind
                    - name
                    type: object
                  subject:
                    description: Subject selects the pods that the policy applies
                      to.
                    properties:
                      namespace:
                        description: Namespace is the one namespace to look in.
                        type: string
                      namespaceSelector:
                        description: NamespaceSelector selects namespaces by their
                          labels.
                        properties:
                          matchExpressions:
                            description: matchExpressions is a list of label selector
                              requirements. The requirements are ANDed.
                            items:
                              description: |-
                                A label selector requirement is a selector that contains values, a key, and an operator that
                                relates the key and values.
                              properties:
                                key:
                                  description: key is the label key that the selector
                                    applies to.
                                  type: string
                                operator:
                                  description: |-
                                    operator represents a key's relationship to a set of values.
                                    Valid operators are In, NotIn, Exists and DoesNotExist.
                                  type: string
                                values:
                                  description: |-
                                    values is an array of string values. If the operator is In or NotIn,
                                    the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                    the values array must be empty. This array is replaced during a strategic
                                    merge patch.
                                  items:
                                    type: string
                                  type: array
                                  x-kubernetes-list-type: atomic
                              required:
                              - key
                              - operator
                              type: object
                            type: array
                            x-kubernetes-list-type: atomic
                          matchLabels:
                            additionalProperties:
                              type: string
                            description: |-
                              matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                              map is equivalent to an element of matchExpressions, whose key field is "key", the
                              operator is "In", and the values array contains only "value". The requirements are ANDed.
                            type: object
                        type: object
                        x-kubernetes-map-type: atomic
                      podSelector:
                        description: PodSelector selects pods by their labels.
                        properties:
                          matchExpressions:
                            description: matchExpressions is a list of label selector
                              requirements. The requirements are ANDed.
                            items:
                              description: |-
                                A label selector requirement is a selector that contains values, a key, and an operator that
                                relates the key and values.
                              properties:
                                key:
                                  description: key is the label key that the selector
                                    applies to.
                                  type: string
                                operator:
                                  description: |-
                                    operator represents a key's relationship to a set of values.
                                    Valid operators are In, NotIn, Exists and DoesNotExist.
                                  type: string
                                values:
                                  description: |-
                                    values is an array of string values. If the operator is In or NotIn,
                                    the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                    the values array must be empty. This array is replaced during a strategic
                                    merge patch.
                                  items:
                                    type: string
                                  type: array
                                  x-kubernetes-list-type: atomic
                              required:
                              - key
                              - operator
                              type: object
                            type: array
                            x-kubernetes-list-type: atomic
                          matchLabels:
                            additionalProperties:
                              type: string
                            description: |-
                              matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                              map is equivalent to an element of matchExpressions, whose key field is "key", the
                              operator is "In", and the values array contains only "value". The requirements are ANDed.
                            type: object
                        type: object
                        x-kubernetes-map-type: atomic
                    type: object
                  tier:
                    description: Tier says when the rules are consulted.
                    enum:
                    - Admin
                    - Namespace
                    - Baseline
                    type: string
                required:
                - source
                - subject
                - tier
                type: object
              seq:
                description: |-
                  Seq numbers checkpoints, across terms. On a policy it is the number of
                  the first checkpoint that includes this version.
                format: int64
                minimum: 0
                type: integer
              subjectSeq:
                description: |-
                  SubjectSeq, on a policy whose subject has changed, is the number of the
                  first checkpoint with the present one. A node that is short of it may
                  still apply the policy to pods that it no longer selects.
                format: int64
                minimum: 0
                type: integer
              summary:
                description: Summary describes the content for people. No program
                  reads it.
                type: string
              term:
                description: |-
                  Term is the term of the leader that wrote the record. Each new leader
                  raises it, which tells a deposed one to stop and agents to distrust it.
                format: int64
                minimum: 0
                type: integer
              triggered:
                description: Triggered is when the controller saw the oldest change
                  in this write.
                format: date-time
                type: string
              type:
                description: Type names the variant.
                enum:
                - Policy
                - Namespace
                - Endpoints
                - Checkpoint
                type: string
            required:
            - term
            - type
            type: object
            x-kubernetes-validations:
            - message: a record holds exactly the variant that its type names
              rule: has(self.policy) == (self.type == 'Policy') && has(self.checkpoint)
                == (self.type == 'Checkpoint') && (!has(self.endpoints) || self.type
                == 'Endpoints') && (!has(self.namespaceLabels) || self.type == 'Namespace')
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.type
    - jsonPath: .spec.namespace
    served: true
    storage: true
    subresources: {}

---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: picket-controller
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: controller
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
kind: ClusterRole
metadata:
  name: picket-agent
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: agent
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: picket-controller
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: picket-controller}
subjects:
  - {kind: ServiceAccount, name: picket-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: picket-agent
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: picket-agent}
subjects:
  - {kind: ServiceAccount, name: picket-agent, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: picket-controller
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: controller
  namespace: kube-system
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
# An agent that sees its DaemonSet deleted cleans its node as it stops.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: picket-agent
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: agent
  namespace: kube-system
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: picket-controller
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: controller
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: picket-controller}
subjects:
  - {kind: ServiceAccount, name: picket-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: picket-agent
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: agent
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: picket-agent}
subjects:
  - {kind: ServiceAccount, name: picket-agent, namespace: kube-system}

---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: picket-agent
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: agent
  namespace: kube-system
spec:
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  selector:
    matchLabels:
      app.kubernetes.io/name: picket
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: picket
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: picket-agent
      # So that no policy can lock it out, and it needs no CNI.
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      containers:
        - name: agent
          image: "picket:dev"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9641, path: /livez}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9641, path: /readyz}
            timeoutSeconds: 5
            periodSeconds: 3
          startupProbe:
            httpGet: {host: 127.0.0.1, port: 9641, path: /livez}
            timeoutSeconds: 5
            periodSeconds: 1
            failureThreshold: 120
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          command: [/picket-agent]
          args:
            # With no kube-proxy, give the API server's URL here.
            - "--master="
            - "--bind-address=127.0.0.1:9641"
            - "--v=2"
            - "--node-name=$(NODE_NAME)"
            - "--daemonset=$(POD_NAMESPACE)/picket-agent"
            # Where this container sees the node's folders. Set those under volumes.
            - "--cni-conf-dir=/host/cni-conf"
            - "--cni-bin-dir=/host/cni-bin"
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
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: picket-controller
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: controller
  namespace: kube-system
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: picket
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: picket
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: picket-controller
      # So that no policy can lock it out, and it needs no CNI.
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: CriticalAddonsOnly
          operator: Exists
        - effect: NoSchedule
          key: node-role.kubernetes.io/control-plane
          operator: Exists
        - effect: NoSchedule
          key: node.kubernetes.io/not-ready
          operator: Exists
        - effect: NoSchedule
          key: node.kubernetes.io/network-unavailable
          operator: Exists
        - effect: NoSchedule
          key: node.cloudprovider.kubernetes.io/uninitialized
          operator: Exists
      priorityClassName: system-cluster-critical
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: picket
                    app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: "picket:dev"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9640, path: /livez}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9640, path: /readyz}
            timeoutSeconds: 5
            periodSeconds: 3
          startupProbe:
            httpGet: {host: 127.0.0.1, port: 9640, path: /livez}
            timeoutSeconds: 5
            periodSeconds: 1
            failureThreshold: 120
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          command: [/picket-controller]
          args:
            # With no kube-proxy, give the API server's URL here.
            - "--master="
            - "--bind-address=127.0.0.1:9640"
            - "--v=2"
            - "--leader-elect-resource-namespace=$(POD_NAMESPACE)"
            # So that both replicas can run on a single node.
            - "--permit-port-sharing"
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
# kubectl picket flows would create it. It is listed so that deleting the manifests deletes it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: picket-allowed-flows
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: allowed-flows
  namespace: kube-system
---
# The leader would create it. It is listed so that deleting the manifests deletes it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: picket-controller
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: controller
  namespace: kube-system

---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: picket-agent
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: agent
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
metadata:
  name: picket-agent
  labels:
    app.kubernetes.io/name: picket
    app.kubernetes.io/component: agent
spec:
  policyName: picket-agent
  validationActions: [Deny]
