{{- $traces := .Values.traces }}
{{- if $traces.url }}
{{- $command := list "export" }}
{{- if $traces.text }}{{ $command = append $command "--text" }}{{ end }}
{{ include "itemfold.workload" (dict
  "root" . "component" "traces" "values" (merge (dict "replicas" 1) $traces) "port" 9465
  "kafka" (mergeOverwrite (deepCopy .Values.kafka) $traces.kafka)
  "command" $command "env" (list (dict "name" "ITEMFOLD_OTLP" "value" $traces.url)) "secrets" dict
) }}
{{- end }}
