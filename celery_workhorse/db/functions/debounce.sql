-- Gives a debounced task that still waits the content of a later call. Returns false if it no longer waits.
CREATE FUNCTION workhorse.debounce(keys text[], waiting_id text, seconds float8,
    max_wait float8, new_priority smallint, not_before timestamptz, new_version text,
    new_envelope text, new_body bytea, new_limit_keys text, new_tags text[], wake boolean, brief boolean)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    held workhorse.unique_key;
    waiting record;
    new_due_at timestamptz;
BEGIN
    IF brief THEN
        SET LOCAL lock_timeout = '200ms';
    END IF;
    SELECT * INTO held FROM workhorse.unique_key WHERE key = ANY (keys COLLATE "C") AND task_id = waiting_id;
    IF NOT FOUND OR NOT workhorse.holds_key(held) THEN
        RETURN false;
    END IF;
    new_due_at := greatest(not_before, least(
        clock_timestamp() + seconds * interval '1 s', held.taken_at + max_wait * interval '1 s'));
    FOR waiting IN
        SELECT id, queue, due_at FROM workhorse.message
        WHERE task_id = waiting_id AND (consumer IS NULL AND started_at IS NULL) IS TRUE FOR NO KEY UPDATE
    LOOP
        UPDATE workhorse.message
        SET due_at = new_due_at, blocked_on = NULL, blocked_value = '{}', deferrals = 0, first_deferred_at = NULL,
            priority = new_priority, contract_version = new_version,
            envelope = new_envelope, body = new_body, limit_keys = new_limit_keys, tags = new_tags
        WHERE id = waiting.id;
        -- Workers already expect a message that was scheduled for an earlier time.
        IF wake AND (waiting.due_at <= new_due_at) IS NOT TRUE THEN
            PERFORM pg_notify(workhorse.channel(waiting.queue), 'scheduled');
        END IF;
    END LOOP;
    IF NOT FOUND THEN
        RAISE no_data_found;
    END IF;
    RETURN true;
EXCEPTION WHEN no_data_found THEN
    -- PostgreSQL keeps the lock on a row that a claim has changed meanwhile, and its worker would wait for the
    -- caller's transaction. Only rolling back to here gives that lock up.
    RETURN false;
END $$;
