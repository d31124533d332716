-- Gives `claimant` the messages that one of the pick_* functions has locked, and returns them.
-- With a null `claimant` it deletes them instead (Kombu's no_ack). With `obeys_pauses` it sets aside those that are
-- paused, and returns them as blocked on that, so that the caller knows how far it has come.
CREATE FUNCTION workhorse.claim(claimant uuid, source text, picked bigint[], obeys_pauses boolean DEFAULT true)
RETURNS TABLE(id bigint, priority smallint, redelivered boolean, losses integer, isolated boolean,
    deferrals integer, deferred_for float8, age float8, expired boolean, revoked boolean, blocked_on text,
    task text, task_id text, envelope text, body bytea, slot_keys text[], is_made_due boolean, tags text[])
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    paused bigint[];
BEGIN
    IF picked = '{}' THEN
        RETURN;
    ELSIF claimant IS NULL THEN
        RETURN QUERY
        DELETE FROM workhorse.message WHERE id = ANY (picked)
        RETURNING id, priority, redelivered, 0, false, 0, 0::float8, date_part('epoch', now() - enqueued_at),
            (now() - enqueued_at > (SELECT message_ttl FROM workhorse.queue WHERE name = source)) IS TRUE,
            NULL::boolean, NULL::text, task, task_id, envelope, body, NULL::text[], made_due, tags COLLATE "default";
    ELSE
        IF obeys_pauses AND EXISTS (SELECT FROM workhorse.pause) THEN
            -- A message that is only to be ended is not held up. One without its Ordered key first gets that, and so its place.
            SELECT array_agg(id) INTO paused FROM workhorse.message m
            WHERE id = ANY (picked) AND NOT isolated AND workhorse.awaits_ending(blocked_on) IS NOT TRUE
              AND (order_limit IS NULL OR limit_keys IS NOT NULL)
              AND workhorse.pause_of(id, task, mapped_task, tags, queue, priority) IS NOT NULL
              AND (SELECT r.revoked_at >= m.enqueued_at FROM workhorse.revocation r WHERE r.task_id = m.task_id) IS NOT TRUE;
        END IF;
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
            CASE WHEN id = ANY (paused) THEN 'paused' ELSE blocked_on END, task, task_id, envelope, body,
            CASE WHEN limit_keys IS NOT NULL THEN
                ARRAY(SELECT key FROM workhorse.limit_slot WHERE message_id = m.id AND free_at IS NULL) COLLATE "default"
            END, made_due, tags COLLATE "default";
        IF paused IS NOT NULL THEN
            PERFORM workhorse.set_aside(claimant, paused, true);
        END IF;
    END IF;
END $$;
