{{/*
What the operator, the cache and the export all are: a StatefulSet, its Service and its disruption budget.
Takes root, component, values, kafka, command, port, env (a list), secrets (variable: reference) and perhaps
archiveClaim and autoscaled.
*/}}
{{- define "itemfold.workload" -}}
{{- $root := .root }}
{{- $name := printf "%s-%s" (include "itemfold.name" $root) .component }}
{{- $component := printf "\napp.kubernetes.io/component: %s" .component }}
{{- $selector := print (include "itemfold.selector" $root) $component }}
{{- $labels := print (include "itemfold.labels" $root) $component }}
{{- $wanted := dict "SSL_CA_FILE" .kafka.tls.ca "SSL_CERT_FILE" .kafka.tls.certificate "SSL_KEY_FILE" .kafka.tls.key }}
{{- $wanted = merge $wanted (dict "SSL_KEY_PASSWORD_FILE" .kafka.tls.keyPassword "SASL_PASSWORD_FILE" .kafka.sasl.password) .secrets }}
{{- $command := .command }}
{{- range $key, $value := .kafka.sasl.extensions }}
{{- $command = append $command (printf "--sasl-extension=%s=%s" $key $value) }}
{{- end }}
{{- $secrets := dict }}
{{- range $variable, $secret := $wanted }}
{{- if $secret.name }}{{ $_ := set $secrets $variable $secret }}{{ end }}
{{- end }}
{{- $live := lookup "apps/v1" "StatefulSet" $root.Release.Namespace $name }}
{{- with $live }}
{{- include "itemfold.checkStateVolume" (dict "live" . "component" $.component "storage" $.values.storage "autoscaled" $.autoscaled) }}
{{- end }}
{{- $replicas := .values.replicas | int | toString }}
{{- if .autoscaled }}{{ $replicas = include "itemfold.scaledReplicas" (dict "root" $root "live" $live) }}{{ end -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- with $replicas }}
  replicas: {{ . }}
  {{- end }}
  serviceName: {{ $name }}-pods
  # In order, a pod that is restoring, and so not ready, would keep the next from starting.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- toYaml .values.podAnnotations | nindent 8 }}
    spec:
      # A Service named itemfold-http would otherwise set ITEMFOLD_HTTP_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- with $root.Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with $root.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {{- toYaml .values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .values.tolerations | nindent 8 }}
      affinity: {{- toYaml .values.affinity | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: {{ .component }}
          image: {{ printf "%s:%s" $root.Values.image.repository ($root.Values.image.tag | default $root.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $root.Values.image.pullPolicy }}
          args: {{ concat $command .values.extraArgs | toJson }}
          env:
            {{- range include "itemfold.env" (merge (dict "files" (keys $secrets | sortAlpha) "live" $live) .) | fromJsonArray }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .port }}}
          # /healthz answers throughout a restore, however long. Only /readyz waits for it.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/itemfold}
            - {name: tmp, mountPath: /tmp}
            {{- if $secrets }}
            - {name: secrets, mountPath: /etc/itemfold, readOnly: true}
            {{- end }}
            {{- if .archiveClaim }}
            - {name: archive, mountPath: /var/lib/itemfold-archive}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $secrets }}
        - name: secrets
          projected:
            defaultMode: 288 # 0440
            sources:
              {{- range $variable, $secret := $secrets }}
              - secret:
                  name: {{ quote $secret.name }}
                  items: [{key: {{ quote $secret.key }}, path: {{ lower $variable }}}]
              {{- end }}
        {{- end }}
        {{- with .archiveClaim }}
        - {name: archive, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .values.storage.size }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pods
  labels:
    {{- $labels | nindent 4 }}
    itemfold/job: {{ $name }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # A restore is when the metrics matter most.
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: {{ .port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
