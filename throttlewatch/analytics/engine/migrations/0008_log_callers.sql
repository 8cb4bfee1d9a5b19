ALTER TABLE log_refusals
    ADD COLUMN IF NOT EXISTS rejection_seq Int64 DEFAULT -1 CODEC(Delta, ZSTD(1)),
    ADD COLUMN IF NOT EXISTS deferred Bool,
    ADD COLUMN IF NOT EXISTS policy LowCardinality(String),
    ADD COLUMN IF NOT EXISTS method LowCardinality(String),
    ADD COLUMN IF NOT EXISTS path String CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS ip String CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS forwarded_for String CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS user_agent String CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS request_id String CODEC(ZSTD(1));
