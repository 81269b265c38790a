{{/* Short enough for a StatefulSet, whose name may have 52 characters. */}}
{{- define "itemfold.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-itemfold") (contains "itemfold" .Release.Name) -}}
{{- if gt (len $name) 43 -}}
{{- $name = printf "%s-%s-itemfold" (trunc 25 .Release.Name) (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "itemfold.selector" -}}
app.kubernetes.io/name: itemfold
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "itemfold.labels" -}}
{{ include "itemfold.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
