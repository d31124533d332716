-- Whether a call with this key would be a repeat. A retry has the id of its task, so it holds the key too.
CREATE FUNCTION workhorse.holds_key(held workhorse.unique_key)
RETURNS boolean LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_kept boolean := (held.keep_until > statement_timestamp()) IS TRUE;
BEGIN
    IF held.succeeded OR held.started AND NOT is_kept THEN
        RETURN is_kept;
    END IF;
    RETURN EXISTS (
        SELECT FROM workhorse.message m,
            -- A started task runs on past a revoke or its expiry. One that came before its claim has kept
            -- it from starting.
            LATERAL (SELECT CASE WHEN started_at IS NOT NULL THEN least(claimed_at, started_at) END) own (taken_at)
        WHERE task_id = held.task_id
          AND (NOT held.debounced OR consumer IS NULL AND unique_keys IS NOT NULL AND started_at IS NULL)
          AND (workhorse.awaits_ending(blocked_on) AND blocked_on <> 'finish_on') IS NOT TRUE
          AND (held.expires_at <= coalesce(own.taken_at, statement_timestamp())) IS NOT TRUE
          AND NOT EXISTS (
              -- A revoke also reaches a retry that was sent after it.
              SELECT FROM workhorse.revocation r
              WHERE r.task_id = m.task_id AND r.revoked_at >= least(m.enqueued_at, held.taken_at)
                AND r.revoked_at <= coalesce(own.taken_at, 'infinity')));
END $$;
