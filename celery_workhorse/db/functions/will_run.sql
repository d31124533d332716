-- Whether a unique task's message runs or is yet to run, and is not only waiting to be ended. `since` is when the
-- task took its key or the message was enqueued, whichever came first: a revoke also reaches a later retry.
CREATE FUNCTION workhorse.will_run(id text, since timestamptz, expires_at timestamptz, blocked_on text,
    claimed_at timestamptz, started_at timestamptz, checkpointed_at timestamptz)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (workhorse.awaits_ending(blocked_on) AND blocked_on <> 'finish_on') IS NOT TRUE
        -- A started task runs on past its expiry, also after an interruption.
        AND (checkpointed_at IS NULL AND expires_at <= CASE WHEN started_at IS NULL THEN statement_timestamp()
                                                            ELSE least(claimed_at, started_at) END) IS NOT TRUE
        AND NOT EXISTS (SELECT FROM workhorse.revocation WHERE task_id = id AND revoked_at >= since);
END $$;
