apiVersion: v1
kind: List
items:
  # A bootstrap token's name is random, so RBAC cannot narrow this: it opens every Secret in kube-system.
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: nodeagent-controller-rejoin, namespace: kube-system}
    rules:
      - {apiGroups: [""], resources: [secrets], verbs: [get, create, update, delete]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: nodeagent-controller-rejoin, namespace: kube-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeagent-controller-rejoin}
    subjects: [{kind: ServiceAccount, name: nodeagent-controller, namespace: nodeagent-controller}]
