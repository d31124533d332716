-- Moves the uncounted attempts into the totals and the counters. One statement, so each is counted once.
CREATE FUNCTION workhorse.count_attempts()
RETURNS void LANGUAGE plpgsql
SET jit = off AS $$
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
        FROM workhorse.uncounted_by_host() GROUP BY hostname, task, queue, outcome, error_type
        ON CONFLICT (hashtextextended(hostname, 0), hashtextextended(task, 0), hashtextextended(queue, 0),
            outcome, hashtextextended(error_type, 0)) DO UPDATE
        SET attempts = c.attempts + excluded.attempts,
            run_seconds = c.run_seconds + excluded.run_seconds,
            wait_seconds = c.wait_seconds + excluded.wait_seconds,
            run_histogram = workhorse.add_histograms(c.run_histogram, excluded.run_histogram),
            wait_histogram = workhorse.add_histograms(c.wait_histogram, excluded.wait_histogram),
            last_finished_at = greatest(c.last_finished_at, excluded.last_finished_at)
    ), by_minute AS (
        SELECT minute, task, contract_version, queue, outcome, sum(attempts), sum(run_seconds), sum(wait_seconds),
            workhorse.sum_histograms(run_histogram), workhorse.sum_histograms(wait_histogram),
            workhorse.add_bins(string_agg(array_to_string(run_bins, ','), ',')),
            workhorse.add_bins(string_agg(array_to_string(wait_bins, ','), ',')), release
        FROM workhorse.uncounted_total GROUP BY minute, task, contract_version, queue, outcome, release
    ), late AS (
        -- Those whose period has been rolled up without them.
        INSERT INTO workhorse.attempt_rollup
        SELECT length, date_bin(length * interval '1 s', minute, '2000-01-01Z'), by_minute.*
        FROM unnest(workhorse.rollup_lengths()) length, by_minute
        WHERE minute < workhorse.rolled_up_until(length)
    )
    INSERT INTO workhorse.attempt_total AS t SELECT * FROM by_minute
    ON CONFLICT (minute, hashtextextended(task, 0), hashtextextended(contract_version, 0),
        hashtextextended(queue, 0), outcome, hashtextextended(release, 0)) DO UPDATE
    SET attempts = t.attempts + excluded.attempts,
        run_seconds = t.run_seconds + excluded.run_seconds,
        wait_seconds = t.wait_seconds + excluded.wait_seconds,
        run_histogram = workhorse.add_histograms(t.run_histogram, excluded.run_histogram),
        wait_histogram = workhorse.add_histograms(t.wait_histogram, excluded.wait_histogram),
        run_bins = workhorse.add_bins(array_to_string(t.run_bins || excluded.run_bins, ',')),
        wait_bins = workhorse.add_bins(array_to_string(t.wait_bins || excluded.wait_bins, ','));
END $$;
