-- Removes one batch of old revokes, lost workers, idle temporary queues and expired events, and hands back orphaned claims.
-- Returns true when there is more to do.
CREATE FUNCTION workhorse.prune_queues(batch integer)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    removed integer;
    most integer := 0;
    temporary workhorse.queue;
    holder uuid := '00000000-0000-0000-0000-000000000000';
BEGIN
    SET LOCAL synchronous_commit = off;
    IF NOT pg_try_advisory_xact_lock(hashtextextended('workhorse.prune_queues', 0)) THEN
        RETURN false;
    END IF;

    -- Three hours, as Celery's workers keep them, so that an id can be used again;
    -- but never while the revoked message is still waiting.
    DELETE FROM workhorse.revocation WHERE task_id = ANY (ARRAY(
        SELECT task_id FROM workhorse.revocation r WHERE revoked_at < now() - interval '3 hours'
          AND NOT EXISTS (SELECT FROM workhorse.message m WHERE m.task_id = r.task_id)
        LIMIT batch));
    GET DIAGNOSTICS removed = ROW_COUNT;
    most := greatest(most, removed);

    DELETE FROM workhorse.lost_worker WHERE id = ANY (ARRAY(
        SELECT id FROM workhorse.lost_worker WHERE reaped_at < now() - interval '1 hour' LIMIT batch));
    GET DIAGNOSTICS removed = ROW_COUNT;
    most := greatest(most, removed);

    FOR temporary IN SELECT * FROM workhorse.queue WHERE idle_limit IS NOT NULL OR message_ttl IS NOT NULL LOOP
        IF EXISTS (SELECT FROM workhorse.consumer WHERE temporary.name = ANY (queues)) THEN
            UPDATE workhorse.queue SET used_at = now() WHERE name = temporary.name AND idle_limit IS NOT NULL;
        ELSIF temporary.used_at + temporary.idle_limit < now() THEN
            PERFORM workhorse.retire_queue(temporary.name);
        END IF;
        -- An expired task is delivered all the same, so that its result and its chord can end.
        DELETE FROM workhorse.message WHERE id = ANY (ARRAY(
            SELECT id FROM workhorse.message
            WHERE temporary.message_ttl IS NOT NULL
              AND queue = temporary.name AND consumer IS NULL AND due_at IS NULL
            ORDER BY priority, id LIMIT batch))
          AND task IS NULL AND consumer IS NULL AND enqueued_at < now() - temporary.message_ttl;
        GET DIAGNOSTICS removed = ROW_COUNT;
        most := greatest(most, removed);
    END LOOP;

    -- A claim can commit after its lease has ended, when the reply to it was lost.
    LOOP
        SELECT consumer INTO holder FROM workhorse.message WHERE consumer > holder ORDER BY consumer LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF NOT EXISTS (SELECT FROM workhorse.consumer WHERE id = holder) THEN
            PERFORM workhorse.release(holder, '{}', true, false, false, false);
        END IF;
    END LOOP;
    RETURN most = batch;
END $$;
