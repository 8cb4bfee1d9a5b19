ALTER TABLE heartbeats
    ADD COLUMN IF NOT EXISTS store_faults Array(String) CODEC(ZSTD(1)) AFTER misconfigurations,
    ADD COLUMN IF NOT EXISTS quotas_since UInt64 CODEC(ZSTD(1)) AFTER store_faults;
