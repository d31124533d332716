-- Removes one batch of rows that hold no key. Returns true when there is more to do.
CREATE FUNCTION workhorse.prune_unique_keys(batch integer)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    keys text[] COLLATE "C";
    ended_tasks integer;
BEGIN
    SET LOCAL synchronous_commit = off;
    keys := ARRAY(
        SELECT key FROM workhorse.unique_key WHERE check_at <= now() ORDER BY check_at LIMIT batch FOR UPDATE SKIP LOCKED);
    DELETE FROM workhorse.unique_key held WHERE key = ANY (keys) AND NOT workhorse.holds_key(held);
    -- The longer a task has waited, the less often it is looked at.
    UPDATE workhorse.unique_key SET check_at = now() + greatest(interval '10 minutes', now() - taken_at)
    WHERE key = ANY (keys);
    DELETE FROM workhorse.unique_task WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM workhorse.unique_task WHERE ended LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS ended_tasks = ROW_COUNT;
    RETURN batch IN (cardinality(keys), ended_tasks);
END $$;
