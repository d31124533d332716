-- A histogram with `attempts` in one bucket, counted from 0. A null bucket gives all zeros.
CREATE FUNCTION workhorse.histogram(bucket integer, attempts bigint)
RETURNS bigint[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(
        SELECT CASE WHEN n = bucket THEN attempts ELSE 0 END
        FROM generate_series(0, cardinality(workhorse.histogram_bounds())) n)
$$;
