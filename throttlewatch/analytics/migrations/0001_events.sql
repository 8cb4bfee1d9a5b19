CREATE TABLE IF NOT EXISTS rejections
(
    source LowCardinality(String),
    seq UInt64 CODEC(Delta, ZSTD(1)),
    ts DateTime64(3, 'UTC') CODEC(Delta, ZSTD(1)),
    service LowCardinality(String),
    policy LowCardinality(String),
    enforced Bool,
    endpoint LowCardinality(String),
    method LowCardinality(String),
    path String CODEC(ZSTD(1)),
    client String CODEC(ZSTD(1)),
    client_kind LowCardinality(String),
    ip String CODEC(ZSTD(1)),
    key String CODEC(ZSTD(1)),
    key_kind LowCardinality(String),
    status UInt16,
    retry_after Nullable(Float64) CODEC(ZSTD(1)),
    user String CODEC(ZSTD(1)),
    target String CODEC(ZSTD(1)),
    forwarded_for String CODEC(ZSTD(1)),
    user_agent String CODEC(ZSTD(1)),
    request_id String CODEC(ZSTD(1)),
    algorithm LowCardinality(String),
    `limit` Nullable(UInt64) CODEC(ZSTD(1)),
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3) DEFAULT 'live',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1))
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS snapshots
(
    source LowCardinality(String),
    seq UInt64 CODEC(Delta, ZSTD(1)),
    ts DateTime64(3, 'UTC') CODEC(Delta, ZSTD(1)),
    service LowCardinality(String),
    seconds UInt32,
    policy LowCardinality(String),
    endpoint LowCardinality(String),
    requests Nullable(UInt64),
    rejected UInt64,
    would_reject UInt64,
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3) DEFAULT 'live',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1))
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 400 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS heartbeats
(
    source LowCardinality(String),
    seq UInt64 CODEC(Delta, ZSTD(1)),
    ts DateTime64(3, 'UTC') CODEC(Delta, ZSTD(1)),
    service LowCardinality(String),
    complete_until DateTime64(3, 'UTC'),
    seconds UInt32 DEFAULT 10,
    final Bool,
    host LowCardinality(String),
    pid UInt64,
    store LowCardinality(String),
    degraded Bool,
    dropped_rejections UInt64,
    dropped_snapshots UInt64,
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3) DEFAULT 'live',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1))
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS demand
(
    source LowCardinality(String),
    seq UInt64 CODEC(Delta, ZSTD(1)),
    ts DateTime64(3, 'UTC') CODEC(Delta, ZSTD(1)),
    service LowCardinality(String),
    seconds UInt32,
    policy LowCardinality(String),
    algorithm LowCardinality(String),
    `limit` UInt64,
    period Float64,
    burst UInt64,
    key_kind LowCardinality(String),
    enforced Bool,
    requests UInt64,
    keys Array(String) CODEC(ZSTD(1)),
    peaks Array(UInt64) CODEC(ZSTD(1)),
    asked Array(UInt64) CODEC(ZSTD(1)),
    cutoff UInt64,
    sample_bits UInt8,
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3) DEFAULT 'live',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1))
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE VIEW IF NOT EXISTS traffic AS SELECT * FROM snapshots WHERE policy = '*';

CREATE TABLE IF NOT EXISTS dead_letters
(
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3),
    place String COMMENT 'Where the line came from: a file and line, a Kafka offset or an HTTP peer',
    reason String,
    line String,
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3)
)
ENGINE = MergeTree
ORDER BY stored_at
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
