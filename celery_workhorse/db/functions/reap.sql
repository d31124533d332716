-- Ends a lease that has run out, and hands back its claims, unless it has been renewed since `last_renewal`.
CREATE FUNCTION workhorse.reap(dead uuid, last_renewal text, wake boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM workhorse.consumer WHERE id = (
        SELECT id FROM workhorse.consumer WHERE id = dead AND workhorse.renewal(expires_at) = last_renewal
        FOR UPDATE SKIP LOCKED);
    IF FOUND THEN
        PERFORM workhorse.release(dead, '{}', true, true, false, wake);
    END IF;
END $$;
