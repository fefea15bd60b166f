{{/* The pod of manifests/workload.yaml, with the values in it. */}}
{{- define "nodeagent.pod" -}}
{{- $pod := (last (.Files.Get "manifests/workload.yaml" | fromYaml).items).spec.template.spec }}
{{- $container := first $pod.containers }}
{{- $repository := required "set image.repository to where you have pushed the image" .Values.image.repository }}
{{- $_ := set $container "image" (printf "%s:%s" $repository (toString (.Values.image.tag | default .Chart.AppVersion))) }}
{{- $_ := set $container "imagePullPolicy" .Values.image.pullPolicy }}
{{- $_ := set $container "resources" .Values.resources }}
{{- if .Values.allowRejoin }}
{{- $_ := set $container "args" (append $container.args "--allow-rejoin") }}
{{- end }}
{{- $_ := set $pod "imagePullSecrets" .Values.image.pullSecrets }}
{{- $_ := set $pod "nodeSelector" (merge $pod.nodeSelector .Values.nodeSelector) }}
{{- $_ := set $pod "tolerations" (concat $pod.tolerations .Values.tolerations) }}
{{- toYaml $pod }}
{{- end }}
