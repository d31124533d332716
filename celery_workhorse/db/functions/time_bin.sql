-- A histogram's buckets are too wide for percentiles, so each is divided into bins that are 15% wide at most.
-- Returns the bin that one time is counted in: its bucket times 256, plus five for each doubling of a microsecond.
CREATE FUNCTION workhorse.time_bin(seconds float8)
RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT width_bucket(seconds, workhorse.histogram_bounds()) * 256
        + least(255, floor(5 * ln(greatest(seconds * 1e6, 1)) / ln(2::float8)))::integer
$$;
