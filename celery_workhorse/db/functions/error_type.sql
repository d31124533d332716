-- The class that a dead letter's error names. The last two forms are jsonschema's and pydantic's own, which
-- dead letters of format 1 have.
CREATE FUNCTION workhorse.error_type(error text)
RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT CASE
        WHEN left(error, 200) ~ '^RedactedTaskError\(''\w+''\)' THEN split_part(left(error, 200), '''', 2)
        WHEN left(error, 200) ~ '^\w+\(' THEN split_part(left(error, 200), '(', 1)
        WHEN left(error, 200) ~ '^<\w+: ' THEN substr(split_part(left(error, 200), ':', 1), 2)
        WHEN left(error, 200) ~ '^\d+ validation errors? for ' THEN 'ValidationError'
    END
$$;
