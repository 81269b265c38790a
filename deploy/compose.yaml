# One of everything, for a single machine. docs/deployment.md says how to use it.
name: itemfold

x-environment: &environment
  ITEMFOLD_BOOTSTRAP_SERVERS: kafka:29092

x-itemfold: &itemfold
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *itemfold
  restart: unless-stopped
  stop_grace_period: 60s
  depends_on:
    topics: {condition: service_completed_successfully}
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import os, urllib.request as web; web.urlopen(f"http://127.0.0.1:{os.environ['ITEMFOLD_HTTP_PORT']}/healthz")
    interval: 10s
    timeout: 5s

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:29092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:29092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:29092", --list]
      interval: 10s
      timeout: 20s
      retries: 12

  topics:
    <<: *itemfold
    command: [topics, create, --partitions, "6"]
    environment: *environment
    depends_on:
      kafka: {condition: service_healthy}

  operator:
    <<: *service
    command: [run]
    ports: ["127.0.0.1:9464:9464"]
    volumes: ["operator:/var/lib/itemfold"]
    environment:
      <<: *environment
      ITEMFOLD_HTTP_PORT: "9464"
      ITEMFOLD_INSTANCE_ID: compose

  cache:
    <<: *service
    command: [cache]
    ports: ["127.0.0.1:8464:8464"]
    volumes: ["cache:/var/lib/itemfold", "archive:/var/lib/itemfold-archive"]
    environment:
      <<: *environment
      ITEMFOLD_HTTP_PORT: "8464"
      ITEMFOLD_ARCHIVE: /var/lib/itemfold-archive/archive
      ITEMFOLD_TOKEN: ${ITEMFOLD_TOKEN:?set it to a secret for the cache API, such as the output of openssl rand -hex 32}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../dashboards/prometheus/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.3.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./compose/grafana/datasources.yaml:/etc/grafana/provisioning/datasources/itemfold.yaml:ro
      - ./compose/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/itemfold.yaml:ro
      - ../dashboards/grafana:/etc/grafana/itemfold:ro
    environment:
      # Anyone on this machine may look. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/itemfold/echo-suppression.json

volumes:
  kafka:
  operator:
  cache:
  archive:
  prometheus:
