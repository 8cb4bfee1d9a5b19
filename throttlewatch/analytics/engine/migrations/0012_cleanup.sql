-- Under chdb-core 26.12, release 0.1.0 left mutations that fail for ever, and hold up every later one.
KILL MUTATION WHERE database = currentDatabase() AND NOT is_done AND position(command, 'groupUniqArray(write_by)') > 0;

-- This table holds addresses too, so `forget` waits for its replaced parts to be removed.
ALTER TABLE log_refusals MODIFY SETTING
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0;
