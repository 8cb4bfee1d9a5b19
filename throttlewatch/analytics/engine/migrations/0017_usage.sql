-- A row for each key of each usage event. Its `seq` is the event's times 1024, plus the key's place.
CREATE TABLE IF NOT EXISTS usage_entries
(
    source LowCardinality(String),
    seq UInt64 CODEC(Delta, ZSTD(1)),
    ts DateTime64(3, 'UTC') CODEC(Delta, ZSTD(1)),
    service LowCardinality(String),
    policy LowCardinality(String),
    `limit` UInt64 CODEC(ZSTD(1)) COMMENT '0 for unlimited',
    period Float64 CODEC(ZSTD(1)),
    plan LowCardinality(String),
    unit LowCardinality(String),
    key_kind LowCardinality(String),
    key String CODEC(ZSTD(1)),
    used Int64 CODEC(ZSTD(1)),
    refused UInt64 CODEC(ZSTD(1)),
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3) DEFAULT 'live',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1)),
    write_by DateTime64(6, 'UTC') MATERIALIZED now64(6) + INTERVAL 1 DAY CODEC(Delta, ZSTD(1)),
    CONSTRAINT in_time CHECK nowInBlock() <= write_by,
    PROJECTION by_source (SELECT source, toStartOfHour(ts), min(seq), max(seq), min(ts), max(ts) GROUP BY source, toStartOfHour(ts)),
    PROJECTION by_day
    (
        SELECT toDate(ts), service, policy, key, plan, `limit`, period, unit, key_kind, origin, sum(used), sum(refused),
            argMax(`limit`, ts), argMax(period, ts), min(ts), max(ts)
        GROUP BY toDate(ts), service, policy, key, plan, `limit`, period, unit, key_kind, origin
    )
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    min_bytes_for_wide_part = 67108864,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

CREATE VIEW IF NOT EXISTS usage AS
SELECT toDate(ts) AS day, service, policy, key, plan, sum(used) AS used, sum(refused) AS refused,
    nullIf(argMax(`limit`, ts), 0) AS `limit`, argMax(period, ts) AS period, unit, key_kind, max(ts) AS last_seen
FROM usage_entries GROUP BY day, service, policy, key, plan, unit, key_kind;

ALTER TABLE demand ADD COLUMN IF NOT EXISTS plan LowCardinality(String) AFTER sample_bits;
