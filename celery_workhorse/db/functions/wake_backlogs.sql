-- Wakes the first backlog of each queue and priority that waits on a key, and returns their queues.
-- The claim that takes such a backlog wakes the next, for as long as the key has slots.
-- Under an Ordered key, only the backlog of the first call can go on.
CREATE FUNCTION workhorse.wake_backlogs(free_key text)
RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    backlog record;
    oldest record;
    places tid[];
    queues text[];
BEGIN
    IF free_key ^@ 'o' THEN
        SELECT * INTO backlog FROM workhorse.first_in_order(free_key);
        UPDATE workhorse.limit_backlog SET waits_on = NULL
        WHERE limit_keys = backlog.its_keys AND (waits_on = free_key AND queue = backlog.source AND priority = backlog.level) IS TRUE;
        RETURN CASE WHEN FOUND THEN ARRAY[backlog.source] END;
    END IF;
    SELECT '' AS queue, (-1)::smallint AS priority INTO backlog;
    LOOP
        SELECT queue, priority, turn_at, ctid AS place INTO backlog FROM workhorse.limit_backlog
        WHERE waits_on = free_key AND (queue, priority) > (backlog.queue, backlog.priority)
        ORDER BY queue, priority, turn_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF places IS NULL THEN
            oldest := backlog;
        ELSIF backlog.turn_at < oldest.turn_at THEN
            oldest := backlog;
        END IF;
        places := places || backlog.place;
        queues := queues || backlog.queue;
    END LOOP;
    IF places IS NOT NULL THEN
        -- The queue whose turn it is gets a head start. Otherwise the worker that freed the slot always wins it.
        UPDATE workhorse.limit_backlog
        SET waits_on = NULL,
            woken_at = CASE WHEN queue = oldest.queue THEN now() ELSE clock_timestamp() + interval '25 ms' END
        WHERE ctid = ANY (places);
    END IF;
    RETURN queues;
END $$;
