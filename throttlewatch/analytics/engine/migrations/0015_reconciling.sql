-- Events that wait to be compared with another reporter's. A later row with `is_held` false says that one is settled.
-- Merges are forced, so that a settled event's text is gone within a minute or two.
CREATE TABLE IF NOT EXISTS held_events
(
    kind LowCardinality(String) COMMENT 'The table that it is for',
    ts DateTime64(3, 'UTC'),
    source LowCardinality(String),
    seq UInt64,
    is_held Bool,
    mark String COMMENT 'What events that may overlap it have in common',
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3),
    held_at Float64,
    event String COMMENT 'JSON',
    stored_at DateTime64(6, 'UTC') MATERIALIZED now64(6)
)
ENGINE = ReplacingMergeTree(stored_at)
ORDER BY (kind, ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 2 MINUTE WHERE NOT is_held
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    min_age_to_force_merge_seconds = 30,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

-- Refusals in logs and traces that are not in `rejections`, because their partners are.
CREATE TABLE IF NOT EXISTS matched_refusals
(
    ts DateTime64(3, 'UTC') CODEC(Delta, ZSTD(1)),
    source LowCardinality(String),
    seq UInt64 CODEC(Delta, ZSTD(1)),
    service LowCardinality(String),
    policy LowCardinality(String),
    endpoint LowCardinality(String),
    partner_source LowCardinality(String),
    partner_seq UInt64 CODEC(Delta, ZSTD(1)),
    partner_service LowCardinality(String),
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1)),
    PROJECTION by_hour (SELECT toStartOfHour(ts), service, partner_service, count() GROUP BY toStartOfHour(ts), service, partner_service)
)
ENGINE = MergeTree
ORDER BY ts
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- What a log or a trace counted beyond `requests` and `rejected`, and another reporter's snapshots count in its place.
ALTER TABLE snapshots
    ADD COLUMN IF NOT EXISTS requests_elsewhere UInt64 MATERIALIZED 0,
    ADD COLUMN IF NOT EXISTS rejected_elsewhere UInt64 MATERIALIZED 0;
