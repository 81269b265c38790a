{{- $cache := .Values.cache }}
{{- if $cache.enabled }}
{{- $_ := required "cache.token.name is required: the cache serves conversations" $cache.token.name }}
{{- $command := list "cache" }}
{{- if not $cache.activity }}{{ $command = append $command "--no-activity" }}{{ end }}
{{- range $cache.allowOrigins }}{{ $command = append $command (print "--allow-origin=" .) }}{{ end }}
{{- with $cache.blobs }}{{ $command = append $command (print "--blobs=" .) }}{{ end }}
{{- $archive := $cache.archive }}
{{- with $archive.keepDays }}{{ $command = append $command (print "--keep-days=" .) }}{{ end }}
{{- $ownClaim := printf "%s-cache-archive" (include "itemfold.name" .) }}
{{- $claim := ternary "" ($archive.existingClaim | default $ownClaim) (not (empty $archive.bucket)) }}
{{- $location := dict "name" "ITEMFOLD_ARCHIVE" "value" ($archive.bucket | default "/var/lib/itemfold-archive/archive") }}
{{ include "itemfold.workload" (dict
  "root" . "component" "cache" "values" $cache "kafka" (mergeOverwrite (deepCopy .Values.kafka) $cache.kafka) "port" 8464
  "command" $command "env" (list $location) "archiveClaim" $claim
  "secrets" (dict "TOKEN_FILE" $cache.token "SIGNING_KEY_FILE" $cache.signingKey "PREVIOUS_SIGNING_KEY_FILE" $cache.previousSigningKey)
) }}
{{- if eq $claim $ownClaim }}
{{- $accessMode := $archive.accessMode | default (ternary "ReadWriteMany" "ReadWriteOnce" (gt (int $cache.replicas) 1)) }}
{{- with lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim }}
{{- /* A shared volume also serves one replica. */}}
{{- if and (not $archive.accessMode) (has "ReadWriteMany" .spec.accessModes) }}{{ $accessMode = "ReadWriteMany" }}{{ end }}
{{- include "itemfold.checkArchiveVolume" (dict "live" . "accessMode" $accessMode "storage" $archive.storage) }}
{{- end }}
---
# All replicas share it, and it stays when the release is uninstalled.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claim }}
  labels: {{- include "itemfold.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $accessMode }}]
  {{- with $archive.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote $archive.storage.size }}
{{- end }}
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
