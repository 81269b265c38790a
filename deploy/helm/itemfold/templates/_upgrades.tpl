{{/*
What an upgrade keeps or refuses, given `live`, the object as the cluster has it. A refusal comes while the chart renders,
so nothing has been changed yet. `helm template` sees no cluster, and so no live object.
*/}}

{{/* The operator's replicas under KEDA, or nothing to leave them out. Takes root and live. */}}
{{- define "itemfold.scaledReplicas" -}}
{{- if .live }}
{{- /* Kubernetes resets the count to 1 when Helm stops setting it, unless a server-side apply has lost it to the scaler. */}}
{{- $isHandedOver := false }}
{{- range .live.metadata.managedFields }}
{{- if and (eq .manager "helm") (eq .operation "Apply") }}
{{- $isHandedOver = not (hasKey (get .fieldsV1 "f:spec" | default dict) "f:replicas") }}
{{- end }}
{{- end }}
{{- if not $isHandedOver }}{{ int .live.spec.replicas }}{{ end }}
{{- else if .root.Release.IsUpgrade }}
{{- int .root.Values.operator.replicas }}
{{- end }}
{{- end }}

{{/* Takes live (a KafkaTopic), topic and partitions. */}}
{{- define "itemfold.checkTopic" -}}
{{- $spec := .live.spec }}
{{- $advice := "Install a second release with another kafka.prefix, and send new sessions there" }}
{{- if ne ($spec.topicName | default .topic) .topic }}
{{- fail (printf "kafka.prefix cannot be changed: Strimzi does not rename %s. %s" $spec.topicName $advice) }}
{{- end }}
{{- if ne (int ($spec.partitions | default .partitions)) .partitions }}
{{- fail (printf "topics.partitions cannot be changed from %d to %d: sessions cannot move between partitions. %s" (int $spec.partitions) .partitions $advice) }}
{{- end }}
{{- end }}

{{/* Takes live (a StatefulSet), component, storage and autoscaled. */}}
{{- define "itemfold.checkStateVolume" -}}
{{- $claim := (first .live.spec.volumeClaimTemplates).spec }}
{{- $size := $claim.resources.requests.storage }}
{{- $class := $claim.storageClassName | default "" }}
{{- $kubectl := print "kubectl --namespace " .live.metadata.namespace }}
{{- $delete := printf "%s delete statefulset %s --cascade=orphan" $kubectl .live.metadata.name }}
{{- $had := include "itemfold.bytes" $size | int64 }}
{{- $wanted := include "itemfold.bytes" .storage.size | int64 }}
{{- $again := "upgrade again" }}
{{- if .autoscaled }}{{ $again = printf "%s with --set operator.replicas=%d" $again (int .live.spec.replicas) }}{{ end }}
{{- $advice := printf "The volumes that exist stay as they are. To use it for new ones, run this and %s. The pods keep running.\n  %s" $again $delete }}
{{- if ne $class (.storage.className | default "") }}
{{- fail (printf "%s.storage.className was %q, and a StatefulSet cannot change it. %s" .component $class $advice) }}
{{- end }}
{{- if gt $wanted $had }}
{{- $labels := .live.spec.selector.matchLabels }}
{{- $selector := printf "app.kubernetes.io/name=itemfold,app.kubernetes.io/instance=%s,app.kubernetes.io/component=%s" (get $labels "app.kubernetes.io/instance") .component }}
{{- $patch := dict "spec" (dict "resources" (dict "requests" (dict "storage" .storage.size))) | toJson }}
{{- $grow := printf "%s get pvc --selector %s --output name | xargs %s patch --patch '%s'" $kubectl $selector $kubectl $patch }}
{{- $advice = printf "To grow the volumes, run these and %s. The pods keep running.\n  %s\n  %s" $again $grow $delete }}
{{- end }}
{{- if ne $wanted $had }}
{{- fail (printf "%s.storage.size was %s, and a StatefulSet cannot change it. %s" .component $size $advice) }}
{{- end }}
{{- end }}

{{/* Takes live (a PersistentVolumeClaim), accessMode and storage. */}}
{{- define "itemfold.checkArchiveVolume" -}}
{{- $claim := .live.spec }}
{{- $size := $claim.resources.requests.storage }}
{{- $class := $claim.storageClassName | default "" }}
{{- $advice := "Keep that, or copy the archive to a new place and name it in cache.archive.existingClaim or cache.archive.bucket" }}
{{- if not (has .accessMode $claim.accessModes) }}
{{- fail (printf "The archive's volume cannot become %s, which cache.replicas or cache.archive.accessMode asks for: it is %s. %s" .accessMode (first $claim.accessModes) $advice) }}
{{- end }}
{{- if ne (.storage.className | default $class) $class }}
{{- fail (printf "cache.archive.storage.className cannot be changed: it is %q. %s" $class $advice) }}
{{- end }}
{{- if lt (include "itemfold.bytes" .storage.size | int64) (include "itemfold.bytes" $size | int64) }}
{{- fail (printf "cache.archive.storage.size cannot shrink: it is %s. %s" $size $advice) }}
{{- end }}
{{- end }}

{{/* A quantity in bytes. Kubernetes stores 1.5Gi as 1536Mi, so sizes cannot be compared as text. */}}
{{- define "itemfold.bytes" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 }}
{{- $unit := regexFind "[A-Za-z]*$" . }}
{{- mulf (trimSuffix $unit .) (get $units $unit) | ceil | int64 }}
{{- end }}
