apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: ServiceAccount
    metadata: {name: nodeagent-controller, namespace: nodeagent-controller}
  # Its own resources, and cordons, drains, their previews and verification. It cannot change the policy.
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: nodeagent-controller}
    rules:
      - {apiGroups: [nodeagent.internal], resources: [maintenancepolicies], verbs: [list, watch]}
      - {apiGroups: [nodeagent.internal], resources: [rollouts], verbs: [list, watch, create, patch, delete]}
      - {apiGroups: [nodeagent.internal], resources: [maintenancepolicies/status, rollouts/status], verbs: [patch]}
      - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
      - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
      - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
      - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
      - {apiGroups: [""], resources: [services, events], verbs: [list]}
      - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
      - {apiGroups: [""], resources: [namespaces], resourceNames: [nodeagent-system], verbs: [get]}
      - {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info, nodeagent-settings], verbs: [get]}
      - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
      - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
      - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list]}
      - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
      - {apiGroups: [batch], resources: [jobs], verbs: [get]}
      - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: nodeagent-controller}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeagent-controller}
    subjects: [{kind: ServiceAccount, name: nodeagent-controller, namespace: nodeagent-controller}]
  # The objects that your gates read. Give a ClusterRole of your own this label.
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: nodeagent-controller-gates}
    aggregationRule:
      clusterRoleSelectors: [{matchLabels: {nodeagent.internal/aggregate-to-gates: "true"}}]
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: nodeagent-controller-gates}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeagent-controller-gates}
    subjects: [{kind: ServiceAccount, name: nodeagent-controller, namespace: nodeagent-controller}]
  # Records, rollouts, Leases and the probe pod.
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: nodeagent-controller, namespace: nodeagent-system}
    rules:
      - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, update, delete]}
      - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, delete]}
      - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: nodeagent-controller, namespace: nodeagent-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-controller}
    subjects: [{kind: ServiceAccount, name: nodeagent-controller, namespace: nodeagent-controller}]
  # Its identity and settings; and stopping itself, for the chart's uninstall.
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: nodeagent-controller, namespace: nodeagent-controller}
    rules:
      - {apiGroups: [""], resources: [secrets], resourceNames: [nodeagent-identity, nodeagent-settings], verbs: [get, list, watch]}
      - {apiGroups: [apps], resources: [deployments], resourceNames: [nodeagent-controller], verbs: [delete]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: nodeagent-controller, namespace: nodeagent-controller}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-controller}
    subjects: [{kind: ServiceAccount, name: nodeagent-controller, namespace: nodeagent-controller}]
  # Events.
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: nodeagent-controller, namespace: default}
    rules:
      - {apiGroups: [""], resources: [events], verbs: [create]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: nodeagent-controller, namespace: default}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-controller}
    subjects: [{kind: ServiceAccount, name: nodeagent-controller, namespace: nodeagent-controller}]
