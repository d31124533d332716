-- Tells one renewal of a lease from the next, in a form that no setting of the session changes.
CREATE FUNCTION workhorse.renewal(expires_at timestamptz)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT extract(epoch FROM expires_at - pg_postmaster_start_time())::text
$$;
