-- Removes one batch of expired results, groups and chords. Returns true when there is more to do.
CREATE FUNCTION workhorse.prune_results(batch integer)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    results integer;
    groups integer;
    histories integer;
    chords text[];
BEGIN
    SET LOCAL synchronous_commit = off;
    IF NOT pg_try_advisory_xact_lock(hashtextextended('workhorse.prune_results', 0)) THEN
        RETURN false;
    END IF;
    DELETE FROM workhorse.result WHERE task_id = ANY (ARRAY(
        SELECT task_id FROM workhorse.result WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS results = ROW_COUNT;
    DELETE FROM workhorse.result_group WHERE group_id = ANY (ARRAY(
        SELECT group_id FROM workhorse.result_group WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS groups = ROW_COUNT;
    DELETE FROM workhorse.chord_history WHERE group_id = ANY (ARRAY(
        SELECT group_id FROM workhorse.chord_history WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS histories = ROW_COUNT;
    chords := ARRAY(
        SELECT group_id FROM workhorse.chord WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED);
    -- A failed chord is kept for another hour as long as one of its dead letters is.
    UPDATE workhorse.chord c SET expires_at = now() + interval '1 hour'
    WHERE group_id = ANY (chords) AND state = 'kept' AND (
        SELECT true FROM workhorse.chord_failure f WHERE f.group_id = c.group_id
          AND (SELECT true FROM workhorse.dead_letter d WHERE d.task_id = f.task_id LIMIT 1)
        LIMIT 1);
    PERFORM workhorse.delete_chords(ARRAY(
        SELECT group_id FROM workhorse.chord WHERE group_id = ANY (chords) AND (expires_at <= now()) IS TRUE));
    RETURN greatest(results, groups, histories, cardinality(chords)) = batch;
END $$;
