-- Bytes travel beside the JSON, which points at them as [start, length].
CREATE FUNCTION workhorse.slice(data bytea, place jsonb)
RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT substring(data FROM (place -> 0)::integer + 1 FOR (place -> 1)::integer)
$$;
