{{- $keda := .Values.keda }}
{{- if $keda.enabled }}
{{- if not .Values.serviceMonitor.enabled }}{{ fail "keda needs serviceMonitor.enabled: it scales on the operator's lag metric" }}{{ end }}
{{- if gt (int $keda.maxReplicas) (int .Values.topics.partitions) }}{{ fail "keda.maxReplicas is more than topics.partitions" }}{{ end }}
{{- if gt (int $keda.minReplicas) (int $keda.maxReplicas) }}{{ fail "keda.minReplicas is more than keda.maxReplicas" }}{{ end }}
{{- $name := printf "%s-operator" (include "itemfold.name" .) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "itemfold.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}}
  minReplicaCount: {{ int $keda.minReplicas }}
  maxReplicaCount: {{ int $keda.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      # Each change moves partitions, and lag rises while they restore. A quick scaler would chase that.
      behavior:
        scaleUp: {stabilizationWindowSeconds: 300}
        scaleDown: {stabilizationWindowSeconds: 1800}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "keda.prometheusAddress is required" $keda.prometheusAddress | quote }}
        query: sum(itemfold_lag_records{namespace="{{ .Release.Namespace }}", job="{{ $name }}"})
        threshold: {{ int64 $keda.lagPerReplica | quote }}
        ignoreNullValues: "false" # No data is not no lag.
      {{- with $keda.authenticationRef }}
        authModes: bearer
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
{{- end }}
