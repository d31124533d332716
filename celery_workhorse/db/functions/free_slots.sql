-- However a claim ends, its slots are freed. That of a rate is held for its period if the task has started.
CREATE FUNCTION workhorse.free_slots()
RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    UPDATE workhorse.limit_slot
    SET free_at = clock_timestamp() + coalesce(CASE WHEN OLD.started_at IS NOT NULL THEN per END, '0')
    WHERE message_id = OLD.id AND free_at IS NULL;
    RETURN NULL;
END $$;
