ALTER TABLE heartbeats ADD COLUMN IF NOT EXISTS misconfigurations Array(String) CODEC(ZSTD(1)) AFTER degraded;
