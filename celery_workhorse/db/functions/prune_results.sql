-- Removes one batch of expired results, groups and chords. Returns true when there is more to do.
CREATE FUNCTION workhorse.prune_results(batch integer)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    results integer;
    groups integer;
    histories integer;
    erased integer;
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
    -- These are a part of the history, so they also go once its limit of rows has taken their members.
    DELETE FROM workhorse.chord_history WHERE group_id = ANY (ARRAY(
        SELECT group_id FROM (
            SELECT group_id, expires_at, ended_at FROM workhorse.chord_history ORDER BY expires_at LIMIT batch) oldest
        WHERE expires_at <= now() OR ended_at < (SELECT finished_at FROM workhorse.attempt ORDER BY id LIMIT 1)));
    GET DIAGNOSTICS histories = ROW_COUNT;
    DELETE FROM workhorse.erased_task WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM workhorse.erased_task WHERE erased_at < now() - interval '1 hour' ORDER BY erased_at LIMIT batch));
    GET DIAGNOSTICS erased = ROW_COUNT;
    chords := ARRAY(
        SELECT group_id FROM workhorse.chord WHERE expires_at <= now()
        ORDER BY expires_at LIMIT batch FOR UPDATE SKIP LOCKED);
    -- A failed chord is kept as long as one of its dead letters is. The older that is, the later the next look.
    UPDATE workhorse.chord c SET expires_at = coalesce((
        SELECT now() + least(greatest(now() - d.died_at, interval '1 s'), interval '1 hour')
        FROM workhorse.chord_failure f,
            LATERAL (SELECT died_at FROM workhorse.dead_letter WHERE task_id = f.task_id LIMIT 1) d
        WHERE f.group_id = c.group_id LIMIT 1), expires_at)
    WHERE group_id = ANY (chords) AND state = 'kept';
    PERFORM workhorse.delete_chords(ARRAY(
        SELECT group_id FROM workhorse.chord WHERE group_id = ANY (chords) AND (expires_at <= now()) IS TRUE));
    RETURN greatest(results, groups, histories, erased, cardinality(chords)) = batch;
END $$;
