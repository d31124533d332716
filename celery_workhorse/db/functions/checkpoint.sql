-- Replaces the call of a message that `holder` is running. Returns 'saved'; 'cancelled' if it is saved and has been
-- revoked; 'lost' if the claim is gone; and 'stale' if the version was chosen from an outdated policy.
-- It now comes again after a crash, so it needs the last three arguments of `start` also with early ack.
CREATE FUNCTION workhorse.checkpoint(holder uuid, message_id bigint, task_name text, new_version text,
    new_envelope text, new_body bytea, selection bigint, is_progress boolean,
    attempt integer, parent text, root text)
RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_revoked boolean;
BEGIN
    IF selection IS NOT NULL THEN
        IF selection <> coalesce((SELECT revision FROM workhorse.contract_policy WHERE task = task_name), 0) THEN
            RETURN 'stale';
        END IF;
    END IF;
    -- No indexed column changes, so the old versions of the row are pruned without a vacuum.
    UPDATE workhorse.message m
    SET task = task_name, contract_version = new_version, envelope = new_envelope, body = new_body,
        checkpointed_at = clock_timestamp(), acked_early = false,
        started_attempt = attempt, started_parent = parent, started_root = root,
        -- Otherwise a task that saves the same call and then kills its worker would come again for ever.
        losses = CASE WHEN is_progress THEN 0 ELSE losses END, isolated = isolated AND NOT is_progress
    WHERE id = message_id AND (consumer = holder) IS TRUE
    RETURNING (SELECT r.revoked_at >= m.enqueued_at FROM workhorse.revocation r WHERE r.task_id = m.task_id)
    INTO is_revoked;
    RETURN CASE WHEN NOT FOUND THEN workhorse.confirmed('lost') WHEN is_revoked THEN 'cancelled' ELSE 'saved' END;
END $$;
