-- Reads results, and asks that `channel` be told of every later store to those that are not ready.
-- The row lock orders this against store_result, so no store falls between the two.
-- A task that has been erased has an empty `meta`, once its message is gone.
CREATE FUNCTION workhorse.watch_results(ids text[], channel text, only_ready boolean)
RETURNS TABLE(task_id text, revision integer, meta bytea) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    IF channel IS NOT NULL THEN
        SET LOCAL synchronous_commit = off;
        INSERT INTO workhorse.result AS r (task_id, waiters, expires_at)
        SELECT id, ARRAY[channel], now() + interval '1 day' FROM unnest(ids) id
        WHERE (SELECT workhorse.is_ready(state) AND (expires_at <= now()) IS NOT TRUE OR channel = ANY (waiters)
               FROM workhorse.result WHERE task_id = id) IS NOT TRUE
        ORDER BY id
        ON CONFLICT (task_id) DO UPDATE SET waiters = r.waiters || channel;
    END IF;
    RETURN QUERY
    SELECT task_id, revision, meta FROM workhorse.result
    WHERE task_id = ANY (ids) AND state IS NOT NULL AND (expires_at <= now()) IS NOT TRUE
      AND (workhorse.is_ready(state) OR NOT only_ready);
    IF (SELECT erased_at FROM workhorse.erased_task ORDER BY erased_at DESC LIMIT 1) IS NOT NULL THEN
        RETURN QUERY
        SELECT id, 1, ''::bytea FROM unnest(ids) given (id) WHERE CASE
            WHEN (SELECT true FROM workhorse.erased_task WHERE task_id_hash = hashtextextended(given.id, 0) LIMIT 1)
            THEN (SELECT state FROM workhorse.result WHERE task_id = given.id) IS NULL
                AND (SELECT true FROM workhorse.message WHERE task_id = given.id LIMIT 1) IS NULL END;
    END IF;
END $$;
