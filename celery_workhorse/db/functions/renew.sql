-- The heartbeat. Renews one lease, and says whether it still stood and how many consumers each of its queues has.
-- `others` has [id, renewal, seconds, expires_in] for every other lease. Its `renewal` changes with each renewal,
-- and with a restart of the server, after which the holder needs time to come back.
CREATE FUNCTION workhorse.renew(holder uuid, consumed text[], is_stopping boolean,
    OUT held boolean, OUT consumers json, OUT others json)
LANGUAGE plpgsql AS $$
BEGIN
    -- Not waiting for the disk keeps a lease alive through a stall of the disk or of a standby.
    SET LOCAL synchronous_commit = off;
    UPDATE workhorse.consumer SET expires_at = now() + lease_seconds * interval '1 s', queues = consumed, stopping = is_stopping
    WHERE id = holder;
    held := FOUND;
    SELECT json_object_agg(queue, n) INTO consumers FROM (
        SELECT queue, count(*) AS n FROM workhorse.consumer, unnest(queues) queue
        WHERE expires_at > now() GROUP BY queue HAVING bool_or(id = holder)) counted;
    SELECT json_agg(json_build_array(
        id, workhorse.renewal(expires_at), lease_seconds, date_part('epoch', expires_at - now())))
    INTO others FROM workhorse.consumer WHERE id <> holder;
END $$;
