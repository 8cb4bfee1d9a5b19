-- When a probe last arrived by each route, and what each process last said of itself. Users can query neither.
CREATE TABLE IF NOT EXISTS probes
(
    route String,
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3)
)
ENGINE = ReplacingMergeTree(stored_at)
ORDER BY route
TTL toDateTime(stored_at) + INTERVAL 24 HOUR
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, old_parts_lifetime = 10;

CREATE TABLE IF NOT EXISTS process_reports
(
    process String,
    report String COMMENT 'JSON',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3)
)
ENGINE = ReplacingMergeTree(stored_at)
ORDER BY process
TTL toDateTime(stored_at) + INTERVAL 24 HOUR
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, old_parts_lifetime = 10;
