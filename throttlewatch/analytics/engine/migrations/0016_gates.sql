ALTER TABLE heartbeats ADD COLUMN IF NOT EXISTS gate Bool CODEC(ZSTD(1)) AFTER quotas_since;
