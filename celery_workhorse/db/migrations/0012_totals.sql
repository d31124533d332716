-- Totals over longer periods, so that a month is quick to read, and counters that pruning does not lower.

-- The sums of attempt_total over longer periods. A key can have several rows, which add up.
CREATE TABLE workhorse.attempt_rollup (
    -- The period's length. All periods of a length are present, up to its latest one.
    seconds integer NOT NULL,
    start timestamptz NOT NULL,
    last_minute timestamptz NOT NULL,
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
CREATE INDEX attempt_rollup_start ON workhorse.attempt_rollup (seconds, start);

-- All the attempts that each host has ended, for Prometheus.
CREATE TABLE workhorse.attempt_counter (
    -- The part of a worker's name after the @. Empty where no worker is known.
    hostname text NOT NULL,
    task text NOT NULL,
    queue text NOT NULL,
    outcome text NOT NULL,
    error_type text NOT NULL,
    attempts bigint NOT NULL,
    -- Exact, because Prometheus would take a sum that rounding has lowered for a restart from zero.
    run_seconds numeric NOT NULL,
    wait_seconds numeric NOT NULL,
    run_histogram bigint[] NOT NULL,
    wait_histogram bigint[] NOT NULL,
    last_finished_at timestamptz NOT NULL
) WITH (fillfactor = 50);
CREATE UNIQUE INDEX attempt_counter_key
    ON workhorse.attempt_counter (md5(hostname), md5(task), md5(queue), outcome, md5(error_type));

DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner)))
        WHERE c.oid = 'workhorse.attempt_total'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON workhorse.attempt_rollup, workhorse.attempt_counter TO %s', given.privilege_type, given.role);
    END LOOP;
END $$;

-- A statement that waits for a lock makes all later ones wait behind it. So give up quickly, and try again.
DO $$
BEGIN
    LOOP
        BEGIN
            -- This lock stops only vacuum, which gives way after a second.
            SET LOCAL lock_timeout = '5s';
            LOCK workhorse.message, workhorse.uncounted_attempt IN SHARE UPDATE EXCLUSIVE MODE;
            SET LOCAL lock_timeout = '150ms';
            -- Locking a view locks the tables under it too, so it is only redefined.
            ALTER VIEW workhorse.uncounted_total ALTER minute DROP DEFAULT;
            -- In the order of an ending, or one could wait here while it keeps a later step from its lock.
            LOCK workhorse.message, workhorse.uncounted_attempt IN ACCESS EXCLUSIVE MODE;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(1);
        END;
    END LOOP;
    SET LOCAL lock_timeout = 0;
END $$;

ALTER TABLE workhorse.uncounted_attempt ADD COLUMN worker text, ADD COLUMN error_type text;

-- The uncounted attempts as rows of attempt_total, with a row for each pair of buckets.
CREATE OR REPLACE VIEW workhorse.uncounted_total AS
SELECT minute, task, contract_version, queue, outcome, count(*) AS attempts,
    coalesce(sum(run_seconds), 0) AS run_seconds, coalesce(sum(wait_seconds), 0) AS wait_seconds,
    workhorse.histogram(run_bucket, count(*)) AS run_histogram,
    workhorse.histogram(wait_bucket, count(*)) AS wait_histogram
FROM (
    SELECT task, contract_version, queue, outcome, run_seconds, wait_seconds,
        date_bin('1 minute', finished_at, '2000-01-01Z') AS minute,
        width_bucket(run_seconds, workhorse.histogram_bounds()) AS run_bucket,
        width_bucket(wait_seconds, workhorse.histogram_bounds()) AS wait_bucket
    FROM workhorse.uncounted_attempt
) placed
GROUP BY minute, task, contract_version, queue, outcome, run_bucket, wait_bucket;

