image:
  repository: itemfold # Build deploy/Dockerfile and push it to a registry of your own.
  tag: "" # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

logLevel: info

# For a cloud identity that an OAUTHBEARER hook uses. itemfold never calls the Kubernetes API.
serviceAccountName: ""

# Every secret is a key of a Secret that you create. One with no name is not used.
kafka:
  bootstrapServers: "" # Required: HOST:PORT, comma-separated.
  prefix: itemfold
  securityProtocol: PLAINTEXT
  tls:
    ca: {name: "", key: ca.crt}
    certificate: {name: "", key: tls.crt}
    key: {name: "", key: tls.key}
    keyPassword: {name: "", key: password}
  sasl:
    mechanism: SCRAM-SHA-512
    username: ""
    password: {name: "", key: password}
    oauthTokenHook: "" # MODULE:FUNCTION, in an image built on top of itemfold's.
    extensions: {} # Sent with that token, such as logicalCluster: lkc-abc123.

topics:
  partitions: 12 # What the topics have, or will have. It cannot be changed later.
  maxRecordBytes: 33554432
  strimzi:
    enabled: false # Otherwise, run `itemfold topics create`.
    cluster: ""
    namespace: "" # The one that the Topic Operator watches. By default, the release's.
    replicas: 3
    config: {} # Such as retention.ms: "2592000000". The state topic takes only min.insync.replicas and max.message.bytes.
    configByTopic: {} # Laid over that, such as raw: {retention.ms: "604800000"}. An empty value leaves a setting out.

operator:
  replicas: 2
  idNamespace: "" # --namespace, from which public ids derive. It cannot be changed later.
  deltas: true
  cloudevents: false
  eraseWithLastThread: false
  erasedRetentionDays: 400
  # A pod that is back within this time keeps its partitions. Those of a dead pod wait this long.
  sessionTimeoutMs: 45000
  extraArgs: []
  extraEnv: []
  storage: {size: 20Gi, className: ""}
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

cache:
  enabled: false
  replicas: 1 # Each serves every session.
  token: {name: "", key: token} # Required.
  signingKey: {name: "", key: key} # For tokens that are limited to a tenant.
  previousSigningKey: {name: "", key: key} # During a rotation: its tokens still count.
  allowOrigins: []
  activity: true # For live feeds and fuller transcripts. A cache whose user may not read that topic does without.
  blobs: "" # s3://BUCKET/PREFIX, as the taps have it. Give the AWS_* variables in extraEnv.
  archive: # Where conversations are kept. All replicas share it.
    bucket: "" # s3://BUCKET/PREFIX, with the AWS_* variables in extraEnv. Otherwise, a volume.
    existingClaim: "" # By default, the chart makes one, which outlives the release.
    storage: {size: 100Gi, className: ""}
    accessMode: "" # By default ReadWriteOnce, or ReadWriteMany for several replicas. It cannot be changed later.
    keepDays: 0 # Remove conversations that have been silent for so long. 0 keeps them all.
  kafka: {} # Laid over `kafka`, to give the cache a user of its own.
  extraArgs: []
  extraEnv: []
  storage: {size: 50Gi, className: ""}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

export:
  enabled: false
  tables: /var/lib/itemfold/tables # On its own volume. Or s3://BUCKET/PREFIX, with the AWS_* variables in extraEnv.
  text: false
  keepLabels: [] # Those that stay on an erased session's usage.
  kafka: {} # Laid over `kafka`, to give the export a user of its own.
  extraArgs: []
  extraEnv: []
  storage: {size: 50Gi, className: ""}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

traces:
  url: "" # An OTLP/HTTP receiver. Put OTEL_EXPORTER_OTLP_HEADERS in extraEnv.
  text: false
  kafka: {} # Laid over `kafka`. Its user needs the export's ACLs.
  extraArgs: []
  extraEnv: []
  storage: {size: 10Gi, className: ""}
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

prometheusRule:
  enabled: false # The rules cover every release that a Prometheus scrapes: enable them in one.
  labels: {}

keda:
  enabled: false # Scales on the operator's lag metric, so it needs serviceMonitor.
  prometheusAddress: ""
  authenticationRef: "" # A TriggerAuthentication with a bearer token, if Prometheus needs one.
  minReplicas: 1
  maxReplicas: 4 # At most topics.partitions.
  lagPerReplica: 50000
