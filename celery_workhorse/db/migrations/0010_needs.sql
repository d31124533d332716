-- Messages that need something which a worker may lack: a task, a version of it, or an encryption key.
--
-- Such a message is blocked with a reason that begins with "needs", and stays so until it is claimed, so
-- that the workers which lack it never see it again. store/needs.py has the wording of the reasons.
-- Nothing here locks a table that workers use.

-- The needs that a lease's worker meets. Workers of release 0.1 have no row.
CREATE TABLE workhorse.consumer_needs (
    consumer uuid PRIMARY KEY,
    met text[] NOT NULL
);

-- The task option previous_names, for commands that do not have the app's code.
CREATE TABLE workhorse.previous_name (
    name text PRIMARY KEY,
    task text NOT NULL
);

DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner)))
        WHERE c.oid = 'workhorse.consumer'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON workhorse.consumer_needs, workhorse.previous_name TO %s', given.privilege_type, given.role);
    END LOOP;
END $$;

-- The live workers of a queue that meet a need, and whether each is of release 0.1.
CREATE FUNCTION workhorse.workers_meeting_v2(need text, source text) RETURNS TABLE (is_old boolean)
LANGUAGE sql STABLE AS $$
    SELECT n.consumer IS NULL
    FROM workhorse.consumer c LEFT JOIN workhorse.consumer_needs n ON n.consumer = c.id
    WHERE source = ANY (c.queues) AND c.expires_at > now()
      AND ARRAY[need, regexp_replace(need, '^needs version \S+ of ', 'needs any version of ')] && coalesce(n.met, ARRAY(
          SELECT 'needs task ' || key FROM json_each(c.tasks)
          UNION ALL
          SELECT 'needs any version of ' || key FROM json_each(c.tasks) WHERE json_typeof(value) = 'null'
          UNION ALL
          SELECT 'needs version ' || version || ' of ' || task.key FROM json_each(c.tasks) task,
              json_array_elements_text(CASE WHEN json_typeof(task.value) = 'array' THEN task.value END) version))
$$;

-- The first blocked message of each need and priority in some queues. It reads one index entry for each.
CREATE FUNCTION workhorse.first_needing_v2(queues text[])
RETURNS TABLE (need text, source text, level smallint, first_id bigint, seconds float8)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SELECT 'needs', '', 0 INTO need, source, level;
    LOOP
        -- A range, because in most collations only that can use the index.
        SELECT blocked_on, queue, priority, id, date_part('epoch', now() - first_deferred_at)
        INTO need, source, level, first_id, seconds FROM workhorse.message
        WHERE due_at = 'infinity' AND (blocked_on, queue, priority) > (need, source, level) AND blocked_on < 'needt'
        ORDER BY blocked_on, queue, priority, id LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF source = ANY (queues) THEN
            RETURN NEXT;
        END IF;
    END LOOP;
END $$;

-- peek_v2, with [need, priority, id, is_met] for each first blocked message of an open queue. is_met says
-- whether any live worker meets the need, and is null until the message has waited `limit_seconds`.
CREATE FUNCTION workhorse.peek_v3(queues text[], limit_seconds float8)
RETURNS TABLE (source text, declared boolean, ready boolean, due_in float8, awaits_ending boolean, needing json)
LANGUAGE plpgsql SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    WITH first AS MATERIALIZED (SELECT * FROM workhorse.first_needing_v2(queues))
    SELECT p.*, (
        SELECT json_agg(json_build_array(need, level, first_id, CASE WHEN seconds >= limit_seconds
            THEN EXISTS (SELECT FROM workhorse.workers_meeting_v2(need, p.source)) END))
        FROM first
        WHERE first.source = p.source AND NOT EXISTS (SELECT FROM workhorse.queue WHERE name = p.source AND paused))
    FROM workhorse.peek_v2(queues) p;
END $$;

-- Blocks a message that `holder` has claimed. With `alike`, also those of the same task and version among the
-- next ready ones. So a backlog is set aside a thousand at a time, and is not delivered one by one.
CREATE FUNCTION workhorse.block_v2(holder uuid, message_id bigint, need text, alike boolean, wake boolean)
RETURNS void
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own record;
    others bigint[];
