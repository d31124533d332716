-- Locks about `wanted` scheduled messages that are due, with a share for each priority, the earliest of each first.
CREATE FUNCTION workhorse.due_by_priority(source text, wanted integer)
RETURNS bigint[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    level smallint := -1;
    earliest timestamptz;
    levels smallint[] := '{}';
BEGIN
    LOOP
        SELECT priority, due_at INTO level, earliest FROM workhorse.message
        WHERE queue = source AND due_at < 'infinity' AND priority > level ORDER BY priority, due_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF earliest <= now() THEN
            levels := levels || level;
        END IF;
    END LOOP;
    RETURN ARRAY(
        SELECT id FROM unnest(levels) one, LATERAL (
            -- A range, so that message_scheduled cannot give this order.
            SELECT id FROM workhorse.message
            WHERE queue = source AND due_at < 'infinity' AND due_at <= now() AND priority BETWEEN one AND one
            ORDER BY priority, due_at LIMIT wanted / greatest(1, cardinality(levels)) + 1 FOR UPDATE SKIP LOCKED) due);
END $$;
