-- Ends a lease that has run out, and hands back its claims, unless it has been renewed since `last_renewal`.
CREATE FUNCTION workhorse.reap(dead uuid, last_renewal text, wake boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lease workhorse.consumer;
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM workhorse.consumer WHERE id = (
        SELECT id FROM workhorse.consumer WHERE id = dead AND workhorse.renewal(expires_at) = last_renewal
        FOR UPDATE SKIP LOCKED)
    RETURNING * INTO lease;
    IF FOUND THEN
        INSERT INTO workhorse.lost_worker
        SELECT dead, lease.hostname, lease.pid, lease.queues, lease.expires_at - lease.lease_seconds * interval '1 s',
            claimed, held
        FROM workhorse.held_by(dead) WHERE lease.tasks IS NOT NULL;
        -- A worker that was told to stop has most likely been killed for taking too long, and not by a task.
        PERFORM workhorse.release(dead, '{}', true, NOT lease.stopping, false, wake);
    END IF;
END $$;
