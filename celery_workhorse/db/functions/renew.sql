-- The heartbeat. Renews one lease and, with `reap`, takes back the claims of those that ran out.
-- Says whether the lease still stood, how soon another one runs out, and how many consumers each of its queues has.
CREATE FUNCTION workhorse.renew(holder uuid, seconds float8, consumed text[], reap boolean,
    wake boolean, OUT held boolean, OUT next_expiry_in float8, OUT consumers json)
RETURNS record LANGUAGE plpgsql AS $$
DECLARE
    dead uuid;
BEGIN
    -- Not waiting for the disk keeps a lease alive through a stall of the disk or of a standby.
    SET LOCAL synchronous_commit = off;
    UPDATE workhorse.consumer SET expires_at = now() + seconds * interval '1 s', queues = consumed
    WHERE id = holder;
    held := FOUND;
    -- After a restart every lease looks overdue: give their holders time to come back.
    IF reap AND now() - pg_postmaster_start_time() > seconds * interval '0.5 s' THEN
        FOR dead IN
            DELETE FROM workhorse.consumer WHERE id = ANY (ARRAY(
                SELECT id FROM workhorse.consumer WHERE expires_at <= now() FOR UPDATE SKIP LOCKED))
            RETURNING id
        LOOP
            PERFORM workhorse.release(dead, '{}', true, true, false, wake);
        END LOOP;
    END IF;
    SELECT date_part('epoch', min(expires_at) - now()) INTO next_expiry_in FROM workhorse.consumer;
    SELECT json_object_agg(queue, n) INTO consumers FROM (
        SELECT queue, count(*) AS n FROM workhorse.consumer, unnest(queues) queue
        WHERE expires_at > now() GROUP BY queue HAVING bool_or(id = holder)) counted;
END $$;