BEGIN
    SET LOCAL synchronous_commit = off;
    -- Two workers that each meet only one of a message's two needs would pass it to and fro without rest.
    UPDATE workhorse.message
    SET consumer = NULL, claimed_at = NULL, isolated = false, deferrals = deferrals + 1,
        started_at = NULL, started_by = NULL, acked_early = NULL,
        first_deferred_at = coalesce(first_deferred_at, now()),
        due_at = CASE WHEN deferrals % 8 = 7 THEN now() + interval '15 s' ELSE 'infinity' END,
        blocked_on = CASE WHEN deferrals % 8 <> 7 THEN need END
    WHERE id = message_id AND (consumer = holder) IS TRUE
    RETURNING queue, priority, task, contract_version INTO own;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    IF alike THEN
        others := ARRAY(
            SELECT id FROM (
                SELECT id, task, task_id, contract_version FROM workhorse.message
                WHERE queue = own.queue AND consumer IS NULL AND due_at IS NULL AND priority <= own.priority
                  AND (priority, id) > (own.priority, message_id)
                ORDER BY priority, id LIMIT 1000) next
            WHERE task = own.task AND contract_version IS NOT DISTINCT FROM own.contract_version
              -- Any worker can end a revoked one.
              AND (SELECT true FROM workhorse.revocation r WHERE r.task_id = next.task_id) IS NULL);
        -- The expression keeps the planner on the primary key.
        others := ARRAY(
            SELECT id FROM workhorse.message WHERE id = ANY (others) AND (consumer IS NULL AND due_at IS NULL) IS TRUE
            FOR UPDATE SKIP LOCKED);
        UPDATE workhorse.message
        SET due_at = 'infinity', blocked_on = need, first_deferred_at = coalesce(first_deferred_at, now())
        WHERE id = ANY (others);
    END IF;
    IF wake THEN
        PERFORM pg_notify(workhorse.channel(own.queue), 'scheduled');
    END IF;
END $$;

-- Claims the messages of one need and priority, from `first_id` on, that have been blocked for at least
-- `seconds`. Its rows are those of claim_v2.
CREATE FUNCTION workhorse.claim_needing_v2(
    claimant uuid, source text, wanted integer, max_bytes bigint, need text, level smallint, first_id bigint,
    seconds float8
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
    picked bigint[];
BEGIN
    SELECT paused, message_ttl INTO is_paused, ttl FROM workhorse.queue WHERE name = source;
    IF is_paused THEN
        RETURN;
    END IF;
    picked := ARRAY(
        SELECT id FROM (
            SELECT id, first_deferred_at, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before FROM (
                -- A range, not `priority = level`, so that the primary key cannot give this order.
                SELECT id, first_deferred_at, octet_length(body) AS size FROM workhorse.message
                WHERE due_at = 'infinity' AND blocked_on = need AND queue = source
                  AND priority <= level AND (priority, id) >= (level, first_id)
                ORDER BY priority, id LIMIT wanted FOR UPDATE SKIP LOCKED) locked) summed
        WHERE bytes_before < max_bytes AND date_part('epoch', now() - first_deferred_at) >= seconds);
    RETURN QUERY
    UPDATE workhorse.message m SET consumer = claimant, claimed_at = now(), due_at = NULL, blocked_on = NULL
    WHERE id = ANY (picked)
    RETURNING id, NULL::text, priority, redelivered, losses, isolated, deferrals,
        date_part('epoch', now() - first_deferred_at), date_part('epoch', now() - enqueued_at),
        (now() - enqueued_at > ttl) IS TRUE,
        (SELECT r.revoked_at >= m.enqueued_at FROM workhorse.revocation r WHERE r.task_id = m.task_id),
        blocked_on, task, task_id, envelope, body;
END $$;

-- The poll of release 0.1. Its workers claim only ready messages, so this makes ready those that one of them
-- can run.
CREATE OR REPLACE FUNCTION workhorse.peek(queues text[])
RETURNS TABLE (source text, declared boolean, ready boolean, due_in float8)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    first record;
    again_in float8;
BEGIN
    FOR first IN
        SELECT * FROM workhorse.first_needing_v2(queues) f
        WHERE EXISTS (SELECT FROM workhorse.workers_meeting_v2(f.need, f.source) WHERE is_old)
    LOOP
        UPDATE workhorse.message SET due_at = NULL, blocked_on = NULL WHERE id = ANY (ARRAY(
            SELECT id FROM workhorse.message
            WHERE due_at = 'infinity' AND blocked_on = first.need AND queue = first.source
            ORDER BY priority, id LIMIT 200 FOR UPDATE SKIP LOCKED));
        again_in := 0.1;
    END LOOP;
    RETURN QUERY SELECT p.source, p.declared, p.ready, least(p.due_in, again_in) FROM workhorse.peek_v2(queues) p;
END $$;

-- A backlog is counted in its index. Only the message at the head of each priority is read.
-- The wait includes that of the messages which need another worker.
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
    SELECT level.queue, 0, 0, 0, 0, 0, head.enqueued_at, true
    FROM (
        SELECT queue, min(id) AS id FROM workhorse.message
        WHERE due_at = 'infinity' AND blocked_on > 'needs' AND blocked_on < 'needt' GROUP BY blocked_on, queue, priority
    ) level, LATERAL (SELECT enqueued_at FROM workhorse.message m WHERE m.id = level.id LIMIT 1) head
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
