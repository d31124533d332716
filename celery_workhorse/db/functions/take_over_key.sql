-- For a key that has a row. Takes it over and returns null, or returns the id of the task that holds it.
-- It returns '' if the row has changed meanwhile. `sender` is the task that makes the call, if any.
CREATE FUNCTION workhorse.take_over_key(wanted text, taker text, kept_until timestamptz,
    expires timestamptz, check_time timestamptz, is_debounced boolean, sender text, in_transaction boolean)
RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    held workhorse.unique_key;
BEGIN
    SELECT * INTO held FROM workhorse.unique_key WHERE key = wanted COLLATE "C";
    IF NOT FOUND THEN
        RETURN '';
    ELSIF held.task_id IS DISTINCT FROM sender AND workhorse.holds_key(held) THEN
        -- A debounced call goes on to lock the message itself.
        IF is_debounced OR NOT in_transaction THEN
            RETURN held.task_id;
        END IF;
        -- The task does not start while this lock is held, and so sees what this transaction has written.
        PERFORM FROM workhorse.unique_task
        WHERE key = held.key AND task_id = held.task_id AND (closed_by < pg_current_xact_id()) IS NOT TRUE
        FOR KEY SHARE;
        -- For a transaction that comes too late, it counts as started.
        IF FOUND OR held.keep_until > statement_timestamp() OR NOT EXISTS (
            SELECT FROM workhorse.unique_task WHERE key = held.key AND task_id = held.task_id AND frees_key
        ) THEN
            -- It may have started or ended before the lock was granted.
            RETURN CASE WHEN EXISTS (
                SELECT FROM workhorse.unique_key k
                WHERE key = held.key AND task_id = held.task_id AND workhorse.holds_key(k)
            ) THEN held.task_id ELSE '' END;
        END IF;
    END IF;
    UPDATE workhorse.unique_key
    SET task_id = taker, taken_at = clock_timestamp(), keep_until = kept_until, check_at = check_time,
        expires_at = expires, debounced = is_debounced, started = false, succeeded = false
    WHERE key = wanted COLLATE "C" AND taken_at = held.taken_at AND succeeded = held.succeeded;
    RETURN CASE WHEN NOT FOUND THEN '' END;
END $$;
