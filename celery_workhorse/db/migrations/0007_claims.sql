-- Claiming, starting and handing back, now that a message's row stays until its task ends.
--
-- A blocked row has due_at = 'infinity', which keeps it out of the ready index and away from the workers
-- of the last release, and its reason in blocked_on.

-- Whether a row is blocked only until a worker writes its ending. Its function must not be run.
CREATE FUNCTION workhorse.awaits_ending(blocked_on text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT blocked_on IN ('worker_lost', 'finish_on', 'unroutable', 'chord_too_large')
$$;

-- Marks claims as started, and returns those that `holder` still has. With `early` they are never
-- delivered again, so the commit waits for the disk and the tasks wait for the commit.
CREATE FUNCTION workhorse.start_v2(holder uuid, worker_name text, ids bigint[], early boolean, ago float8)
RETURNS bigint[]
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF NOT early THEN
        SET LOCAL synchronous_commit = off;
        -- This runs on the connection that renews the lease, which must wait for nothing.
        ids := ARRAY(SELECT id FROM workhorse.message WHERE id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
    END IF;
    WITH started AS (
        UPDATE workhorse.message
        SET started_at = now() - ago * interval '1 s', started_by = worker_name, acked_early = early
        WHERE id = ANY (ids) AND (consumer = holder) IS TRUE RETURNING id
    )
    SELECT coalesce(array_agg(id), '{}') INTO ids FROM started;
    RETURN ids;
END $$;

-- One turn of a worker: finishes what has ended, starts what is about to run, and claims up to `wanted`
-- messages of one queue, by priority and then FIFO, until they pass `max_bytes`. With `blocked` it claims
-- rows that await an ending. With a null `claimant` it deletes the messages (Kombu's no_ack).
-- Of its first `start_count` claims, it starts those of `start_tasks` too; `unstarts` takes that back.
-- A row with another verdict than 'started' is no claim: it names an ending or a start that had no effect.
-- Claimed rows stay at the head of the index until vacuum; (skip_priority, skip_id) jumps over them.
CREATE FUNCTION workhorse.claim_v2(
    holder uuid, worker_name text, ended bigint[], endings jsonb, data bytea, durable boolean, wake text,
    starts bigint[], unstarts bigint[], claimant uuid, source text, wanted integer, max_bytes bigint,
    low_first boolean, skip_priority smallint, skip_id bigint, blocked boolean, start_tasks text[], start_count integer
) RETURNS TABLE (
    id bigint, verdict text, priority smallint, redelivered boolean, losses integer, isolated boolean,
    deferrals integer, deferred_for float8, age float8, expired boolean, revoked boolean, blocked_on text,
    task text, task_id text, envelope text, body bytea
)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    is_paused boolean;
    ttl interval;
    level smallint := 32767;
    levels smallint[] := '{}';
    picked bigint[];
    sizes integer[];
    taken integer;
BEGIN
    durable := durable OR starts IS NOT NULL OR start_count > 0;
    IF ended IS NOT NULL THEN
        FOR id, verdict IN
            SELECT f.message_id, f.verdict FROM workhorse.finish_v2(
                holder, worker_name, ended, endings, data, durable, wake) f
        LOOP
            RETURN NEXT;
        END LOOP;
    ELSIF durable IS NOT TRUE THEN
        -- A claim that a crash forgets only makes a message come again.
        SET LOCAL synchronous_commit = off;
    END IF;
    IF unstarts IS NOT NULL THEN
        UPDATE workhorse.message SET started_at = NULL, started_by = NULL, acked_early = NULL
        WHERE id = ANY (unstarts) AND (consumer = holder) IS TRUE;
    END IF;
    IF starts IS NOT NULL THEN
        picked := workhorse.start_v2(holder, worker_name, starts, true, 0);
        FOREACH id IN ARRAY starts LOOP
            IF id <> ALL (picked) THEN
                verdict := 'lost';
                RETURN NEXT;
            END IF;
        END LOOP;
    END IF;
    IF wanted = 0 THEN
        RETURN;
    END IF;
    IF blocked THEN
        levels := '{0}';
    ELSE
        SELECT paused, message_ttl INTO is_paused, ttl FROM workhorse.queue WHERE name = source;
        IF is_paused THEN
            RETURN;
        END IF;
        -- One index serves both priority orders: list the priorities in use, then read each forwards.
        LOOP
            SELECT priority INTO level FROM workhorse.message
            WHERE queue = source AND consumer IS NULL AND due_at IS NULL AND priority < level
            ORDER BY priority DESC LIMIT 1;
            EXIT WHEN NOT FOUND;
            levels := CASE WHEN low_first THEN level || levels ELSE levels || level END;
        END LOOP;
    END IF;
    FOREACH level IN ARRAY levels LOOP
        IF blocked THEN
            SELECT array_agg(id), array_agg(octet_length(body)) INTO picked, sizes FROM (
                SELECT id, body FROM workhorse.message
                WHERE id = ANY (ARRAY(SELECT workhorse.awaiting_ending_v2(source))) AND consumer IS NULL
                LIMIT wanted FOR UPDATE SKIP LOCKED) locked;
        ELSE
            -- A range, not `priority = level`, so that the primary key cannot give this order.
            SELECT array_agg(id), array_agg(size) INTO picked, sizes FROM (
                SELECT id, octet_length(body) AS size FROM workhorse.message
                WHERE queue = source AND consumer IS NULL AND due_at IS NULL AND priority <= level
                  AND (priority, id) > (level, CASE WHEN level = skip_priority THEN skip_id ELSE 0 END)
                ORDER BY priority, id LIMIT wanted FOR UPDATE SKIP LOCKED) locked;
        END IF;
        CONTINUE WHEN picked IS NULL;
        taken := 0;
        WHILE taken < cardinality(picked) AND max_bytes > 0 LOOP
            taken := taken + 1;
            max_bytes := max_bytes - sizes[taken];
        END LOOP;
        picked := picked[:taken];
        IF claimant IS NULL THEN
            RETURN QUERY
            DELETE FROM workhorse.message WHERE id = ANY (picked)
            RETURNING id, NULL::text, priority, redelivered, 0, false, 0, 0::float8,
                date_part('epoch', now() - enqueued_at), (now() - enqueued_at > ttl) IS TRUE, NULL::boolean,
                NULL::text, task, task_id, envelope, body;
        ELSE
            RETURN QUERY
            UPDATE workhorse.message m SET consumer = claimant, claimed_at = now(), due_at = NULL,
                (started_at, started_by, acked_early) = (
                    SELECT now(), worker_name, true
                    WHERE task = ANY (start_tasks) AND id = ANY (picked[:start_count]) AND losses = 0
                    UNION ALL SELECT started_at, started_by, NULL WHERE blocked)
            WHERE id = ANY (picked)
            RETURNING id, CASE WHEN acked_early THEN 'started' END, priority, redelivered, losses, isolated, deferrals,
                coalesce(date_part('epoch', now() - first_deferred_at), 0),
                date_part('epoch', now() - enqueued_at), (now() - enqueued_at > ttl) IS TRUE,
                -- False if the id was revoked before this message was sent, and null if it never was.
                (SELECT r.revoked_at >= m.enqueued_at FROM workhorse.revocation r WHERE r.task_id = m.task_id),
                blocked_on, task, task_id, envelope, body;
        END IF;
        wanted := wanted - taken;
        start_count := start_count - taken;
        EXIT WHEN wanted = 0 OR max_bytes <= 0;
    END LOOP;
END $$;

-- The poll. Makes due messages ready, and tells of each queue whether it is worth a claim.
CREATE FUNCTION workhorse.peek_v2(queues text[])
RETURNS TABLE (source text, declared boolean, ready boolean, due_in float8, awaits_ending boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    settings workhorse.queue;
    next_due timestamptz;
BEGIN
    SET LOCAL synchronous_commit = off;
    FOREACH source IN ARRAY queues LOOP
        SELECT * INTO settings FROM workhorse.queue WHERE name = source;
        declared := FOUND;
        IF settings.used_at + settings.idle_limit / 3 < now() THEN
            UPDATE workhorse.queue SET used_at = now() WHERE name = (
                SELECT name FROM workhorse.queue WHERE name = source FOR NO KEY UPDATE SKIP LOCKED);
        END IF;
        SELECT min(due_at) INTO next_due FROM workhorse.message WHERE queue = source AND due_at IS NOT NULL;
        IF next_due <= now() THEN
            -- In batches: a million tasks for midnight must not stall the worker that sees them first.
            -- A task's wait is counted from its ETA, but a deferral is a part of the wait.
            UPDATE workhorse.message
            SET due_at = NULL,
                enqueued_at = CASE WHEN deferrals = 0 THEN greatest(due_at, enqueued_at) ELSE enqueued_at END
            WHERE id = ANY (ARRAY(
                SELECT id FROM workhorse.message WHERE queue = source AND due_at <= now()
                ORDER BY due_at LIMIT 500 FOR UPDATE SKIP LOCKED));
            SELECT min(due_at) INTO next_due FROM workhorse.message WHERE queue = source AND due_at IS NOT NULL;
        END IF;
        due_in := date_part('epoch', nullif(next_due, 'infinity')) - date_part('epoch', clock_timestamp());
        PERFORM FROM workhorse.message WHERE queue = source AND consumer IS NULL AND due_at IS NULL
        ORDER BY priority DESC LIMIT 1;
        ready := FOUND AND settings.paused IS NOT TRUE;
        awaits_ending := EXISTS (SELECT FROM workhorse.awaiting_ending_v2(source));
        RETURN NEXT;
    END LOOP;
END $$;

-- Hands back claims of `holder`: those in `ids`, or with `except_ids` all the others. A task that must not
-- run again is blocked until a worker ends it. With `unstarted` the holder knows that none of them began.
CREATE FUNCTION workhorse.release_v2(
    holder uuid, ids bigint[], except_ids boolean, lost boolean, unstarted boolean, wake boolean
) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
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

-- Whoever takes back a dead worker's claims, a task that it had started must not become ready again.
CREATE OR REPLACE FUNCTION workhorse.release(holder uuid, ids bigint[], except_ids boolean, lost boolean, wake boolean)
RETURNS void
LANGUAGE sql AS $$ SELECT workhorse.release_v2(holder, ids, except_ids, lost, false, wake) $$;
