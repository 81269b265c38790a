{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "itemfold.name" . }}
  labels: {{- merge (include "itemfold.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  jobLabel: itemfold/job
  selector:
    matchLabels: {{- include "itemfold.selector" . | nindent 6 }}
    # Not the cache's second Service, which would have its pods scraped twice.
    matchExpressions:
      - {key: itemfold/job, operator: Exists}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "itemfold.name" . }}
  labels: {{- merge (include "itemfold.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
