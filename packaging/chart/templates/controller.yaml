{{- if ne .Release.Namespace "nodeagent-controller" }}
{{- fail "install it with --namespace nodeagent-controller, after `nodeagent controller install --identity-only`" }}
{{- end }}
{{- /* The CRDs are templates too, since Helm never upgrades what is in crds/. */}}
{{- $files := list "crds" "rbac" "workload" }}
{{- if .Values.allowRejoin }}{{ $files = append $files "rejoin" }}{{ end }}
{{- range $file := $files }}
{{- range ($.Files.Get (printf "manifests/%s.yaml" $file) | fromYaml).items }}
{{- if eq .kind "Deployment" }}
{{- $_ := set .spec.template "spec" (include "nodeagent.pod" $ | fromYaml) }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
{{- with .Values.settings }}
---
apiVersion: v1
kind: Secret
metadata: {name: nodeagent-settings, namespace: nodeagent-controller}
data:
  settings.yaml: {{ toYaml . | b64enc | quote }}
{{- end }}
