-- Whether a unique task may start now. It never waits: a task that may not is put back in its queue.
-- It may not before an earlier task of its key has ended, nor while an open transaction has repeated it.
-- With `until_started`, the only earlier task that counts is the one that sent it.
CREATE FUNCTION workhorse.start_unique(started_id bigint, until_started boolean, parent_id text)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own record;
    keys text[] COLLATE "C";
    entry record;
    earlier record;
BEGIN
    SELECT task, task_id, unique_keys INTO own FROM workhorse.message WHERE id = started_id;
    keys := own.unique_keys;
    SELECT count(*) AS size, min(message_id) AS first_id, bool_or(debounced) AS debounced,
        count(closed_by) > 0 AS is_closed
    INTO entry FROM workhorse.unique_task WHERE key = ANY (keys) AND task_id = own.task_id AND NOT ended;

    FOR earlier IN
        SELECT DISTINCT m.id, m.task_id, m.queue, m.enqueued_at
        FROM workhorse.unique_task u,
            -- OFFSET keeps this a lookup by the id, also in a plan that was made for an empty table.
            LATERAL (SELECT * FROM workhorse.message WHERE task_id = u.task_id OFFSET 0) m
        WHERE u.key = ANY (keys) AND u.message_id < entry.first_id AND u.task_id <> own.task_id AND NOT u.ended
          AND (NOT until_started OR u.task_id = parent_id)
          AND (m.consumer IS NOT NULL OR workhorse.will_run(
              m.task_id, least(m.enqueued_at, u.taken_at), u.expires_at, m.blocked_on, m.claimed_at, m.started_at,
              m.checkpointed_at))
    LOOP
        -- The retry of an older debounced call would run last, or hold this one up for its countdown.
        PERFORM FROM workhorse.message
        WHERE id = earlier.id AND entry.debounced AND task = own.task
          AND (isfinite(due_at) AND due_at > now() AND deferrals = 0) IS TRUE
        FOR NO KEY UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            RETURN false;
        END IF;
        INSERT INTO workhorse.revocation (task_id, revoked_at) VALUES (earlier.task_id, greatest(now(), earlier.enqueued_at))
        ON CONFLICT (task_id) DO UPDATE SET revoked_at = excluded.revoked_at;
        UPDATE workhorse.message SET due_at = NULL WHERE id = earlier.id;
        PERFORM pg_notify(workhorse.channel(earlier.queue), 'ready');
    END LOOP;

    IF entry.size > (
        SELECT count(*) FROM (
            SELECT FROM workhorse.unique_task WHERE key = ANY (keys) AND task_id = own.task_id AND NOT ended
            FOR UPDATE SKIP LOCKED) locked
    ) THEN
        UPDATE workhorse.unique_task SET closed_by = pg_current_xact_id(), frees_key = until_started
        WHERE key = ANY (keys) AND task_id = own.task_id AND closed_by IS NULL;
        RETURN false;
    END IF;
    IF entry.is_closed THEN
        -- For its retries.
        UPDATE workhorse.unique_task SET closed_by = NULL WHERE key = ANY (keys) AND task_id = own.task_id;
    END IF;
    IF until_started OR entry.debounced THEN
        -- A row that is locked is being taken over by an open transaction, which may yet roll back.
        keys := ARRAY(SELECT key FROM workhorse.unique_key WHERE key = ANY (keys) AND task_id = own.task_id AND NOT started);
        IF cardinality(keys) > (
            SELECT count(*) FROM (SELECT FROM workhorse.unique_key WHERE key = ANY (keys) FOR UPDATE SKIP LOCKED) locked
        ) THEN
            RETURN false;
        END IF;
        UPDATE workhorse.unique_key SET started = true WHERE key = ANY (keys) AND task_id = own.task_id;
    END IF;
    RETURN true;
END $$;
