CREATE FUNCTION workhorse.lock_key(key text)
RETURNS boolean LANGUAGE sql AS $$ SELECT pg_try_advisory_xact_lock(hashtextextended('workhorse.limit' || key, 0)) $$;
