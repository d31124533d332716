-- Hands back claims of `holder`: those in `ids`, or with `except_ids` all the others. A task that must not
-- run again is blocked until a worker ends it. With `unstarted`, the process that marked the task has said
-- that it never called its function. Nothing else erases the mark of an early-ack task.
CREATE FUNCTION workhorse.release(holder uuid, ids bigint[], except_ids boolean, lost boolean,
    unstarted boolean, wake boolean)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    released record;
BEGIN
    SET LOCAL synchronous_commit = off;
    -- The lock comes before the look at finish_record, which a transaction that holds the row may yet write.
    IF except_ids THEN
        -- Housekeeping comes back for the rows that a dead holder's last statement still locks.
        ids := ARRAY(
            SELECT id FROM workhorse.message WHERE consumer = holder AND id <> ALL (ids) FOR UPDATE SKIP LOCKED);
    ELSE
        PERFORM FROM workhorse.message WHERE id = ANY (ids) AND (consumer = holder) IS TRUE FOR UPDATE;
    END IF;
    FOR released IN
        UPDATE workhorse.message m
        SET consumer = NULL, claimed_at = NULL, redelivered = true, losses = losses + lost::integer,
            (blocked_on, due_at, isolated, started_at, started_by, acked_early) = (
                SELECT reason, CASE WHEN reason IS NOT NULL THEN 'infinity'::timestamptz END,
                    isolated AND lost AND reason IS NULL,
                    CASE WHEN reason IS NOT NULL THEN started_at END,
                    CASE WHEN reason = 'worker_lost' THEN started_by END, NULL::boolean
                FROM (SELECT CASE
                    WHEN EXISTS (SELECT FROM workhorse.finish_record WHERE message_id = m.id) THEN 'finish_on'
                    WHEN workhorse.awaits_ending(blocked_on) THEN blocked_on
                    WHEN acked_early AND NOT unstarted THEN 'worker_lost' END) why (reason))
        WHERE id = ANY (ids) AND (consumer = holder) IS TRUE
        RETURNING queue, blocked_on
    LOOP
        IF wake THEN
            PERFORM pg_notify(
                workhorse.channel(released.queue),
                CASE WHEN released.blocked_on IS NULL THEN 'ready' ELSE 'scheduled' END);
        END IF;
    END LOOP;
END $$;
