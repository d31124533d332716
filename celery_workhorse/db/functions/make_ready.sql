-- Makes these scheduled messages ready. A task's wait is counted from its ETA, but a deferral is a part of the wait.
CREATE FUNCTION workhorse.make_ready(ids bigint[])
RETURNS integer LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    UPDATE workhorse.message
    SET due_at = NULL, enqueued_at = CASE WHEN deferrals = 0 THEN greatest(due_at, enqueued_at) ELSE enqueued_at END
    WHERE id = ANY (ids);
    RETURN cardinality(ids);
END $$;
