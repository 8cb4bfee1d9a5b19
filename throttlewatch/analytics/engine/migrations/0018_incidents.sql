ALTER TABLE alert_versions
    ADD COLUMN IF NOT EXISTS incident String AFTER acknowledged_by,
    ADD COLUMN IF NOT EXISTS cause LowCardinality(String) DEFAULT 'unknown' AFTER incident;

CREATE OR REPLACE VIEW alerts AS SELECT * FROM alert_versions FINAL;
