-- The id of a pause that holds this message, if there is one. A pause that has ended still holds the calls behind
-- those that it has set aside, until resume_paused has made all of them ready. So they start in their old order.
CREATE FUNCTION workhorse.pause_of(own_id bigint, own_task text, own_mapped text, own_tags text[], source text,
    level smallint)
RETURNS text LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT p.id FROM workhorse.pause p
        WHERE workhorse.pause_matches(p.names, p.tags, own_task, own_mapped, own_tags) AND (until > now() OR (
            -- A range, not `priority = level`, so that the primary key cannot give this order.
            -- All the parameters have the collation of the tags, which is not the index's for a queue.
            SELECT id FROM workhorse.message
            WHERE due_at = 'infinity' AND blocked_on = 'paused' AND blocked_value = ARRAY[p.id::text]
              AND queue = source COLLATE "default" AND priority BETWEEN level AND level
            ORDER BY priority, id LIMIT 1) < own_id)
        LIMIT 1);
END $$;
