-- The end of the latest period of this length in attempt_rollup. It never goes back.
CREATE FUNCTION workhorse.rolled_up_until(length integer)
RETURNS timestamptz LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
    SELECT start + length * interval '1 s' FROM workhorse.attempt_rollup
    WHERE seconds = length ORDER BY start DESC LIMIT 1
$$;
