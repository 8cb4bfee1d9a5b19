CREATE TABLE IF NOT EXISTS policy_reports
(
    source String,
    seq UInt64,
    ts DateTime64(3, 'UTC'),
    service LowCardinality(String),
    since DateTime64(3, 'UTC'),
    release LowCardinality(String),
    profile LowCardinality(String),
    config String CODEC(ZSTD(1)),
    final Bool,
    version UInt64 MATERIALIZED cityHash64(release, profile, config),
    origin Enum8('live' = 1, 'import' = 2, 'replay' = 3) DEFAULT 'live',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3),
    write_by DateTime64(6, 'UTC') MATERIALIZED now64(6) + INTERVAL 1 DAY,
    CONSTRAINT in_time CHECK nowInBlock() <= write_by
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(ts)
ORDER BY (service, ts, source, seq)
TTL toDateTime(stored_at) + INTERVAL 400 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

-- Marks, and the changes that follow from the reports. Writers that find the same change write the same key.
CREATE TABLE IF NOT EXISTS change_entries
(
    ts DateTime64(3, 'UTC'),
    service LowCardinality(String),
    kind LowCardinality(String) COMMENT 'limit, mode, policy, file, profile, release or mark',
    policy String,
    setting String,
    before String,
    after String,
    text String,
    retracted Bool COMMENT 'A late report has shown it to be wrong',
    stored_at DateTime64(6, 'UTC') MATERIALIZED now64(6)
)
ENGINE = ReplacingMergeTree(stored_at)
ORDER BY (ts, service, kind, policy, setting, cityHash64(before, after, text))
TTL toDateTime(stored_at) + INTERVAL 400 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

CREATE VIEW IF NOT EXISTS changes AS
SELECT ts, service, kind, policy, setting, before, after, text FROM change_entries FINAL WHERE NOT retracted;
