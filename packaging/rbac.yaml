# The least that nodeagent's cluster commands need, by group. See docs/security.md.
apiVersion: v1
kind: Namespace
metadata:
  name: nodeagent-system
  # Maintainers may create the probe pod here, and must not be able to make it a privileged one.
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
# Finding agents by node name, and the CA that tells their cluster from others.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeagent-find}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeagent-find}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeagent-find}
subjects: [{kind: Group, name: "nodeagent:viewers"}, {kind: Group, name: "nodeagent:maintainers"}, {kind: Group, name: "nodeagent:adopters"}]
---
# Doctor's view of the cluster, why a probe pod does not start, describe, nodes --watch and DaemonSet drift.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeagent-diagnose}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets, controllerrevisions], verbs: [get, list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kube-flannel-cfg], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeagent-diagnose}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeagent-diagnose}
subjects: [{kind: Group, name: "nodeagent:viewers"}, {kind: Group, name: "nodeagent:maintainers"}]
---
# Cordons, drains, labels, taints, their previews, and verification. Services show whether a load balancer needs time.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeagent-maintain}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [services], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [list]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [nodeagent-system], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeagent-maintain}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeagent-maintain}
subjects: [{kind: Group, name: "nodeagent:maintainers"}]
---
# Records, rollouts, Leases and the probe pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nodeagent-records, namespace: nodeagent-system}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, update, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeagent-records, namespace: nodeagent-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-records}
subjects: [{kind: Group, name: "nodeagent:maintainers"}]
---
# Whether anybody is working on a node that has our marks.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nodeagent-drivers, namespace: nodeagent-system}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeagent-drivers, namespace: nodeagent-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-drivers}
subjects: [{kind: Group, name: "nodeagent:viewers"}]
---
# The pools' settings. It is made here, since RBAC cannot narrow a create to one name.
apiVersion: v1
kind: ConfigMap
metadata: {name: nodeagent-settings, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nodeagent-pools, namespace: kube-system}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [nodeagent-settings], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeagent-pools, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-pools}
subjects: [{kind: Group, name: "nodeagent:viewers"}, {kind: Group, name: "nodeagent:maintainers"}]
---
# config apply: storing a pool, and reading a kubelet's settings back. Each is as good as root on nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nodeagent-configure, namespace: kube-system}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [nodeagent-settings], verbs: [update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeagent-configure, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-configure}
subjects: [{kind: Group, name: "nodeagent:configurers"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeagent-read-back}
rules:
  - {apiGroups: [""], resources: [nodes/proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeagent-read-back}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeagent-read-back}
subjects: [{kind: Group, name: "nodeagent:configurers"}]
---
# The cluster's endpoint and CA.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nodeagent-discover, namespace: kube-public}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeagent-discover, namespace: kube-public}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-discover}
subjects: [{kind: Group, name: "nodeagent:maintainers"}]
---
# Events on Nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nodeagent-events, namespace: default}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeagent-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-events}
subjects: [{kind: Group, name: "nodeagent:maintainers"}, {kind: Group, name: "nodeagent:adopters"}]
---
# The bootstrap token of a rejoin or an add. Its name is random, so RBAC cannot narrow this: it opens every Secret in kube-system.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nodeagent-rejoin, namespace: kube-system}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeagent-rejoin, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-rejoin}
subjects: [{kind: Group, name: "nodeagent:rejoiners"}]
---
# Only for add, remove, --recreate-node and --disable-eviction.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeagent-delete}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeagent-delete}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeagent-delete}
subjects: [{kind: Group, name: "nodeagent:deleters"}]
---
# adopt and uninstall. This is root on every node.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nodeagent-adopt, namespace: kube-system}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, list, watch, delete]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: nodeagent-adopt, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-adopt}
subjects: [{kind: Group, name: "nodeagent:adopters"}]
