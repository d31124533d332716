-- The uncounted attempts by the key of attempt_counter, with a row for each pair of buckets.
CREATE FUNCTION workhorse.uncounted_by_host()
RETURNS TABLE(hostname text, task text, queue text, outcome text, error_type text, n bigint,
    run_seconds numeric, wait_seconds numeric, run_bucket integer, wait_bucket integer,
    last_finished_at timestamptz) LANGUAGE sql STABLE AS $$
    SELECT workhorse.host_of(worker), task, queue, outcome, coalesce(error_type, ''), count(*),
        coalesce(sum((run_seconds * 1e6)::bigint), 0) * 0.000001,
        coalesce(sum((wait_seconds * 1e6)::bigint), 0) * 0.000001,
        width_bucket(run_seconds, workhorse.histogram_bounds()),
        width_bucket(wait_seconds, workhorse.histogram_bounds()), max(finished_at)
    FROM workhorse.uncounted_attempt GROUP BY worker, 2, 3, 4, 5, 9, 10
$$;
