-- Removes the rows of a task's keys as its last message goes. It never waits; housekeeping gets what it skips.
CREATE FUNCTION workhorse.free_unique_keys()
RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    keys text[] COLLATE "C" := OLD.unique_keys;
    next_id bigint;
BEGIN
    IF NOT EXISTS (SELECT FROM workhorse.unique_key WHERE key = ANY (keys) AND debounced) THEN
        SELECT id INTO next_id FROM workhorse.message WHERE task_id = OLD.task_id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    END IF;
    IF next_id IS NOT NULL THEN
        UPDATE workhorse.message SET unique_keys = OLD.unique_keys WHERE id = next_id AND unique_keys IS NULL;
    ELSE
        DELETE FROM workhorse.unique_key WHERE key = ANY (ARRAY(
            SELECT key FROM workhorse.unique_key
            WHERE key = ANY (keys) AND task_id = OLD.task_id AND (keep_until > now()) IS NOT TRUE FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN NULL;
END $$;
