-- The poll. An idle worker makes one each second, so one look at the indexes settles the usual case: the
-- queues are declared, and nothing is scheduled, blocked or to be swept. The rows are those of the two functions
-- that see to any other case.
CREATE FUNCTION workhorse.peek_v4(queues text[], limit_seconds float8)
RETURNS TABLE (
    source text, declared boolean, ready boolean, due_in float8, awaits_ending boolean, needing json,
    can_claim boolean, can_sweep boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_usual boolean;
    is_paused boolean;
    next_due timestamptz;
    others text[];
BEGIN
    -- Any worker sees to these, whatever its queues. For the ranges, see awaiting_ending_v2.
    IF (SELECT true FROM workhorse.message WHERE due_at = 'infinity' AND blocked_on BETWEEN 'chord_too_large' AND 'chord_too_large'
        ORDER BY blocked_on, queue, priority, id LIMIT 1)
    OR (SELECT true FROM workhorse.message WHERE due_at = 'infinity' AND blocked_on BETWEEN 'unroutable' AND 'unroutable'
        ORDER BY blocked_on, queue, priority, id LIMIT 1)
    OR (SELECT true FROM workhorse.limit_slot WHERE free_at <= now() ORDER BY free_at LIMIT 1) THEN
        others := queues;
    ELSE
        declared := true;
        awaits_ending := false;
        can_claim := false;
        can_sweep := false;
        FOREACH source IN ARRAY queues LOOP
            SELECT (used_at + idle_limit / 3 < now()) IS NOT TRUE, paused,
                (SELECT due_at FROM workhorse.message WHERE queue = source AND due_at IS NOT NULL ORDER BY due_at LIMIT 1),
                (SELECT true FROM workhorse.message WHERE queue = source AND consumer IS NULL AND due_at IS NULL
                 ORDER BY priority DESC LIMIT 1) IS TRUE
            INTO is_usual, is_paused, next_due, ready FROM workhorse.queue WHERE name = source;
            IF is_usual AND next_due IS NULL THEN
                ready := ready AND NOT is_paused;
                RETURN NEXT;
            ELSE
                others := others || source;
            END IF;
        END LOOP;
    END IF;
    IF others IS NOT NULL THEN
        RETURN QUERY SELECT * FROM workhorse.peek_v3(others, limit_seconds) p, workhorse.peek_limits_v3(p.source);
    END IF;
END $$;
