-- The blocked rows whose ending a worker of this queue can write. Those with no queue are anyone's.
-- Only message_blocked has this order. Without it, a plan made on stale statistics reads every blocked row.
CREATE OR REPLACE FUNCTION workhorse.awaiting_ending_v2(source text) RETURNS SETOF bigint
LANGUAGE sql STABLE AS $$
    SELECT id FROM unnest(ARRAY['worker_lost', 'finish_on']) reason, LATERAL (
        SELECT id FROM workhorse.message WHERE due_at = 'infinity' AND blocked_on = reason AND queue = source
        ORDER BY priority, id LIMIT 100) own
    UNION ALL
    SELECT id FROM unnest(ARRAY['unroutable', 'chord_too_large']) reason, LATERAL (
        -- A range, so that the order begins with blocked_on and message_scheduled cannot give a part of it.
        SELECT id FROM workhorse.message WHERE due_at = 'infinity' AND blocked_on BETWEEN reason AND reason
        ORDER BY blocked_on, queue, priority, id LIMIT 100) anyones
$$;

-- The poll. Makes due messages ready, and tells of each queue whether it is worth a claim.
-- It does not use min(due_at), which on stale statistics reads every scheduled and blocked row.
CREATE OR REPLACE FUNCTION workhorse.peek_v2(queues text[])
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
        SELECT due_at INTO next_due FROM workhorse.message WHERE queue = source AND due_at IS NOT NULL
        ORDER BY due_at LIMIT 1;
        IF next_due <= now() THEN
            -- In batches: a million tasks for midnight must not stall the worker that sees them first.
            -- A task's wait is counted from its ETA, but a deferral is a part of the wait.
            UPDATE workhorse.message
            SET due_at = NULL,
                enqueued_at = CASE WHEN deferrals = 0 THEN greatest(due_at, enqueued_at) ELSE enqueued_at END
            WHERE id = ANY (ARRAY(
                SELECT id FROM workhorse.message WHERE queue = source AND due_at <= now()
                ORDER BY due_at LIMIT 500 FOR UPDATE SKIP LOCKED));
            SELECT due_at INTO next_due FROM workhorse.message WHERE queue = source AND due_at IS NOT NULL
            ORDER BY due_at LIMIT 1;
        END IF;
        due_in := date_part('epoch', nullif(next_due, 'infinity')) - date_part('epoch', clock_timestamp());
        PERFORM FROM workhorse.message WHERE queue = source AND consumer IS NULL AND due_at IS NULL
        ORDER BY priority DESC LIMIT 1;
        ready := FOUND AND settings.paused IS NOT TRUE;
        awaits_ending := EXISTS (SELECT FROM workhorse.awaiting_ending_v2(source));
        RETURN NEXT;
    END LOOP;
END $$;
