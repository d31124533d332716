-- For a key that has a row. Takes it over and returns null, or returns the id of the task that holds it.
-- It returns '' if the row has changed meanwhile.
CREATE FUNCTION workhorse.take_over_key(wanted text, taker text, kept_until timestamptz,
    expires timestamptz, check_time timestamptz, is_debounced boolean)
RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    held workhorse.unique_key;
BEGIN
    -- A task with until="started" waits for this lock, and so sees what this transaction has written.
    SELECT * INTO held FROM workhorse.unique_key WHERE key = wanted COLLATE "C" FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN '';
    ELSIF workhorse.holds_key(held) THEN
        RETURN held.task_id;
    END IF;
    UPDATE workhorse.unique_key
    SET task_id = taker, taken_at = clock_timestamp(), keep_until = kept_until, check_at = check_time,
        expires_at = expires, debounced = is_debounced, started = false, succeeded = false
    WHERE key = wanted COLLATE "C" AND taken_at = held.taken_at AND succeeded = held.succeeded;
    RETURN CASE WHEN NOT FOUND THEN '' END;
END $$;