CREATE FUNCTION workhorse.host_of(worker text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(substr(worker, strpos(worker, '@') + 1), '')
$$;

-- Moves the uncounted attempts into the totals and the counters. One statement, so each is counted once.
CREATE OR REPLACE FUNCTION workhorse.count_attempts_v2() RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    IF NOT pg_try_advisory_xact_lock(hashtextextended('workhorse.count_attempts', 0)) THEN
        RETURN;
    END IF;
    WITH counted AS (DELETE FROM workhorse.uncounted_attempt),
    by_host AS (
        INSERT INTO workhorse.attempt_counter AS c
        SELECT hostname, task, queue, outcome, error_type, sum(n), sum(run_seconds), sum(wait_seconds),
            workhorse.sum_histograms(workhorse.histogram(run_bucket, n)),
            workhorse.sum_histograms(workhorse.histogram(wait_bucket, n)), max(last_finished_at)
        FROM workhorse.uncounted_by_host_v2() GROUP BY hostname, task, queue, outcome, error_type
        ON CONFLICT (md5(hostname), md5(task), md5(queue), outcome, md5(error_type)) DO UPDATE
        SET attempts = c.attempts + excluded.attempts,
            run_seconds = c.run_seconds + excluded.run_seconds,
            wait_seconds = c.wait_seconds + excluded.wait_seconds,
            run_histogram = workhorse.add_histograms(c.run_histogram, excluded.run_histogram),
            wait_histogram = workhorse.add_histograms(c.wait_histogram, excluded.wait_histogram),
            last_finished_at = greatest(c.last_finished_at, excluded.last_finished_at)
    ), by_minute AS (
        SELECT minute, task, contract_version, queue, outcome, sum(attempts), sum(run_seconds), sum(wait_seconds),
            workhorse.sum_histograms(run_histogram), workhorse.sum_histograms(wait_histogram)
        FROM workhorse.uncounted_total GROUP BY minute, task, contract_version, queue, outcome
    ), late AS (
        -- Those whose period has been rolled up without them.
        INSERT INTO workhorse.attempt_rollup
        SELECT length, date_bin(length * interval '1 s', minute, '2000-01-01Z'), by_minute.*
        FROM unnest(workhorse.rollup_lengths()) length, by_minute
        WHERE minute < workhorse.rolled_up_until(length)
    )
    INSERT INTO workhorse.attempt_total AS t SELECT * FROM by_minute
    ON CONFLICT (minute, md5(task), md5(contract_version), md5(queue), outcome) DO UPDATE
    SET attempts = t.attempts + excluded.attempts,
        run_seconds = t.run_seconds + excluded.run_seconds,
        wait_seconds = t.wait_seconds + excluded.wait_seconds,
        run_histogram = workhorse.add_histograms(t.run_histogram, excluded.run_histogram),
        wait_histogram = workhorse.add_histograms(t.wait_histogram, excluded.wait_histogram);
END $$;

-- The lengths of the periods in attempt_rollup, in seconds. Each is a multiple of the one before.
CREATE FUNCTION workhorse.rollup_lengths() RETURNS integer[]
LANGUAGE sql IMMUTABLE AS $$ SELECT '{600,3600,86400}'::integer[] $$;

-- The end of the latest period of this length in attempt_rollup. It never goes back.
CREATE FUNCTION workhorse.rolled_up_until(length integer) RETURNS timestamptz
LANGUAGE sql STABLE SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
    SELECT start + length * interval '1 s' FROM workhorse.attempt_rollup
    WHERE seconds = length ORDER BY start DESC LIMIT 1
$$;

-- The uncounted attempts by the key of attempt_counter, with a row for each pair of buckets.
CREATE FUNCTION workhorse.uncounted_by_host_v2()
RETURNS TABLE (hostname text, task text, queue text, outcome text, error_type text, n bigint, run_seconds numeric,
    wait_seconds numeric, run_bucket integer, wait_bucket integer, last_finished_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT workhorse.host_of(worker), task, queue, outcome, coalesce(error_type, ''), count(*),
        coalesce(sum((run_seconds * 1e6)::bigint), 0) * 0.000001,
        coalesce(sum((wait_seconds * 1e6)::bigint), 0) * 0.000001,
        width_bucket(run_seconds, workhorse.histogram_bounds()),
        width_bucket(wait_seconds, workhorse.histogram_bounds()), max(finished_at)
    FROM workhorse.uncounted_attempt GROUP BY worker, 2, 3, 4, 5, 9, 10
$$;
