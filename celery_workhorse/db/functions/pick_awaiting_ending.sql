-- Locks for a claim the blocked messages whose ending a worker of this queue can write. One whose finish_on
-- has committed goes through the worker's pool, so it is left to a worker that `has_room` in its prefetch.
CREATE FUNCTION workhorse.pick_awaiting_ending(source text, wanted integer, max_bytes bigint, has_room boolean)
RETURNS bigint[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT workhorse.within_bytes(array_agg(id), array_agg(size), max_bytes) FROM (
            SELECT id, octet_length(body) AS size FROM workhorse.message
            WHERE id = ANY (ARRAY(SELECT workhorse.awaiting_ending(source))) AND consumer IS NULL
              AND (has_room OR blocked_on <> 'finish_on')
            LIMIT wanted FOR UPDATE SKIP LOCKED) locked);
END $$;
