-- Blocks claims of `holder` that a pause holds. With `and_next`, also the paused ones among the next thousand that wait
-- as the last of them did. So a pause itself touches no message, and a backlog is not claimed one by one.
-- The time that a message has waited for another worker begins anew, so that a pause cannot run it out.
CREATE FUNCTION workhorse.set_aside(holder uuid, ids bigint[], and_next boolean)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan
SET enable_sort = off AS $$
DECLARE
    own record;
    others bigint[] := '{}';
BEGIN
    IF and_next THEN
        SELECT id, queue, priority, limit_keys INTO own FROM workhorse.message WHERE id = ids[cardinality(ids)];
        IF own.limit_keys IS NULL THEN
            others := ARRAY(
                SELECT id FROM workhorse.message
                WHERE queue = own.queue AND consumer IS NULL AND due_at IS NULL AND priority <= own.priority
                  AND (priority, id) > (own.priority, own.id)
                ORDER BY priority, id LIMIT 1000);
        ELSE
            -- The keys of one limit begin alike, so these are mostly calls of the same task.
            others := ARRAY(
                SELECT id FROM workhorse.message
                WHERE due_at = 'infinity' AND blocked_on = 'limit' AND blocked_value >= ARRAY[own.limit_keys] COLLATE "C"
                ORDER BY blocked_value, queue, priority, id LIMIT 1000);
        END IF;
        -- The expressions keep the planner on the primary key.
        others := ARRAY(
            SELECT id FROM workhorse.message m
            WHERE id = ANY (others) AND (consumer IS NULL AND (due_at IS NULL OR blocked_on = 'limit') AND NOT isolated) IS TRUE
              -- As in claim.
              AND (order_limit IS NULL OR limit_keys IS NOT NULL)
              AND (SELECT true FROM workhorse.pause p WHERE workhorse.pause_matches(p.names, p.tags, m.task, m.mapped_task, m.tags) LIMIT 1)
              -- Any worker can end a revoked one.
              AND (SELECT true FROM workhorse.revocation r WHERE r.task_id = m.task_id) IS NULL
            FOR UPDATE SKIP LOCKED);
    END IF;
    UPDATE workhorse.message m
    SET consumer = NULL, claimed_at = NULL, isolated = false, first_deferred_at = NULL,
        due_at = 'infinity', blocked_on = 'paused', blocked_value = ARRAY[coalesce(held.pause, '')]
    FROM (
        SELECT id, consumer, workhorse.pause_of(id, task, mapped_task, tags, queue, priority) AS pause
        FROM workhorse.message WHERE id = ANY (ids || others) OFFSET 0) held
    WHERE m.id = held.id AND CASE WHEN m.id = ANY (ids) THEN m.consumer = holder ELSE held.pause IS NOT NULL END;
END $$;
