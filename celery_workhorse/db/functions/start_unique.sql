-- For a task with until="started", just before it runs. Returns false if an open transaction has taken it for
-- a repeat, and then frees the keys only with `anyway`. With `brief` it fails rather than wait long for a lock.
CREATE FUNCTION workhorse.start_unique(message_id bigint, anyway boolean, brief boolean)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    own record;
    keys text[] COLLATE "C";
    is_alone boolean;
BEGIN
    IF brief THEN
        SET LOCAL lock_timeout = '200ms';
    END IF;
    SELECT task_id, unique_keys INTO own FROM workhorse.message WHERE id = message_id;
    keys := ARRAY(
        SELECT key FROM workhorse.unique_key WHERE key = ANY (own.unique_keys COLLATE "C") AND task_id = own.task_id);
    -- It must not wait here: shared locks that overlap keep overtaking whoever waits for a row.
    SELECT count(*) = cardinality(keys) INTO is_alone
    FROM (SELECT FROM workhorse.unique_key WHERE key = ANY (keys) FOR UPDATE SKIP LOCKED) locked;
    IF is_alone OR anyway THEN
        UPDATE workhorse.unique_key SET started = true WHERE key = ANY (keys) AND task_id = own.task_id;
    END IF;
    RETURN is_alone;
END $$;
