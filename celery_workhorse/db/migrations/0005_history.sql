-- The history of attempts, their per-minute totals, and how long things are kept.

CREATE TABLE workhorse.attempt (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    enqueued_at timestamptz NOT NULL,
    -- Null if the task ended without running.
    started_at timestamptz,
    finished_at timestamptz NOT NULL,
    attempt integer NOT NULL,
    task text NOT NULL,
    task_id text,
    contract_version text,
    queue text NOT NULL,
    worker text,
    parent_id text,
    root_id text,
    outcome text NOT NULL,
    error_type text,
    -- JSON text of [args, kwargs], redacted and at most 1 KB. Bytes, so that any encoding can hold it.
    arguments bytea
) WITH (autovacuum_vacuum_scale_factor = 0.1, vacuum_truncate = false);
-- Task ids are random, so each insert dirties another page. A hash index has a third of a B-tree's pages.
CREATE INDEX attempt_task_id ON workhorse.attempt USING hash (task_id);

-- Attempts that are not in the totals yet. Workers only append here, so they never wait for each other.
CREATE TABLE workhorse.uncounted_attempt (
    finished_at timestamptz NOT NULL,
    run_seconds float8,
    wait_seconds float8,
    task text NOT NULL,
    -- Empty for a task without a contract, because it becomes part of a key.
    contract_version text NOT NULL,
    queue text NOT NULL,
    outcome text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

CREATE TABLE workhorse.attempt_total (
    minute timestamptz NOT NULL,
    task text NOT NULL,
    contract_version text NOT NULL,
    queue text NOT NULL,
    outcome text NOT NULL,
    attempts bigint NOT NULL,
    run_seconds float8 NOT NULL,
    wait_seconds float8 NOT NULL,
    run_histogram bigint[] NOT NULL,
    wait_histogram bigint[] NOT NULL
);
-- On a digest, because the names together can be longer than an index entry may be.
CREATE UNIQUE INDEX attempt_total_key ON workhorse.attempt_total
    (minute, md5(task), md5(contract_version), md5(queue), outcome);

-- What each worker asks to be kept, for each queue that it consumes. Infinity keeps for ever.
CREATE TABLE workhorse.retention (
    queue text NOT NULL,
    hostname text NOT NULL,
    dead_letter_days float8 NOT NULL,
    history_days float8 NOT NULL,
    history_rows bigint NOT NULL,
    seen_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (queue, hostname)
);

-- The sensitive keys that have been removed from a task's history, and how far that has come.
CREATE TABLE workhorse.history_redaction (
    task text PRIMARY KEY,
    sensitive text NOT NULL,
    next_id bigint NOT NULL,
    last_id bigint NOT NULL
);


-- The upper bounds of the histograms' buckets, in seconds. One more bucket holds all that is longer.
CREATE FUNCTION workhorse.histogram_bounds() RETURNS float8[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT '{0.001,0.005,0.01,0.025,0.05,0.075,0.1,0.25,0.5,0.75,1,2.5,5,7.5,10,30,60,300,900,3600}'::float8[]
$$;

-- A histogram with `attempts` in one bucket, counted from 0. A null bucket gives all zeros.
CREATE FUNCTION workhorse.histogram(bucket integer, attempts bigint) RETURNS bigint[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(
        SELECT CASE WHEN n = bucket THEN attempts ELSE 0 END
        FROM generate_series(0, cardinality(workhorse.histogram_bounds())) n)
$$;

CREATE FUNCTION workhorse.add_histograms(first bigint[], second bigint[]) RETURNS bigint[]
LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT ARRAY(SELECT a + b FROM unnest(first, second) pair (a, b))
$$;

CREATE AGGREGATE workhorse.sum_histograms(bigint[]) (SFUNC = workhorse.add_histograms, STYPE = bigint[]);

-- The uncounted attempts as rows of attempt_total, with a row for each pair of buckets.
CREATE VIEW workhorse.uncounted_total AS
SELECT minute, task, contract_version, queue, outcome, count(*) AS attempts,
    coalesce(sum(run_seconds), 0) AS run_seconds, coalesce(sum(wait_seconds), 0) AS wait_seconds,
    workhorse.histogram(run_bucket, count(*)) AS run_histogram,
    workhorse.histogram(wait_bucket, count(*)) AS wait_histogram
FROM (
    SELECT *, date_bin('1 minute', finished_at, '2000-01-01Z') AS minute,
        width_bucket(run_seconds, workhorse.histogram_bounds()) AS run_bucket,
        width_bucket(wait_seconds, workhorse.histogram_bounds()) AS wait_bucket
    FROM workhorse.uncounted_attempt
) placed
GROUP BY minute, task, contract_version, queue, outcome, run_bucket, wait_bucket;

CREATE VIEW workhorse.attempts_view AS
SELECT task_id, task, contract_version, queue, worker, attempt, parent_id, root_id,
    enqueued_at, started_at, finished_at, outcome, error_type
FROM workhorse.attempt;

CREATE VIEW workhorse.stats_view AS
SELECT minute, task, nullif(contract_version, '') AS contract_version, queue, outcome,
    sum(attempts)::bigint AS attempts, sum(run_seconds) AS run_seconds, sum(wait_seconds) AS wait_seconds,
    workhorse.sum_histograms(run_histogram) AS run_histogram,
    workhorse.sum_histograms(wait_histogram) AS wait_histogram
FROM (SELECT * FROM workhorse.attempt_total UNION ALL SELECT * FROM workhorse.uncounted_total) total
GROUP BY minute, task, total.contract_version, queue, outcome;


-- Moves the uncounted attempts into the totals. One statement, so each is counted once.
CREATE FUNCTION workhorse.count_attempts_v2() RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    IF NOT pg_try_advisory_xact_lock(hashtextextended('workhorse.count_attempts', 0)) THEN
        RETURN;
    END IF;
    WITH counted AS (DELETE FROM workhorse.uncounted_attempt)
    INSERT INTO workhorse.attempt_total AS t
    SELECT minute, task, contract_version, queue, outcome, sum(attempts), sum(run_seconds), sum(wait_seconds),
        workhorse.sum_histograms(run_histogram), workhorse.sum_histograms(wait_histogram)
    FROM workhorse.uncounted_total GROUP BY minute, task, contract_version, queue, outcome
    ON CONFLICT (minute, md5(task), md5(contract_version), md5(queue), outcome) DO UPDATE
    SET attempts = t.attempts + excluded.attempts,
        run_seconds = t.run_seconds + excluded.run_seconds,
        wait_seconds = t.wait_seconds + excluded.wait_seconds,
        run_histogram = workhorse.add_histograms(t.run_histogram, excluded.run_histogram),
        wait_histogram = workhorse.add_histograms(t.wait_histogram, excluded.wait_histogram);
END $$;

-- Removes one batch each of old dead letters, history and totals. Returns true when there is more to do.
CREATE FUNCTION workhorse.prune_v2(batch integer) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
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
    DELETE FROM workhorse.retention r
    WHERE seen_at < (SELECT max(seen_at) FROM workhorse.retention WHERE queue = r.queue) - interval '1 day'
       OR seen_at < now() - interval '1 day' AND NOT EXISTS (SELECT FROM workhorse.dead_letter WHERE queue = r.queue);

    FOR kept IN
        SELECT queue, max(dead_letter_days) AS days FROM workhorse.retention
        GROUP BY queue HAVING max(dead_letter_days) < 'Infinity'
    LOOP
        DELETE FROM workhorse.dead_letter WHERE id = ANY (ARRAY(
            SELECT id FROM workhorse.dead_letter WHERE queue = kept.queue ORDER BY queue, id LIMIT batch))
          AND (died_at < now() - kept.days * interval '1 day') IS TRUE;
        GET DIAGNOSTICS removed = ROW_COUNT;
        most := greatest(most, removed);
    END LOOP;

    -- No worker speaks for the other queues, so they get the default or the longest wish.
    SELECT greatest(14, max(dead_letter_days)) AS days INTO kept FROM workhorse.retention;
    IF kept.days < 'Infinity' THEN
        DELETE FROM workhorse.dead_letter WHERE id = ANY (ARRAY(
            SELECT id FROM workhorse.dead_letter d WHERE died_at < now() - kept.days * interval '1 day'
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

    DELETE FROM workhorse.attempt_total WHERE minute < now() - interval '30 days' AND minute <= (
        SELECT max(minute) FROM (SELECT minute FROM workhorse.attempt_total ORDER BY minute LIMIT batch) oldest);
    GET DIAGNOSTICS removed = ROW_COUNT;

    -- Left when a queue is purged.
    DELETE FROM workhorse.finish_record f WHERE NOT EXISTS (SELECT FROM workhorse.message WHERE id = f.message_id);
    RETURN greatest(most, removed) >= batch;
END $$;
