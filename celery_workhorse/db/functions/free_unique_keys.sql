-- Passes a task's keys on to its retry, or removes their rows as its last message goes.
-- It never waits for a caller's transaction; housekeeping gets what it skips.
CREATE FUNCTION workhorse.free_unique_keys()
RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    keys text[] COLLATE "C" := OLD.unique_keys;
    next_id bigint;
BEGIN
    SELECT id INTO next_id FROM workhorse.message
    WHERE task_id = OLD.task_id AND (unique_keys <> OLD.unique_keys) IS NOT TRUE LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE workhorse.message SET unique_keys = OLD.unique_keys WHERE id = next_id AND unique_keys IS NULL;
        RETURN NULL;
    END IF;
    DELETE FROM workhorse.unique_key WHERE key = ANY (ARRAY(
        SELECT key FROM workhorse.unique_key
        WHERE key = ANY (keys) AND task_id = OLD.task_id AND (keep_until > now()) IS NOT TRUE FOR UPDATE SKIP LOCKED));
    DELETE FROM workhorse.unique_task WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM workhorse.unique_task WHERE key = ANY (keys) AND task_id = OLD.task_id FOR UPDATE SKIP LOCKED));
    UPDATE workhorse.unique_task SET ended = true WHERE key = ANY (keys) AND task_id = OLD.task_id AND NOT ended;
    RETURN NULL;
END $$;
