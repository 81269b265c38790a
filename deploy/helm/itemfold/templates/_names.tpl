{{/*
The start of every name. A StatefulSet's name may have 52 characters, and a Service's starts with a letter and has no dot.
A release name that has to be changed for that gets a hash, which keeps it apart from others.
*/}}
{{- define "itemfold.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-itemfold") (contains "itemfold" .Release.Name) -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,42}$" $name) -}}
{{- $start := regexReplaceAll "^[0-9]" (replace "." "-" .Release.Name) "r${0}" -}}
{{- $name = printf "%s-%s-itemfold" (trunc 25 $start) (sha256sum .Release.Name | trunc 8) -}}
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
