-- The first blocked message of each need and priority in some queues. It reads one index entry for each.
CREATE FUNCTION workhorse.first_needing(queues text[])
RETURNS TABLE(reason text, value text[], source text, level smallint, first_id bigint, seconds float8)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    FOREACH reason IN ARRAY workhorse.need_reasons() LOOP
        SELECT '{}', '', 0 INTO value, source, level;
        LOOP
            SELECT blocked_value, queue, priority, id, date_part('epoch', now() - first_deferred_at)
            INTO value, source, level, first_id, seconds FROM workhorse.message
            WHERE due_at = 'infinity' AND blocked_on = reason
              AND (blocked_value, queue, priority) > (value COLLATE "C", source, level)
            ORDER BY blocked_value, queue, priority, id LIMIT 1;
            EXIT WHEN NOT FOUND;
            IF source = ANY (queues) THEN
                RETURN NEXT;
            END IF;
        END LOOP;
    END LOOP;
END $$;
