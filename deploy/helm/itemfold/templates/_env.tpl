{{/*
A container's variables, as a JSON array. Of two with one name only the later is kept, so extraEnv overrides the chart.
Takes what itemfold.workload does, files (the variables whose secrets are mounted) and live (the StatefulSet, if it exists).
*/}}
{{- define "itemfold.env" -}}
{{- $sasl := .kafka.sasl }}
{{- $all := list
  (dict "name" "ITEMFOLD_HTTP_PORT" "value" (toString .port))
  (dict "name" "ITEMFOLD_LOG_LEVEL" "value" .root.Values.logLevel)
  (dict "name" "ITEMFOLD_BOOTSTRAP_SERVERS" "value" (required "kafka.bootstrapServers is required" .kafka.bootstrapServers))
  (dict "name" "ITEMFOLD_PREFIX" "value" .kafka.prefix)
  (dict "name" "ITEMFOLD_SECURITY_PROTOCOL" "value" .kafka.securityProtocol)
}}
{{- if hasPrefix "SASL" .kafka.securityProtocol }}
{{- $all = append $all (dict "name" "ITEMFOLD_SASL_MECHANISM" "value" $sasl.mechanism) }}
{{- end }}
{{- with $sasl.username }}{{ $all = append $all (dict "name" "ITEMFOLD_SASL_USERNAME" "value" .) }}{{ end }}
{{- with $sasl.oauthTokenHook }}{{ $all = append $all (dict "name" "ITEMFOLD_OAUTH_TOKEN_HOOK" "value" .) }}{{ end }}
{{- range .files }}
{{- $all = append $all (dict "name" (print "ITEMFOLD_" .) "value" (print "/etc/itemfold/" (lower .))) }}
{{- end }}
{{- range .values.extraEnv }}
{{- if eq .name "ITEMFOLD_HTTP_PORT" }}
{{- fail (printf "Remove ITEMFOLD_HTTP_PORT from %s.extraEnv: the probes and the Service use port %d" $.component $.port) }}
{{- end }}
{{- end }}
{{- /* A repeat that the cluster already has must stay: the patch that removes one of the two removes both. */}}
{{- $repeated := dict }}
{{- with .live }}
{{- range (first .spec.template.spec.containers).env }}{{ $_ := set $repeated .name (hasKey $repeated .name) }}{{ end }}
{{- end }}
{{- $kept := list }}
{{- $seen := dict }}
{{- range concat $all .env .values.extraEnv | reverse }}
{{- if or (not (hasKey $seen .name)) (get $repeated .name) }}{{ $kept = prepend $kept . }}{{ end }}
{{- $_ := set $seen .name true }}
{{- end }}
{{- toJson $kept }}
{{- end }}
