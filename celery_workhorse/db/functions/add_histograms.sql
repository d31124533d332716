CREATE FUNCTION workhorse.add_histograms(first bigint[], second bigint[])
RETURNS bigint[] LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT ARRAY(SELECT a + b FROM unnest(first, second) pair (a, b))
$$;
