-- Makes ready the first messages of each pause that has ended, in these queues, and returns the queues that had some.
-- In batches, as for scheduled messages. Each gets back the place that its id gives it.
CREATE FUNCTION workhorse.resume_paused(queues text[])
RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    value text[] COLLATE "C" := '{}';
    source text := '';
    level smallint := 0;
    resumed text[] := '{}';
BEGIN
    LOOP
        SELECT blocked_value, queue, priority INTO value, source, level FROM workhorse.message
        WHERE due_at = 'infinity' AND blocked_on = 'paused' AND (blocked_value, queue, priority) > (value, source, level)
        ORDER BY blocked_value, queue, priority, id LIMIT 1;
        EXIT WHEN NOT FOUND;
        CONTINUE WHEN source <> ALL (queues) OR EXISTS (SELECT FROM workhorse.pause WHERE id::text = value[1] AND until > now());
        UPDATE workhorse.message SET due_at = NULL, blocked_on = NULL, blocked_value = '{}' WHERE id = ANY (ARRAY(
            SELECT id FROM workhorse.message
            WHERE due_at = 'infinity' AND blocked_on = 'paused' AND blocked_value = value AND queue = source
              AND priority BETWEEN level AND level
            ORDER BY priority, id LIMIT 1000 FOR UPDATE SKIP LOCKED));
        resumed := resumed || source;
    END LOOP;
    RETURN resumed;
END $$;
