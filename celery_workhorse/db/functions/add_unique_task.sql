CREATE FUNCTION workhorse.add_unique_task()
RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    INSERT INTO workhorse.unique_task (message_id, taken_at, expires_at, debounced, key, task_id)
    SELECT NEW.id, taken_at, expires_at, debounced, key, NEW.task_id
    FROM workhorse.unique_key WHERE key = ANY (NEW.unique_keys COLLATE "C");
    RETURN NULL;
END $$;
