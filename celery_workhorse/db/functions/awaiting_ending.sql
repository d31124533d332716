-- The blocked rows whose ending a worker of this queue can write. Those with no queue are anyone's.
-- Only message_blocked has this order. Without it, a plan made on stale statistics reads every blocked row.
CREATE FUNCTION workhorse.awaiting_ending(source text)
RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT id FROM unnest(ARRAY['worker_lost', 'finish_on']) reason, LATERAL (
        SELECT id FROM workhorse.message
        WHERE due_at = 'infinity' AND blocked_on = reason AND blocked_value = '{}' AND queue = source
        ORDER BY priority, id LIMIT 100) own
    UNION ALL
    SELECT id FROM unnest(ARRAY['unroutable', 'chord_too_large']) reason, LATERAL (
        -- A range, so that the order begins with blocked_on and message_scheduled cannot give a part of it.
        SELECT id FROM workhorse.message WHERE due_at = 'infinity' AND blocked_on BETWEEN reason AND reason
        ORDER BY blocked_on, blocked_value, queue, priority, id LIMIT 100) anyones
$$;
