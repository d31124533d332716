CREATE FUNCTION workhorse.host_of(worker text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(substr(worker, strpos(worker, '@') + 1), '')
$$;
