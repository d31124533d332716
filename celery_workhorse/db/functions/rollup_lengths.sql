-- The lengths of the periods in attempt_rollup, in seconds. Each is a multiple of the one before.
CREATE FUNCTION workhorse.rollup_lengths()
RETURNS integer[] LANGUAGE sql IMMUTABLE AS $$ SELECT '{600,3600,86400}'::integer[] $$;
