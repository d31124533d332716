-- The open transactions that may have a lock on a message's keys: all of them, or those `among` an earlier answer.
CREATE FUNCTION workhorse.open_repeats(message_id bigint, among text[])
RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    keys text[] COLLATE "C" := (SELECT unique_keys FROM workhorse.message WHERE id = message_id);
BEGIN
    SET LOCAL synchronous_commit = off;
    IF (SELECT count(*) FROM workhorse.unique_key WHERE key = ANY (keys)) = (
        SELECT count(*) FROM (SELECT FROM workhorse.unique_key WHERE key = ANY (keys) FOR UPDATE SKIP LOCKED) locked
    ) THEN
        RETURN '{}';
    END IF;
    -- PostgreSQL does not list the locks on rows, so these are all that have used any key.
    RETURN ARRAY(
        SELECT virtualtransaction FROM pg_locks
        WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND relation = 'workhorse.unique_key'::regclass AND mode = 'RowExclusiveLock'
          AND pid IS DISTINCT FROM pg_backend_pid() AND (among IS NULL OR virtualtransaction = ANY (among)));
END $$;
