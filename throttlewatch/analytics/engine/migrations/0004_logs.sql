CREATE TABLE IF NOT EXISTS log_pieces
(
    log String COMMENT 'The id of the first piece',
    id String,
    parent String,
    first_record UInt64,
    records UInt32,
    size UInt32,
    first_mark String,
    marks String,
    stem LowCardinality(String),
    next_seq UInt64,
    terms LowCardinality(String),
    followed Bool,
    service LowCardinality(String),
    first_second UInt32,
    last_second UInt32,
    borrowed Array(Array(UInt32)) COMMENT 'Ranges of lines whose events came from another log',
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3),
    INDEX recent last_second TYPE minmax
)
ENGINE = MergeTree
ORDER BY (first_record, log)
TTL toDateTime(stored_at) + INTERVAL 400 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, index_granularity = 256;

CREATE TABLE IF NOT EXISTS log_refusals
(
    in_error_log Bool,
    second UInt32 CODEC(Delta, ZSTD(1)),
    request Int64 COMMENT 'A hash of the address, method and path',
    log LowCardinality(String),
    line_id String CODEC(ZSTD(1)),
    status UInt16,
    counted Bool,
    source LowCardinality(String),
    seq Int64 CODEC(Delta, ZSTD(1)),
    partner String CODEC(ZSTD(1)),
    stored_at DateTime64(3, 'UTC') MATERIALIZED now64(3) CODEC(Delta, ZSTD(1))
)
ENGINE = MergeTree
ORDER BY (in_error_log, second)
TTL toDateTime(stored_at) + INTERVAL 90 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
