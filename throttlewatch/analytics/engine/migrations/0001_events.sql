-- In each event table, `by_source` lets the writer find what a source has already stored without reading the table.
-- `write_by` is the deadline of the row's insert: `in_time` refuses a writer that stalled after that look-up.
-- Replaced parts are removed within seconds, because `forget` waits for that.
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
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1)),
    write_by DateTime64(6, 'UTC') MATERIALIZED now64(6) + INTERVAL 1 DAY CODEC(Delta, ZSTD(1)),
    CONSTRAINT in_time CHECK nowInBlock() <= write_by,
    PROJECTION by_source (SELECT source, toStartOfHour(ts), min(seq), max(seq), min(ts), max(ts) GROUP BY source, toStartOfHour(ts))
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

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
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1)),
    write_by DateTime64(6, 'UTC') MATERIALIZED now64(6) + INTERVAL 1 DAY CODEC(Delta, ZSTD(1)),
    CONSTRAINT in_time CHECK nowInBlock() <= write_by,
    PROJECTION by_source (SELECT source, toStartOfHour(ts), min(seq), max(seq), min(ts), max(ts) GROUP BY source, toStartOfHour(ts))
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 400 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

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
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1)),
    write_by DateTime64(6, 'UTC') MATERIALIZED now64(6) + INTERVAL 1 DAY CODEC(Delta, ZSTD(1)),
    CONSTRAINT in_time CHECK nowInBlock() <= write_by,
    PROJECTION by_source (SELECT source, toStartOfHour(ts), min(seq), max(seq), min(ts), max(ts) GROUP BY source, toStartOfHour(ts))
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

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
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1)),
    write_by DateTime64(6, 'UTC') MATERIALIZED now64(6) + INTERVAL 1 DAY CODEC(Delta, ZSTD(1)),
    CONSTRAINT in_time CHECK nowInBlock() <= write_by,
    PROJECTION by_source (SELECT source, toStartOfHour(ts), min(seq), max(seq), min(ts), max(ts) GROUP BY source, toStartOfHour(ts))
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

CREATE VIEW IF NOT EXISTS traffic AS SELECT * FROM snapshots WHERE policy = '*';

CREATE TABLE IF NOT EXISTS dead_letters
(
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3),
    place String COMMENT 'Where the line came from: a file and line, a Kafka offset or an HTTP peer',
    reason String,
    line String CODEC(ZSTD(1)),
    digest Int64 MATERIALIZED 0 COMMENT 'Of the place and the line, so that a line sent again is kept once',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3)
)
ENGINE = MergeTree
ORDER BY digest
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

CREATE TABLE IF NOT EXISTS pipeline_health
(
    ts DateTime64(3, 'UTC'),
    kind LowCardinality(String) COMMENT 'lag, gap, duplicates, repair or checked',
    place String COMMENT 'A Kafka partition or a table',
    count UInt64,
    seconds Float64
)
ENGINE = MergeTree
ORDER BY (kind, ts)
TTL toDateTime(ts) + toIntervalDay(if(kind = 'lag', 2, 400));
