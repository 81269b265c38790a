{{- $strimzi := .Values.topics.strimzi }}
{{- if $strimzi.enabled }}
{{- $size := dict "max.message.bytes" (add (int64 .Values.topics.maxRecordBytes) 1048576 | toString) }}
{{- $stream := merge (dict "cleanup.policy" "delete") $size }}
{{- $state := merge (dict "cleanup.policy" "compact" "segment.bytes" "134217728" "segment.ms" "86400000" "delete.retention.ms" "86400000") $size }}
{{- $namespace := $strimzi.namespace | default .Release.Namespace }}
{{- $partitions := int .Values.topics.partitions }}
{{- range list "raw" "items" "identities" "activity" "results" "dead-letters" "state" }}
{{- $config := deepCopy (ternary $state $stream (eq . "state")) }}
{{- $shared := $strimzi.config | default dict }}
{{- if eq . "state" }}{{ $shared = pick $shared "max.message.bytes" "min.insync.replicas" }}{{ end }}
{{- range list $shared (get $strimzi.configByTopic . | default dict) }}
{{- range $setting, $value := . }}
{{- $_ := set $config $setting $value }}
{{- if not $value }}{{ $_ := unset $config $setting }}{{ end }}
{{- end }}
{{- end }}
{{- $name := printf "%s-%s" (include "itemfold.name" $) . }}
{{- $topic := printf "%s.%s" $.Values.kafka.prefix . }}
{{- with and ($.Capabilities.APIVersions.Has "kafka.strimzi.io/v1") (lookup "kafka.strimzi.io/v1" "KafkaTopic" $namespace $name) }}
{{- include "itemfold.checkTopic" (dict "live" . "topic" $topic "partitions" $partitions) }}
{{- end }}
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "itemfold.labels" $ | nindent 4 }}
    strimzi.io/cluster: {{ required "topics.strimzi.cluster is required" $strimzi.cluster | quote }}
  annotations:
    helm.sh/resource-policy: keep # Deleting this resource deletes the topic's data.
spec:
  topicName: {{ quote $topic }}
  partitions: {{ $partitions }}
  replicas: {{ int $strimzi.replicas }}
  config: {{- toYaml $config | nindent 4 }}
{{- end }}
{{- end }}
