-- Removes one batch each of old dead letters and history. Returns true when there is more to do.
CREATE FUNCTION workhorse.prune_history(batch integer)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    removed integer;
    most integer := 0;
    kept record;
    first_id bigint;
    last_id bigint;
BEGIN
    SET LOCAL synchronous_commit = off;
    IF NOT pg_try_advisory_xact_lock(hashtextextended('workhorse.prune', 0)) THEN
        RETURN false;
    END IF;

    -- A worker's wish counts for a day after it was last seen, so that a restart deletes nothing.
    -- A queue keeps its last one for as long as no other worker comes.
    -- Containers bring a new name at each start, so a wish that another worker repeats goes as soon as the metrics
    -- no longer ask for its host.
    DELETE FROM workhorse.retention WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM (
            SELECT ctid, queue, seen_at, max(seen_at) OVER (PARTITION BY queue) AS queue_seen_at,
                max(seen_at) OVER (PARTITION BY queue, dead_letter_days, history_days, history_rows) AS wish_seen_at
            FROM workhorse.retention) r
        WHERE seen_at < least(wish_seen_at, now() - interval '3 hours') OR seen_at < queue_seen_at - interval '1 day'
           OR seen_at < now() - interval '1 day'
              AND NOT EXISTS (SELECT FROM workhorse.dead_letter WHERE queue = r.queue OFFSET 0)));

    -- A dead letter that holds an Ordered key stays, or the later calls would run as if it had succeeded.
    FOR kept IN
        SELECT queue, max(dead_letter_days) AS days FROM workhorse.retention
        GROUP BY queue HAVING max(dead_letter_days) < 'Infinity'
    LOOP
        DELETE FROM workhorse.dead_letter WHERE id = ANY (ARRAY(
            SELECT id FROM workhorse.dead_letter d WHERE queue = kept.queue
              AND (SELECT true FROM workhorse.ordered_call WHERE letter_id = d.id LIMIT 1) IS NULL
            ORDER BY queue, id LIMIT batch))
          AND (died_at < now() - kept.days * interval '1 day') IS TRUE;
        GET DIAGNOSTICS removed = ROW_COUNT;
        most := greatest(most, removed);
    END LOOP;

    -- No worker speaks for the other queues, so they get the default or the longest wish.
    SELECT greatest(14, max(dead_letter_days)) AS days INTO kept FROM workhorse.retention;
    IF kept.days < 'Infinity' THEN
        DELETE FROM workhorse.dead_letter WHERE id = ANY (ARRAY(
            SELECT id FROM workhorse.dead_letter d WHERE died_at < now() - kept.days * interval '1 day'
              AND (SELECT true FROM workhorse.ordered_call WHERE letter_id = d.id LIMIT 1) IS NULL
            ORDER BY died_at LIMIT batch FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS removed = ROW_COUNT;
        most := greatest(most, removed);
    END IF;

    SELECT max(history_days) AS days, max(history_rows) AS n INTO kept
    FROM workhorse.retention WHERE seen_at > now() - interval '1 day';
    SELECT min(id), max(id) INTO first_id, last_id FROM workhorse.attempt;
    -- Ids rise with time, so only the first few rows are read.
    DELETE FROM workhorse.attempt WHERE id >= first_id AND id < first_id + batch
      AND (id <= last_id - kept.n OR finished_at < now() - kept.days * interval '1 day');
    GET DIAGNOSTICS removed = ROW_COUNT;
    -- Ids have gaps, so a short batch does not mean that it was the last.
    IF removed > 0 AND NOT EXISTS (SELECT FROM workhorse.attempt WHERE id >= first_id AND id < first_id + batch) THEN
        most := batch;
    END IF;

    -- Left when a queue is purged.
    DELETE FROM workhorse.finish_record f WHERE NOT EXISTS (SELECT FROM workhorse.message WHERE id = f.message_id);
    RETURN most >= batch;
END $$;
