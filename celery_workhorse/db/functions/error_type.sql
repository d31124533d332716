-- The class that a dead letter's error names. The last two forms are jsonschema's and pydantic's own, which
-- dead letters of format 1 have. The patterns have dollar quotes, which no setting of the server reads otherwise.
CREATE FUNCTION workhorse.error_type(error text)
RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT CASE
        WHEN left(error, 200) ~ $re$^RedactedTaskError\('\w+'\)$re$ THEN split_part(left(error, 200), '''', 2)
        WHEN left(error, 200) ~ $re$^\w+\($re$ THEN split_part(left(error, 200), '(', 1)
        WHEN left(error, 200) ~ $re$^<\w+: $re$ THEN substr(split_part(left(error, 200), ':', 1), 2)
        WHEN left(error, 200) ~ $re$^\d+ validation errors? for $re$ THEN 'ValidationError'
    END
$$;
