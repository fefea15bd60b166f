apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Service
    metadata:
      name: nodeagent-controller
      namespace: nodeagent-controller
      labels: &labels {app.kubernetes.io/name: nodeagent-controller}
    spec:
      clusterIP: None
      selector: *labels
      ports: [{name: metrics, port: 10281}]
  # It drains its own node, so the other replica must be there to carry on.
  - apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata: {name: nodeagent-controller, namespace: nodeagent-controller}
    spec:
      maxUnavailable: 1
      unhealthyPodEvictionPolicy: AlwaysAllow
      selector: {matchLabels: *labels}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: nodeagent-controller, namespace: nodeagent-controller, labels: *labels}
    spec:
      replicas: 2
      selector: {matchLabels: *labels}
      template:
        metadata: {labels: *labels}
        spec:
          serviceAccountName: nodeagent-controller
          priorityClassName: system-cluster-critical
          enableServiceLinks: false
          nodeSelector: {kubernetes.io/os: linux}
          tolerations:
            - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
            - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
            - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
          affinity:
            podAntiAffinity:
              preferredDuringSchedulingIgnoredDuringExecution:
                - weight: 100
                  podAffinityTerm: {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: *labels}}
          securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: controller
              image: set-by-the-installer
              args: [controller, run]
              env:
                - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                - {name: NODE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
              envFrom: [{secretRef: {name: nodeagent-env, optional: true}}]
              ports: [{name: metrics, containerPort: 10281}]
              readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 5}
              livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 20, timeoutSeconds: 10}
              resources: {requests: {cpu: 20m, memory: 64Mi}}
              # Backups pass through /tmp. An emptyDir for that would keep every drain from evicting this pod.
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
