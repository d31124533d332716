-- Gives `claimant` the messages that one of the pick_* functions has locked, and returns them.
-- With a null `claimant` it deletes them instead (Kombu's no_ack).
CREATE FUNCTION workhorse.claim(claimant uuid, source text, picked bigint[])
RETURNS TABLE(id bigint, priority smallint, redelivered boolean, losses integer, isolated boolean,
    deferrals integer, deferred_for float8, age float8, expired boolean, revoked boolean, blocked_on text,
    task text, task_id text, envelope text, body bytea, slot_keys text[])
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    IF picked = '{}' THEN
        RETURN;
    ELSIF claimant IS NULL THEN
        RETURN QUERY
        DELETE FROM workhorse.message WHERE id = ANY (picked)
        RETURNING id, priority, redelivered, 0, false, 0, 0::float8, date_part('epoch', now() - enqueued_at),
            (now() - enqueued_at > (SELECT message_ttl FROM workhorse.queue WHERE name = source)) IS TRUE,
            NULL::boolean, NULL::text, task, task_id, envelope, body, NULL::text[];
    ELSE
        RETURN QUERY
        UPDATE workhorse.message m
        SET consumer = claimant, claimed_at = now(), due_at = NULL, blocked_value = '{}',
            blocked_on = CASE WHEN workhorse.awaits_ending(blocked_on) THEN blocked_on END
        WHERE id = ANY (picked)
        RETURNING id, priority, redelivered, losses, isolated, deferrals,
            coalesce(date_part('epoch', now() - first_deferred_at), 0), date_part('epoch', now() - enqueued_at),
            -- One that has a checkpoint has started in time.
            (now() - enqueued_at > (SELECT message_ttl FROM workhorse.queue WHERE name = source)) IS TRUE
                AND checkpointed_at IS NULL,
            -- False if the id was revoked before this message was sent, and null if it never was.
            (SELECT r.revoked_at >= m.enqueued_at FROM workhorse.revocation r WHERE r.task_id = m.task_id),
            blocked_on, task, task_id, envelope, body,
            CASE WHEN limit_keys IS NOT NULL THEN
                ARRAY(SELECT key FROM workhorse.limit_slot WHERE message_id = m.id AND free_at IS NULL) COLLATE "default"
            END;
    END IF;
END $$;
