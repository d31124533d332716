CREATE FUNCTION workhorse.is_ready(state text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$ SELECT (state IN ('SUCCESS', 'FAILURE', 'REVOKED')) IS TRUE $$;
