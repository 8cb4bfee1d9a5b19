-- Each key's peaks under one policy in one hour or day, worked out from `demand` in the background. A projection cannot
-- hold them, since they add up several workers' rows. A summary is one row, so it is stored whole or not at all.
CREATE TABLE IF NOT EXISTS demand_summaries
(
    digest UInt64 COMMENT 'Of the reports that it was made from. It is read only in place of exactly those.',
    day Date,
    keys Array(String),
    lows Array(UInt64) CODEC(T64, LZ4),
    highs Array(UInt64) CODEC(T64, LZ4),
    busiest_minutes Array(UInt64) CODEC(T64, LZ4),
    request_counts Array(UInt64) CODEC(T64, LZ4),
    minute_counts Array(UInt64) CODEC(T64, LZ4),
    charge_lists Array(Array(Tuple(UInt32, UInt32, UInt64))) CODEC(ZSTD(1))
)
ENGINE = MergeTree
PARTITION BY day
ORDER BY digest
SETTINGS index_granularity = 1, min_bytes_for_wide_part = 1000000, fsync_after_insert = 1, fsync_part_directory = 1,
    min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;
