-- Locks for a claim the messages of one need and priority, from `first_id` on, that have been blocked for at
-- least `seconds`.
CREATE FUNCTION workhorse.pick_needing(source text, wanted integer, max_bytes bigint, reason text, value text[],
    level smallint, first_id bigint, seconds float8)
RETURNS bigint[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF (SELECT paused FROM workhorse.queue WHERE name = source) THEN
        RETURN '{}';
    END IF;
    RETURN (
        SELECT workhorse.within_bytes(array_agg(id), array_agg(size), max_bytes) FROM (
            -- A range, not `priority = level`, so that the primary key cannot give this order.
            SELECT id, first_deferred_at, octet_length(body) AS size FROM workhorse.message
            WHERE due_at = 'infinity' AND blocked_on = reason AND blocked_value = value COLLATE "C" AND queue = source
              AND priority <= level AND (priority, id) >= (level, first_id)
            ORDER BY priority, id LIMIT wanted FOR UPDATE SKIP LOCKED) locked
        WHERE date_part('epoch', now() - first_deferred_at) >= seconds);
END $$;
