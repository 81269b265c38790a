{{- $strimzi := .Values.topics.strimzi }}
{{- if $strimzi.enabled }}
{{- $size := dict "max.message.bytes" (add (int64 .Values.topics.maxRecordBytes) 1048576 | toString) }}
{{- $stream := merge dict $strimzi.config (dict "cleanup.policy" "delete") $size }}
{{- $state := merge (dict "cleanup.policy" "compact" "segment.bytes" "134217728" "segment.ms" "86400000" "delete.retention.ms" "86400000") $size }}
{{- range list "raw" "items" "identities" "activity" "results" "dead-letters" "state" }}
{{- $config := deepCopy (ternary $state $stream (eq . "state")) }}
{{- range $name, $value := get $strimzi.configByTopic . | default dict }}
{{- $_ := set $config $name $value }}
{{- if not $value }}{{ $_ := unset $config $name }}{{ end }}
{{- end }}
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: {{ include "itemfold.name" $ }}-{{ . }}
  namespace: {{ $strimzi.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- include "itemfold.labels" $ | nindent 4 }}
    strimzi.io/cluster: {{ required "topics.strimzi.cluster is required" $strimzi.cluster | quote }}
  annotations:
    helm.sh/resource-policy: keep # Deleting this resource deletes the topic's data.
spec:
  topicName: {{ printf "%s.%s" $.Values.kafka.prefix . | quote }}
  partitions: {{ int $.Values.topics.partitions }}
  replicas: {{ int $strimzi.replicas }}
  config: {{- toYaml $config | nindent 4 }}
{{- end }}
{{- end }}
