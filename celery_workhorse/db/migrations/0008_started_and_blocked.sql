-- New columns and views. This comes last in its transaction, because from its lock on the queue stands still.

-- Whoever may use the queue, or read its views, may do the same with what is new.
DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT target, privilege_type,
            CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM (VALUES
            ('workhorse.message'::regclass, ARRAY[
                'workhorse.attempt', 'workhorse.uncounted_attempt', 'workhorse.attempt_total',
                'workhorse.uncounted_total', 'workhorse.retention', 'workhorse.history_redaction',
                'workhorse.finish_record']::regclass[]),
            ('workhorse.tasks_view', ARRAY['workhorse.attempts_view', 'workhorse.stats_view']::regclass[])
        ) pairs (model, targets),
            unnest(targets) target, pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner)))
        WHERE c.oid = model
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', given.privilege_type, given.target, given.role);
    END LOOP;
END $$;

-- A statement that waits for a lock makes all later ones wait behind it. So give up quickly, and try again.
DO $$
BEGIN
    LOOP
        BEGIN
            -- This lock stops only vacuum, which gives way after a second.
            SET LOCAL lock_timeout = '5s';
            LOCK workhorse.message, workhorse.chord IN SHARE UPDATE EXCLUSIVE MODE;
            SET LOCAL lock_timeout = '150ms';
            -- Locking a view locks the tables under it too, so these two are only redefined.
            ALTER VIEW workhorse.tasks_view ALTER state DROP DEFAULT;
            ALTER VIEW workhorse.queues_view ALTER queue DROP DEFAULT;
            LOCK workhorse.message, workhorse.chord IN ACCESS EXCLUSIVE MODE;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(1);
        END;
    END LOOP;
END $$;

ALTER TABLE workhorse.message
    ADD started_at timestamptz,
    ADD started_by text,
    -- True once a task with early ack has started, after which it is never run again.
    ADD acked_early boolean,
    ADD blocked_on text;

ALTER TABLE workhorse.chord
    ADD result_bytes bigint NOT NULL DEFAULT 0,
    ADD added_ids text[];

CREATE OR REPLACE VIEW workhorse.tasks_view AS
SELECT m.id AS message_id, m.task_id, m.task, m.contract_version, m.queue,
    CASE WHEN m.consumer IS NOT NULL THEN 'claimed' WHEN m.due_at = 'infinity' THEN 'blocked'
         WHEN m.due_at > now() THEN 'scheduled' ELSE 'ready' END AS state,
    m.priority, m.enqueued_at, nullif(m.due_at, 'infinity') AS due_at, m.claimed_at,
    (SELECT c.hostname FROM workhorse.consumer c WHERE c.id = m.consumer) AS worker,
    m.deferrals,
    EXISTS (SELECT FROM workhorse.revocation r WHERE r.task_id = m.task_id AND r.revoked_at >= m.enqueued_at) AS cancelled,
    m.started_at,
    CASE WHEN m.due_at = 'infinity' THEN m.blocked_on END AS blocked_on
FROM workhorse.message m
WHERE m.task IS NOT NULL;

-- A backlog is counted in its index. Only the message at the head of each priority is read.
CREATE OR REPLACE VIEW workhorse.queues_view AS
WITH part (queue, ready, scheduled, blocked, claimed, dead, since, shown) AS (
    SELECT name, 0::bigint, 0::bigint, 0::bigint, 0::bigint, 0::bigint, NULL::timestamptz, idle_limit IS NULL OR paused
    FROM workhorse.queue
    UNION ALL
    SELECT level.queue, level.n, 0, 0, 0, 0, head.enqueued_at, head.task IS NOT NULL
    FROM (
        SELECT queue, count(*) AS n, min(id) AS id FROM workhorse.message
        WHERE consumer IS NULL AND due_at IS NULL GROUP BY queue, priority
    ) level, LATERAL (SELECT enqueued_at, task FROM workhorse.message m WHERE m.id = level.id LIMIT 1) head
    UNION ALL
    SELECT queue, count(*) FILTER (WHERE due_at <= now()),
        count(*) FILTER (WHERE due_at > now() AND due_at < 'infinity'), count(*) FILTER (WHERE due_at = 'infinity'),
        0, 0, min(due_at) FILTER (WHERE due_at <= now()), true
    FROM workhorse.message WHERE due_at IS NOT NULL GROUP BY queue
    UNION ALL
    SELECT queue, 0, 0, 0, count(*), 0, NULL, bool_or(task IS NOT NULL)
    FROM workhorse.message WHERE consumer IS NOT NULL GROUP BY queue
    UNION ALL
    SELECT queue, 0, 0, 0, 0, count(*), NULL, true FROM workhorse.dead_letter GROUP BY queue
)
SELECT queue,
    EXISTS (SELECT FROM workhorse.queue q WHERE q.name = part.queue AND q.paused) AS paused,
    sum(ready)::bigint AS ready, sum(scheduled)::bigint AS scheduled, sum(claimed)::bigint AS claimed,
    sum(dead)::bigint AS dead,
    greatest(0, date_part('epoch', now() - min(since))) AS wait_seconds,
    (SELECT count(*) FROM workhorse.consumer c WHERE part.queue = ANY (c.queues) AND c.expires_at > now()) AS consumers,
    sum(blocked)::bigint AS blocked
FROM part GROUP BY queue
-- Temporary queues that hold no task serve remote control and events.
HAVING bool_or(shown);

-- The blocked rows whose ending a worker of this queue can write. Those with no queue are anyone's.
CREATE FUNCTION workhorse.awaiting_ending_v2(source text) RETURNS SETOF bigint
LANGUAGE sql STABLE AS $$
    (SELECT id FROM workhorse.message
     WHERE due_at = 'infinity' AND blocked_on IN ('worker_lost', 'finish_on') AND queue = source LIMIT 100)
    UNION ALL
    (SELECT id FROM workhorse.message
     WHERE due_at = 'infinity' AND blocked_on IN ('unroutable', 'chord_too_large') LIMIT 100)
$$;
