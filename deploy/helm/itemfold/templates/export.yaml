{{- $export := .Values.export }}
{{- if $export.enabled }}
{{- $command := list "export" }}
{{- if $export.text }}{{ $command = append $command "--text" }}{{ end }}
{{- range $export.keepLabels }}{{ $command = append $command (print "--keep-label=" .) }}{{ end }}
{{ include "itemfold.workload" (dict
  "root" . "component" "export" "values" (merge (dict "replicas" 1) $export) "port" 9465
  "kafka" (mergeOverwrite (deepCopy .Values.kafka) $export.kafka)
  "command" $command "env" (list (dict "name" "ITEMFOLD_TABLES" "value" $export.tables)) "secrets" dict
) }}
{{- end }}
