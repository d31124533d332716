-- Hands back claims of `holder`: those in `ids`, or with `except_ids` all the others. A task that must not
-- run again is blocked until a worker ends it. With `unstarted`, the process that marked the task has said
-- that it never called its function. Nothing else erases the mark of an early-ack task.
-- Each run is one attempt: a mark is either kept for the ending that follows, or recorded here.
CREATE FUNCTION workhorse.release(holder uuid, ids bigint[], except_ids boolean, lost boolean,
    unstarted boolean, wake boolean)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET jit = off AS $$
DECLARE
    released record;
    -- Without the death of a process, a task is handed back by itself because it or its worker asks for that.
    ended_as text := CASE WHEN lost OR except_ids THEN 'worker_lost' ELSE 'requeued' END;
    ended_by text := CASE WHEN ended_as = 'worker_lost' THEN 'WorkerLostError' END;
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
        WITH held AS (
            SELECT id, enqueued_at, started_at, started_by, started_attempt, started_parent, started_root, started_release,
                task, task_id, contract_version, queue, tags, reason, redelivered AND checkpointed_at IS NOT NULL AS was_resumed,
                -- A suspect that has killed its worker becomes a dead letter at its next claim.
                reason IS NOT NULL OR isolated AND lost AS awaits_ending
            FROM workhorse.message m, LATERAL (SELECT CASE
                WHEN EXISTS (SELECT FROM workhorse.finish_record WHERE message_id = m.id) THEN 'finish_on'
                WHEN workhorse.awaits_ending(blocked_on) THEN blocked_on
                WHEN acked_early AND NOT unstarted THEN 'worker_lost' END) why (reason)
            WHERE id = ANY (ids) AND (consumer = holder) IS TRUE
        ), unended AS (
            SELECT * FROM held WHERE started_at IS NOT NULL AND task IS NOT NULL AND NOT (awaits_ending OR unstarted)
        ), recorded AS (
            INSERT INTO workhorse.attempt
                (enqueued_at, started_at, finished_at, attempt, task, task_id, contract_version, queue, worker,
                 parent_id, root_id, outcome, error_type, tags, release)
            SELECT enqueued_at, started_at, statement_timestamp(), started_attempt, task, task_id, contract_version,
                queue, started_by, started_parent, started_root, ended_as, ended_by, tags, started_release
            FROM unended WHERE started_attempt IS NOT NULL
        ), counted AS (
            INSERT INTO workhorse.uncounted_attempt
            -- Nobody knows how long a lost run has taken.
            SELECT statement_timestamp(),
                CASE WHEN ended_as = 'requeued' THEN greatest(0, date_part('epoch', now() - started_at)) END,
                CASE WHEN NOT was_resumed THEN greatest(0, date_part('epoch', started_at - enqueued_at)) END,
                task, coalesce(contract_version, ''), queue,
                ended_as, started_by, ended_by, started_release
            FROM unended
        )
        UPDATE workhorse.message m
        SET consumer = NULL, claimed_at = NULL, redelivered = true, losses = losses + lost::integer,
            blocked_on = reason, due_at = CASE WHEN reason IS NOT NULL THEN 'infinity'::timestamptz END,
            isolated = isolated AND lost AND reason IS NULL, acked_early = NULL,
            started_at = CASE WHEN awaits_ending THEN m.started_at END,
            started_by = CASE WHEN awaits_ending THEN m.started_by END
        FROM held WHERE m.id = held.id AND m.id = ANY (ids)
        RETURNING m.queue, m.blocked_on
    LOOP
        IF wake THEN
            PERFORM pg_notify(
                workhorse.channel(released.queue),
                CASE WHEN released.blocked_on IS NULL THEN 'ready' ELSE 'scheduled' END);
        END IF;
    END LOOP;
END $$;
