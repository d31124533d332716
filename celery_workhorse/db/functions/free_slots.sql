-- However a claim ends, its slots are freed. That of a rate is held for its period if the task has started.
CREATE FUNCTION workhorse.free_slots()
RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF strpos(OLD.limit_keys, 'o') > 0 THEN
        IF TG_OP = 'DELETE' THEN
            PERFORM workhorse.leave_order(OLD.id, OLD.task_id, OLD.queue, OLD.started_at IS NOT NULL, (
                SELECT max(id + 0) FROM workhorse.dead_letter WHERE task_id = OLD.task_id AND (died_at = now()) IS TRUE
                  AND (SELECT skips FROM workhorse.ordered_task WHERE task = OLD.task) IS NOT TRUE), '{}');
        ELSIF OLD.started_at IS NOT NULL THEN
            UPDATE workhorse.ordered_call SET place = -abs(place) WHERE message_id = OLD.id;
        END IF;
    END IF;
    UPDATE workhorse.limit_slot
    SET free_at = clock_timestamp() + coalesce(CASE WHEN OLD.started_at IS NOT NULL THEN per END, '0')
    WHERE message_id = OLD.id AND free_at IS NULL;
    RETURN NULL;
END $$;
