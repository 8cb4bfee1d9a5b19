-- `country`, `asn` and `as_name` are looked up by the writer, and stay empty without the setting `geoip`.
ALTER TABLE rejections
    ADD COLUMN IF NOT EXISTS trace_id String CODEC(ZSTD(1)) AFTER `limit`,
    ADD COLUMN IF NOT EXISTS labels Map(LowCardinality(String), String) CODEC(ZSTD(1)) AFTER trace_id,
    ADD COLUMN IF NOT EXISTS country LowCardinality(String) AFTER labels,
    ADD COLUMN IF NOT EXISTS asn UInt32 CODEC(ZSTD(1)) AFTER country,
    ADD COLUMN IF NOT EXISTS as_name LowCardinality(String) AFTER asn;

ALTER TABLE heartbeats ADD COLUMN IF NOT EXISTS dropped_attempts UInt64 AFTER dropped_snapshots;

CREATE TABLE IF NOT EXISTS attempts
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
    target String CODEC(ZSTD(1)),
    refunded Bool,
    user String CODEC(ZSTD(1)),
    forwarded_for String CODEC(ZSTD(1)),
    user_agent String CODEC(ZSTD(1)),
    request_id String CODEC(ZSTD(1)),
    trace_id String CODEC(ZSTD(1)),
    labels Map(LowCardinality(String), String) CODEC(ZSTD(1)),
    country LowCardinality(String),
    asn UInt32 CODEC(ZSTD(1)),
    as_name LowCardinality(String),
    pair_hash UInt64 MATERIALIZED sipHash64(ip, target) COMMENT 'Of the address and the account, for rules to search by',
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3) DEFAULT 'live',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1)),
    write_by DateTime64(6, 'UTC') MATERIALIZED now64(6) + INTERVAL 1 DAY CODEC(Delta, ZSTD(1)),
    CONSTRAINT in_time CHECK nowInBlock() <= write_by,
    INDEX stored stored_at TYPE minmax GRANULARITY 4,
    PROJECTION by_source (SELECT source, toStartOfHour(ts), min(seq), max(seq), min(ts), max(ts) GROUP BY source, toStartOfHour(ts)),
    PROJECTION by_hour (SELECT toStartOfHour(ts), service, policy, refunded, origin, count() GROUP BY toStartOfHour(ts), service, policy, refunded, origin)
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;
