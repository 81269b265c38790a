{{- $operator := .Values.operator }}
{{- if gt (int $operator.replicas) (int .Values.topics.partitions) }}
{{- fail "operator.replicas is more than topics.partitions: the rest would have nothing to do" }}
{{- end }}
{{- $command := list "run" }}
{{- with $operator.idNamespace }}{{ $command = append $command (print "--namespace=" .) }}{{ end }}
{{- if not $operator.deltas }}{{ $command = append $command "--no-deltas" }}{{ end }}
{{- if $operator.cloudevents }}{{ $command = append $command "--cloudevents" }}{{ end }}
{{- if $operator.eraseWithLastThread }}{{ $command = append $command "--erase-with-last-thread" }}{{ end }}
{{- $env := list
  (dict "name" "ITEMFOLD_INSTANCE_ID" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.name")))
  (dict "name" "ITEMFOLD_SESSION_TIMEOUT_MS" "value" (int64 $operator.sessionTimeoutMs | toString))
  (dict "name" "ITEMFOLD_ERASED_RETENTION_DAYS" "value" (int64 ($operator.erasedRetentionDays | default 400) | toString))
  (dict "name" "ITEMFOLD_MAX_RECORD_BYTES" "value" (int64 .Values.topics.maxRecordBytes | toString))
}}
{{ include "itemfold.workload" (dict
  "root" . "component" "operator" "values" $operator "kafka" .Values.kafka "port" 9464
  "command" $command "env" $env "secrets" dict "autoscaled" .Values.keda.enabled
) }}
