CREATE OR REPLACE FUNCTION workhorse.claim_v2(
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
        -- The priority of the skip is listed unseen, because looking for it would read what is to be skipped.
        WHILE level > 0 LOOP
            IF level > skip_priority THEN
                SELECT priority INTO level FROM workhorse.message
                WHERE queue = source AND consumer IS NULL AND due_at IS NULL
                  AND priority < level AND priority > skip_priority
                ORDER BY priority DESC LIMIT 1;
                level := coalesce(level, skip_priority);
            ELSE
                SELECT priority INTO level FROM workhorse.message
                WHERE queue = source AND consumer IS NULL AND due_at IS NULL AND priority < level
                ORDER BY priority DESC LIMIT 1;
                EXIT WHEN NOT FOUND;
            END IF;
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
