-- Blocks a message that `holder` has claimed. Unless `alike` is null, also those of the next ready ones that have
-- the same task and version, and that text in their envelope. So a backlog is set aside a thousand at a time, and is
-- not delivered one by one.
CREATE FUNCTION workhorse.block(holder uuid, message_id bigint, reason text, value text[], alike text,
    wake boolean)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    own record;
    others bigint[];
BEGIN
    SET LOCAL synchronous_commit = off;
    -- Two workers that each meet only one of a message's two needs would pass it to and fro without rest.
    UPDATE workhorse.message
    SET consumer = NULL, claimed_at = NULL, isolated = false, deferrals = deferrals + 1,
        first_deferred_at = coalesce(first_deferred_at, now()),
        due_at = CASE WHEN deferrals % 8 = 7 THEN now() + interval '15 s' ELSE 'infinity' END,
        blocked_on = CASE WHEN deferrals % 8 <> 7 THEN reason END,
        blocked_value = CASE WHEN deferrals % 8 <> 7 THEN value ELSE '{}' END
    WHERE id = message_id AND (consumer = holder) IS TRUE
    RETURNING queue, priority, task, contract_version INTO own;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    IF alike IS NOT NULL THEN
        others := ARRAY(
            SELECT id FROM (
                SELECT id, task, task_id, contract_version, envelope FROM workhorse.message
                WHERE queue = own.queue AND consumer IS NULL AND due_at IS NULL AND priority <= own.priority
                  AND (priority, id) > (own.priority, message_id)
                ORDER BY priority, id LIMIT 1000) next
            WHERE task = own.task AND contract_version IS NOT DISTINCT FROM own.contract_version
              AND (alike = '' OR strpos(envelope, alike) > 0)
              -- Any worker can end a revoked one.
              AND (SELECT true FROM workhorse.revocation r WHERE r.task_id = next.task_id) IS NULL);
        -- The expression keeps the planner on the primary key.
        others := ARRAY(
            SELECT id FROM workhorse.message WHERE id = ANY (others) AND (consumer IS NULL AND due_at IS NULL) IS TRUE
            FOR UPDATE SKIP LOCKED);
        UPDATE workhorse.message
        SET due_at = 'infinity', blocked_on = reason, blocked_value = value,
            first_deferred_at = coalesce(first_deferred_at, now())
        WHERE id = ANY (others);
    END IF;
    IF wake THEN
        PERFORM pg_notify(workhorse.channel(own.queue), 'scheduled');
    END IF;
END $$;
