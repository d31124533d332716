-- Whether a claimed message is still the first of its Ordered keys. An earlier call whose producer could not work out
-- its key may have got one since the claim, or may be about to.
CREATE FUNCTION workhorse.is_its_turn(own_id bigint)
RETURNS boolean LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM workhorse.ordered_call own
        WHERE message_id = own_id AND (SELECT true FROM workhorse.task_limit WHERE id = left(own.key, 12)) AND (
            (SELECT place FROM workhorse.ordered_call WHERE key = own.key ORDER BY place LIMIT 1) < own.place
            OR (SELECT id FROM workhorse.message
                WHERE order_limit = left(own.key, 12) AND limit_keys IS NULL
                  AND (due_at IS NULL OR due_at = 'infinity' AND blocked_on <> 'paused')
                ORDER BY order_limit, id LIMIT 1) < own.place));
END $$;
