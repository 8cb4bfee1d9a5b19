-- A copy of the audit in the state database, for admins' SQL. An entry may be copied twice; the view shows it once.
CREATE TABLE IF NOT EXISTS audit_entries
(
    id String,
    at DateTime64(3, 'UTC'),
    actor String,
    role LowCardinality(String),
    via LowCardinality(String),
    address String,
    claimed_name String,
    action LowCardinality(String),
    summary String,
    subject String,
    alert String,
    labels Map(String, String),
    until Nullable(DateTime64(3, 'UTC')),
    detail String CODEC(ZSTD(1)),
    stored_at DateTime64(6, 'UTC') MATERIALIZED now64(6)
)
ENGINE = ReplacingMergeTree(stored_at)
ORDER BY (at, id)
TTL toDateTime(stored_at) + INTERVAL 400 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

CREATE VIEW IF NOT EXISTS audit AS SELECT * FROM audit_entries FINAL;
