{{- $cache := .Values.cache }}
{{- if $cache.enabled }}
{{- $_ := required "cache.token.name is required: the cache serves conversations" $cache.token.name }}
{{- $command := list "cache" }}
{{- if not $cache.activity }}{{ $command = append $command "--no-activity" }}{{ end }}
{{- range $cache.allowOrigins }}{{ $command = append $command (print "--allow-origin=" .) }}{{ end }}
{{- with $cache.blobs }}{{ $command = append $command (print "--blobs=" .) }}{{ end }}
{{ include "itemfold.workload" (dict
  "root" . "component" "cache" "values" $cache "kafka" (mergeOverwrite (deepCopy .Values.kafka) $cache.kafka) "port" 8464
  "command" $command "env" list
  "secrets" (dict "TOKEN_FILE" $cache.token "SIGNING_KEY_FILE" $cache.signingKey "PREVIOUS_SIGNING_KEY_FILE" $cache.previousSigningKey)
) }}
---
# For clients: only caches that have caught up.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "itemfold.name" . }}-cache
  labels: {{- include "itemfold.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "itemfold.selector" . | nindent 4 }}
    app.kubernetes.io/component: cache
  ports:
    - {name: http, port: 8464, targetPort: http}
{{- end }}
