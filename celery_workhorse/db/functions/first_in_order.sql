-- The message whose turn it is under an Ordered key, if it waits for its limits. There is none while the first call
-- runs, waits for its retry, is paused or is a dead letter.
CREATE FUNCTION workhorse.first_in_order(order_key text,
    OUT first_id bigint, OUT its_keys text, OUT source text, OUT level smallint)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SELECT id, limit_keys, queue, priority INTO first_id, its_keys, source, level FROM workhorse.message
    WHERE id = (SELECT message_id FROM workhorse.ordered_call WHERE key = order_key ORDER BY place LIMIT 1)
      AND (due_at = 'infinity' AND blocked_on = 'limit') IS TRUE;
END $$;
