-- The poll. Makes due and resumed messages ready, and tells of each queue which kinds of claim would find something.
-- `needing` has [reason, value, priority, id, is_met] for the first message of each need. is_met says whether any
-- live worker meets the need, and is null until the message has waited `defer_seconds`.
CREATE FUNCTION workhorse.peek(queues text[], defer_seconds float8)
RETURNS TABLE(source text, declared boolean, ready boolean, due_in float8, awaits_ending boolean, needing json,
    has_limited boolean, must_sweep boolean, has_resumed boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    settings workhorse.queue;
    next_due timestamptz;
    needs jsonb;
    resumed text[] := '{}';
    next_resume timestamptz;
    -- These may be in any queue. It spares an idle worker's other queues the look.
    has_blocked boolean := (
        SELECT true FROM workhorse.message WHERE due_at = 'infinity'
        ORDER BY blocked_on, blocked_value, queue, priority, id LIMIT 1) IS TRUE;
BEGIN
    SET LOCAL synchronous_commit = off;
    must_sweep := (SELECT true FROM workhorse.limit_slot WHERE free_at <= now() ORDER BY free_at LIMIT 1) IS TRUE;
    IF has_blocked THEN
        resumed := workhorse.resume_paused(queues);
        next_resume := (SELECT min(until) FROM workhorse.pause WHERE until > now());
        SELECT jsonb_object_agg(f.source, f.firsts) INTO needs FROM (
            SELECT n.source, jsonb_agg(jsonb_build_array(n.reason, n.value, n.level, n.first_id,
                CASE WHEN n.seconds >= defer_seconds THEN workhorse.is_need_met(n.reason, n.value, n.source) END)) AS firsts
            FROM workhorse.first_needing(queues) n GROUP BY n.source) f;
    END IF;
    FOR source IN
        -- A worker may have thousands of queues, so those that are empty get no row, but for the first.
        SELECT given FROM unnest(queues) given
        WHERE given = queues[1] OR (SELECT idle_limit IS NULL FROM workhorse.queue WHERE name = given) IS NOT TRUE
           OR (SELECT true FROM workhorse.message WHERE queue = given AND due_at IS NOT NULL ORDER BY due_at LIMIT 1)
           OR (SELECT true FROM workhorse.message WHERE queue = given AND consumer IS NULL AND due_at IS NULL
               ORDER BY priority DESC LIMIT 1)
    LOOP
        SELECT * INTO settings FROM workhorse.queue WHERE name = source;
        declared := FOUND;
        IF settings.used_at + settings.idle_limit / 3 < now() THEN
            UPDATE workhorse.queue SET used_at = now() WHERE name = (
                SELECT name FROM workhorse.queue WHERE name = source FOR NO KEY UPDATE SKIP LOCKED);
        END IF;
        -- Not min(due_at), which on stale statistics reads every scheduled and blocked row.
        SELECT due_at INTO next_due FROM workhorse.message WHERE queue = source AND due_at IS NOT NULL
        ORDER BY due_at LIMIT 1;
        IF next_due <= now() THEN
            -- In batches: a million tasks for midnight must not stall the worker that sees them first.
            IF workhorse.make_ready(ARRAY(
                SELECT id FROM workhorse.message WHERE queue = source AND due_at <= now()
                ORDER BY due_at LIMIT 500 FOR UPDATE SKIP LOCKED)) = 500
            THEN
                -- More are overdue, and an urgent one among them must not wait for all that were due before it.
                PERFORM workhorse.make_ready(workhorse.due_by_priority(source, 250));
            END IF;
            SELECT due_at INTO next_due FROM workhorse.message WHERE queue = source AND due_at IS NOT NULL
            ORDER BY due_at LIMIT 1;
        END IF;
        has_resumed := source = ANY (resumed);
        due_in := CASE WHEN has_resumed THEN 0 ELSE
            date_part('epoch', nullif(least(next_due, next_resume), 'infinity')) - date_part('epoch', clock_timestamp()) END;
        awaits_ending := false;
        IF has_blocked THEN
            awaits_ending := EXISTS (SELECT FROM workhorse.awaiting_ending(source));
        END IF;
        ready := false;
        has_limited := false;
        needing := NULL;
        IF settings.paused IS NOT TRUE THEN
            needing := needs -> source;
            PERFORM FROM workhorse.message WHERE queue = source AND consumer IS NULL AND due_at IS NULL
            ORDER BY priority DESC LIMIT 1;
            ready := FOUND;
            IF next_due IS NOT NULL THEN
                PERFORM FROM workhorse.limit_backlog WHERE queue = source AND waits_on IS NULL
                ORDER BY priority DESC, turn_at DESC LIMIT 1;
                has_limited := FOUND;
            END IF;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;
