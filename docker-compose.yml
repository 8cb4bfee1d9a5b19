# `make .env` writes the secrets and empty files in config/; `docker compose up` starts everything.
name: throttlewatch

x-throttlewatch: &throttlewatch
  build: .
  restart: unless-stopped
  init: true
  stop_grace_period: 60s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8429/healthz')"]
    interval: 10s
    start_period: 30s

x-settings: &settings
  THROTTLEWATCH_KAFKA: kafka://kafka:9092/throttlewatch.events
  THROTTLEWATCH_CLICKHOUSE: http://throttlewatch:${CLICKHOUSE_PASSWORD:?run make .env}@clickhouse:8123/throttlewatch
  THROTTLEWATCH_INGEST_TOKEN: ${THROTTLEWATCH_INGEST_TOKEN:?run make .env}
  THROTTLEWATCH_VIEWER_TOKEN: ${THROTTLEWATCH_VIEWER_TOKEN:?run make .env}
  THROTTLEWATCH_ADMIN_TOKEN: ${THROTTLEWATCH_ADMIN_TOKEN:?run make .env}
  THROTTLEWATCH_STATE: postgresql://throttlewatch:${POSTGRES_PASSWORD:?run make .env}@postgres/throttlewatch

x-part: &part
  <<: *throttlewatch
  env_file: [{path: .env, required: false}]  # Any other THROTTLEWATCH_ variable there is a setting too.
  environment: *settings
  working_dir: /config
  depends_on:
    kafka: {condition: service_healthy}
    clickhouse: {condition: service_healthy}
    postgres: {condition: service_healthy}

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: [kafka:/var/lib/kafka/data]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "localhost:9092"]
      interval: 15s
      timeout: 15s
      start_period: 60s

  clickhouse:
    image: clickhouse/clickhouse-server:26.11
    restart: unless-stopped
    environment:
      CLICKHOUSE_DB: throttlewatch
      CLICKHOUSE_USER: throttlewatch
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?run make .env}
      CLICKHOUSE_DEFAULT_ACCESS_MANAGEMENT: 1
    ports: ["127.0.0.1:8123:8123"]
    volumes: [clickhouse:/var/lib/clickhouse]
    ulimits: {nofile: 262144}
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://clickhouse:8123/ping"]
      interval: 10s
      start_period: 30s

  postgres:
    image: postgres:17.6-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: throttlewatch
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, throttlewatch]
      interval: 10s

  redis:
    image: redis:8.2.2-alpine
    restart: unless-stopped
    command: [redis-server, --requirepass, "${REDIS_PASSWORD:?run make .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env}
    volumes: [redis:/data]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep PONG]
      interval: 10s

  ingest:
    <<: *part
    command: [serve, --only, ingest, --host, 0.0.0.0, --port, "8429"]
    ports: ["127.0.0.1:8430:8429"]
    volumes: [ingest:/data, ./config:/config:ro]

  alerts:
    <<: *part
    command: [serve, --only, alerts, --host, 0.0.0.0, --port, "8429"]
    volumes: [alerts:/data, ./config:/config:ro]

  dashboard:
    <<: *part
    command: [serve, --only, dashboard, --host, 0.0.0.0, --port, "8429"]
    ports: ["127.0.0.1:8429:8429"]
    volumes: [dashboard:/data, ./config:/config:ro]

  shop:
    <<: *throttlewatch
    command: [demo, --app-only, --port, "8429"]
    environment: &limiter
      THROTTLEWATCH_LIMITS__EVENTS: kafka://kafka:9092/throttlewatch.events
      THROTTLEWATCH_LIMITS__OVERRIDES: http://dashboard:8429
      THROTTLEWATCH_INGEST_TOKEN: ${THROTTLEWATCH_INGEST_TOKEN:?run make .env}
      THROTTLEWATCH_LIMITS__STORE: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379
    volumes: [shop:/data]
    depends_on:
      ingest: {condition: service_healthy}
      redis: {condition: service_healthy}

  gate:
    <<: *throttlewatch
    command: [gate, limits.yaml, --host, 0.0.0.0, --port, "8429"]
    environment:
      <<: *limiter
      THROTTLEWATCH_GATE_TOKEN: ${THROTTLEWATCH_GATE_TOKEN:-}
    working_dir: /config
    ports: ["127.0.0.1:8431:8429"]
    volumes: [gate:/data, ./config:/config:ro]
    depends_on:
      ingest: {condition: service_healthy}
      redis: {condition: service_healthy}

volumes:
  kafka:
  clickhouse:
  postgres:
  redis:
  ingest:
  alerts:
  dashboard:
  shop:
  gate:
