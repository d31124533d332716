-- Ends a lease that has run out, and hands back its claims, unless it has been renewed since `last_renewal`.
CREATE FUNCTION workhorse.reap(dead uuid, last_renewal text, wake boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    was_stopping boolean;
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM workhorse.consumer WHERE id = (
        SELECT id FROM workhorse.consumer WHERE id = dead AND workhorse.renewal(expires_at) = last_renewal
        FOR UPDATE SKIP LOCKED)
    RETURNING stopping INTO was_stopping;
    IF FOUND THEN
        -- A worker that was told to stop has most likely been killed for taking too long, and not by a task.
        PERFORM workhorse.release(dead, '{}', true, NOT was_stopping, false, wake);
    END IF;
END $$;
