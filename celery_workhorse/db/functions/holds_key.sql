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
        SELECT FROM workhorse.message m
        WHERE task_id = held.task_id
          AND workhorse.will_run(
              task_id, least(enqueued_at, held.taken_at), held.expires_at, blocked_on, claimed_at, started_at,
              checkpointed_at)
          AND (NOT held.debounced OR consumer IS NULL AND unique_keys IS NOT NULL AND started_at IS NULL));
END $$;
