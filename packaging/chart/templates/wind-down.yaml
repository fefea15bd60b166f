{{- /* Finishes the nodes in flight, so that none stays cordoned. */}}
{{- $pod := include "nodeagent.pod" . | fromYaml }}
{{- $container := omit (first $pod.containers) "ports" "readinessProbe" "livenessProbe" }}
{{- $_ := set $container "args" (list "controller" "wind-down") }}
{{- $_ := set $pod "containers" (list $container) }}
{{- $_ := set $pod "restartPolicy" "Never" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: nodeagent-wind-down
  namespace: nodeagent-controller
  annotations: {helm.sh/hook: pre-delete, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules: [{action: FailJob, onExitCodes: {operator: In, values: [3]}}]
  template:
    spec: {{ toYaml $pod | nindent 6 }}
