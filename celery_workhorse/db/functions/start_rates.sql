-- Starts the time of a task's rate slots, once its start is on disk. A slot is held a little longer than its
-- period, for the way from here to the task's function. If a crash forgets this, the task's ending starts the time.
CREATE FUNCTION workhorse.start_rates(holder uuid, started_id bigint, margin float8)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    UPDATE workhorse.limit_slot SET free_at = clock_timestamp() + per + margin * interval '1 s'
    WHERE message_id = started_id AND free_at IS NULL AND per IS NOT NULL
      AND (SELECT consumer FROM workhorse.message WHERE id = started_id) = holder;
END $$;
