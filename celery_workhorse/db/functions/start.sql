-- Marks a claim as started, just before its function is called. Returns 'started', or why the function must not be
-- called: 'lost' if `holder` no longer has the claim, 'revoked', or why it is to be put back: 'paused', 'order', or
-- 'unique key' if start_unique says so, which gets the last two arguments. With `early` it is never delivered again.
-- `attempt`, `parent` and `root` are for the history, should the run never get to its ending.
CREATE FUNCTION workhorse.start(holder uuid, worker_name text, message_id bigint, early boolean, durable boolean,
    attempt integer DEFAULT NULL, parent text DEFAULT NULL, root text DEFAULT NULL,
    frees_key boolean DEFAULT false, parent_id text DEFAULT NULL, app_release text DEFAULT NULL)
RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_unique boolean;
    is_ordered boolean;
    is_paused boolean;
    verdict text;
BEGIN
    IF NOT durable THEN
        SET LOCAL synchronous_commit = off;
    END IF;
    -- The expression keeps the planner off message_claimed, which is full of dead entries.
    UPDATE workhorse.message m SET started_at = now(), started_by = worker_name, acked_early = early,
        started_attempt = attempt, started_parent = parent, started_root = root, started_release = app_release
    WHERE id = message_id AND (consumer = holder) IS TRUE
      AND (SELECT r.revoked_at >= m.enqueued_at FROM workhorse.revocation r WHERE r.task_id = m.task_id) IS NOT TRUE
    RETURNING unique_keys IS NOT NULL, strpos(limit_keys, 'o') > 0,
        CASE WHEN EXISTS (SELECT FROM workhorse.pause)
            THEN workhorse.pause_of(id, task, mapped_task, tags, queue, priority) IS NOT NULL END
    INTO is_unique, is_ordered, is_paused;
    IF FOUND THEN
        verdict := CASE
            WHEN is_paused THEN 'paused'
            WHEN is_ordered IS TRUE AND NOT workhorse.is_its_turn(message_id) THEN 'order'
            WHEN is_unique AND NOT workhorse.start_unique(message_id, frees_key, parent_id) THEN 'unique key'
            ELSE 'started' END;
        IF verdict <> 'started' THEN
            UPDATE workhorse.message SET started_at = NULL, started_by = NULL, acked_early = NULL WHERE id = message_id;
        END IF;
        RETURN verdict;
    END IF;
    RETURN CASE WHEN (SELECT consumer FROM workhorse.message WHERE id = message_id) = holder THEN 'revoked'
        ELSE workhorse.confirmed('lost') END;
END $$;
