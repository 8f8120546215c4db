---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.22.0
  name: policyendpoints.networking.k8s.aws
spec:
  group: networking.k8s.aws
  names:
    kind: PolicyEndpoint
    listKind: PolicyEndpointList
    plural: policyendpoints
    singular: policyendpoint
  scope: Namespaced
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          PolicyEndpoint is one chunk of a policy that has been resolved to addresses.
          The chunks of a namespace that share policyRef.name belong together: the
          targets of any of them get the rules of all.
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
            description: Spec is the chunk.
            properties:
              egress:
                description: Egress lists what the targets may connect to.
                items:
                  description: Entry allows some addresses on some ports.
                  properties:
                    cidr:
                      description: CIDR is a range, or with no mask one address.
                      type: string
                    domainName:
                      description: DomainName takes the place of the range. Picket
                        allows nothing by it.
                      type: string
                    except:
                      description: Except lists ranges that are left out.
                      items:
                        type: string
                      type: array
                    ports:
                      description: Ports are the destination ports. None means all
                        traffic.
                      items:
                        description: Port is a port, a range of ports, or a whole
                          protocol.
                        properties:
                          endPort:
                            description: EndPort is the inclusive end of the range.
                            format: int32
                            type: integer
                          port:
                            description: Port is the number, or the start of the range.
                              None means every port.
                            format: int32
                            type: integer
                          protocol:
                            default: TCP
                            description: Protocol is the transport.
                            type: string
                        type: object
                      type: array
                  type: object
                type: array
              ingress:
                description: Ingress lists who may connect to the targets.
                items:
                  description: Entry allows some addresses on some ports.
                  properties:
                    cidr:
                      description: CIDR is a range, or with no mask one address.
                      type: string
                    domainName:
                      description: DomainName takes the place of the range. Picket
                        allows nothing by it.
                      type: string
                    except:
                      description: Except lists ranges that are left out.
                      items:
                        type: string
                      type: array
                    ports:
                      description: Ports are the destination ports. None means all
                        traffic.
                      items:
                        description: Port is a port, a range of ports, or a whole
                          protocol.
                        properties:
                          endPort:
                            description: EndPort is the inclusive end of the range.
                            format: int32
                            type: integer
                          port:
                            description: Port is the number, or the start of the range.
                              None means every port.
                            format: int32
                            type: integer
                          protocol:
                            default: TCP
                            description: Protocol is the transport.
                            type: string
                        type: object
                      type: array
                  type: object
                type: array
              podIsolation:
                description: PodIsolation lists the directions that the policy closes.
                items:
                  description: |-
                    PolicyType string describes the NetworkPolicy type
                    This type is beta-level in 1.8
                  type: string
                type: array
              podSelector:
                description: PodSelector is the policy's selector. Agents ignore it.
                properties:
                  matchExpressions:
                    description: matchExpressions is a list of label selector requirements.
                      The requirements are ANDed.
                    items:
                      description: |-
                        A label selector requirement is a selector that contains values, a key, and an operator that
                        relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies
                            to.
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
              podSelectorEndpoints:
                description: 'PodSelectorEndpoints are the targets: the pods that
                  the policy selects.'
                items:
                  description: Target is one address of a selected pod.
                  properties:
                    hostIP:
                      description: HostIP is the address of the pod's node, or empty.
                      type: string
                    name:
                      description: Name is the pod's name.
                      type: string
                    namespace:
                      description: Namespace is the pod's namespace.
                      type: string
                    podIP:
                      description: PodIP is the pod's address.
                      type: string
                  required:
                  - hostIP
                  - name
                  - namespace
                  - podIP
                  type: object
                type: array
              policyRef:
                description: PolicyRef names the policy.
                properties:
                  name:
                    description: Name is the policy's name.
                    type: string
                  namespace:
                    description: Namespace is the policy's namespace.
                    type: string
                required:
                - name
                - namespace
                type: object
            required:
            - policyRef
            type: object
          status:
            description: Status is never written.
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
