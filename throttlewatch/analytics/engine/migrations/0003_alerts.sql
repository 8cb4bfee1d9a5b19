-- The scheduler finds late rows by when they were stored.
ALTER TABLE rejections ADD INDEX IF NOT EXISTS stored stored_at TYPE minmax GRANULARITY 4;

ALTER TABLE snapshots ADD INDEX IF NOT EXISTS stored stored_at TYPE minmax GRANULARITY 4;

ALTER TABLE heartbeats ADD INDEX IF NOT EXISTS stored stored_at TYPE minmax GRANULARITY 4;

-- A copy of the scheduler's alerts, with a row for each change. The view shows the latest of each.
CREATE TABLE IF NOT EXISTS alert_versions
(
    id String,
    rule LowCardinality(String),
    labels Map(String, String),
    severity LowCardinality(String),
    state LowCardinality(String),
    fired_at DateTime64(3, 'UTC'),
    resolved_at Nullable(DateTime64(3, 'UTC')),
    summary String,
    value Float64,
    threshold Float64,
    late Bool,
    acknowledged_at Nullable(DateTime64(3, 'UTC')),
    acknowledged_by String,
    stored_at DateTime64(6, 'UTC') MATERIALIZED now64(6)
)
ENGINE = ReplacingMergeTree(stored_at)
ORDER BY id
TTL toDateTime(stored_at) + INTERVAL 400 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;

CREATE VIEW IF NOT EXISTS alerts AS SELECT * FROM alert_versions FINAL;
